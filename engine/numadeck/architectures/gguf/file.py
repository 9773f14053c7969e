"""A GGUF file's header, as a family reads it. Every key that is read counts as used."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from numadeck import limits
from numadeck.checkpoints.gguf.checkpoint import GgufCheckpoint
from numadeck.errors import CheckpointError

T = TypeVar("T")
Values = dict[str, Any]

_MOST_LAYERS = 1024
_MOST_FACTORS = 4096


class GgufFile:
    """A key that starts with a dot belongs to the architecture."""

    def __init__(self, checkpoint: GgufCheckpoint) -> None:
        self._checkpoint = checkpoint
        self.metadata, self.tensors = checkpoint.metadata, checkpoint.tensors
        self.used_keys: set[str] = set()
        self.used_tensors: set[str] = set()
        self.spare_layers = self.get(".nextn_predict_layers", int) or 0
        blocks = self.require(".block_count", int)
        limits.check_limit(self.metadata.label, blocks, _MOST_LAYERS, "layers")
        # Some converters state such layers without writing or counting them.
        if not any(name.startswith(f"blk.{blocks - 1}.nextn.") for name in self.tensors):
            is_counted = not any(name.startswith(f"blk.{blocks - 1}.") for name in self.tensors)
            self.spare_layers *= is_counted
        self.layers = range(blocks - self.spare_layers)

    def get(self, key: str, kind: type[T]) -> T | None:
        self.used_keys.add(key)
        return self.metadata.get(key, kind)

    def require(self, key: str, kind: type[T]) -> T:
        self.used_keys.add(key)
        return self.metadata.require(key, kind)

    def value(self, key: str) -> Any:
        """Unchecked, for a config, which checks it. An array becomes a list."""
        self.used_keys.add(key)
        value = self.metadata.values.get(self.metadata.architecture + key)
        if isinstance(value, np.ndarray):
            limits.check_limit(self.metadata.label, len(value), _MOST_FACTORS, f"values in {key}")
            return value.tolist()
        return value

    def copied(self, keys: Mapping[str, str]) -> Values:
        """By config key. A value that is given for each layer must be the same in all."""
        values = {name: self.value(key) for name, key in keys.items()}
        return {
            name: value[0] if isinstance(value, list) and len(set(value)) == 1 else value
            for name, value in values.items()
            if value is not None
        }

    def each(self, key: str) -> list[int]:
        """One whole number for each layer, though the file may state one for all. Else empty."""
        value = self.value(key)
        values = value if isinstance(value, list) else [value] * len(self.layers)
        if value is None:
            return []
        if len(values) < len(self.layers) or not all(isinstance(n, int) for n in values):
            cause = f"{key[1:]} in {self.metadata.label} does not have a number for each layer."
            raise CheckpointError(cause, limits.DAMAGED)
        return values[: len(self.layers)]

    def has(self, stem: str, layer: int | None = None) -> bool:
        """Whether a layer has this tensor, or any does."""
        layers = self.layers if layer is None else (layer,)
        ends = ("", ".weight")
        return any(f"blk.{at}.{stem}{end}" in self.tensors for at in layers for end in ends)

    def kinds(self, stem: str, present: str, absent: str) -> list[str]:
        """Each layer's type, by whether it has this tensor."""
        return [present if self.has(stem, at) else absent for at in self.layers]

    def shape(self, pattern: str) -> tuple[int, ...] | None:
        """Of the first layer's tensor that matches. Older files leave out the widths of experts."""
        matches = re.compile(rf"blk\.\d+\.{pattern}\.weight").fullmatch
        return next((info.shape for name, info in self.tensors.items() if matches(name)), None)

    def rows(self, name: str) -> int:
        if name not in self.tensors:
            raise CheckpointError(f"{self.metadata.label} lacks {name}.", limits.DAMAGED)
        return self.tensors[name].shape[0]

    def factors(self, name: str) -> list[float] | None:
        """A vector that stands for a config's list."""
        if name not in self.tensors:
            return None
        self.used_tensors.add(name)
        limits.check_limit(name, self.tensors[name].shape[-1], _MOST_FACTORS, "factors")
        return [float(factor) for factor in self._checkpoint.peek(name)]
