"""A base model whose rows gain an adapter's updates as they are read."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numadeck.arrays import Bytes, Floats
from numadeck.checkpoints.adapters.adapter import Adapter, Update
from numadeck.checkpoints.checkpoint import Checkpoint, FileSpan, RowTaker, Wanted
from numadeck.checkpoints.stored.tensors import matrix_shape
from numadeck.checkpoints.text.file_names import vocabulary_files
from numadeck.formats import PLAIN_FORMATS
from numadeck.monitor import Monitor
from numadeck.text.model_text import ModelText

Rows = NDArray[np.int64]


@dataclass(frozen=True, slots=True)
class Patch:
    """Where an update lands in one stored tensor."""

    update: Update
    is_transposed: bool
    # For each stored row, the update's row, or -1. None if they are the same.
    rows: Rows | None = None


class AdaptedCheckpoint(Checkpoint):
    def __init__(self, base: Checkpoint, adapter: Adapter) -> None:
        self._base, self._adapter = base, adapter
        self.name = f"{base.name}+{adapter.name.rpartition('/')[2]}"
        self.config, self.ignorable, self.revision = base.config, base.ignorable, base.revision
        self.keeps_formats, self.embedding = base.keeps_formats, base.embedding
        self.warnings = tuple(each for each in base.warnings if "LoRA adapter" not in each)
        self.tensors = self._tensors = dict(base.tensors)
        self._origins: dict[str, tuple[Checkpoint, str]] = {}
        self._patches: dict[str, list[Patch]] = {}
        self._factor = lru_cache(maxsize=3)(partial(_read_whole, adapter.stored))

    def take(self, name: str, owner: Checkpoint, tensor: str) -> None:
        """From now on `name` is that tensor."""
        self._origins[name] = owner, tensor
        self._tensors[name] = replace(owner.tensors[tensor], name=name)

    def configure(self, changes: Mapping[str, Any]) -> None:
        text = self.config.get("text_config")
        nested = {"text_config": {**text, **changes}} if isinstance(text, dict) else {}
        self.config = {**self.config, **changes, **nested}

    def patch(self, name: str, patch: Patch) -> None:
        info = self._tensors[name]
        if name not in self._patches and info.encoding not in PLAIN_FORMATS:
            # The sum no longer lies on the blocks' grid.
            self._tensors[name] = replace(info, encoding=f"{info.encoding}+lora")
        self._patches.setdefault(name, []).append(patch)

    def missing_bytes(self, tensors: Wanted = None) -> int:
        base = self._base.missing_bytes(self._in_base(tensors))
        return base + self._adapter.stored.missing_bytes()

    @property
    def text_source(self) -> Checkpoint:
        return self if vocabulary_files(self._adapter.files) else self._base

    def fetch(self, monitor: Monitor, tensors: Wanted = None) -> None:
        self._adapter.stored.fetch(monitor)
        self._base.fetch(monitor, self._in_base(tensors))

    def load_text(self, monitor: Monitor) -> ModelText:
        """A tokenizer that was saved with the adapter is the one that it was trained with."""
        text = self._base.load_text(monitor)
        if self.text_source is not self:
            return text
        own = self._adapter.stored.load_text(monitor)
        return replace(
            own,
            stop_ids=own.stop_ids | text.stop_ids,
            stop_strings=own.stop_strings or text.stop_strings,
            sampling_defaults=own.sampling_defaults or text.sampling_defaults,
            suppressed_ids=own.suppressed_ids or text.suppressed_ids,
        )

    def read_rows(self, name: str, start: int, stop: int) -> Floats:
        owner, tensor = self._origin(name)
        return self._merged(name, np.arange(start, stop), owner.read_rows(tensor, start, stop))

    def map_rows(self, name: str) -> RowTaker:
        owner, tensor = self._origin(name)
        take = owner.map_rows(tensor)
        return lambda rows: self._merged(name, rows, take(rows))

    def read_integers(self, name: str) -> tuple[int, ...]:
        owner, tensor = self._origin(name)
        return owner.read_integers(tensor)

    def file_span(self, name: str) -> FileSpan | None:
        owner, tensor = self._origin(name)
        return None if name in self._patches else owner.file_span(tensor)

    def read_blocks(self, name: str, start: int, stop: int) -> Bytes:
        owner, tensor = self._origin(name)
        return owner.read_blocks(tensor, start, stop)

    def block_factor(self, name: str, row: int) -> float:
        owner, tensor = self._origin(name)
        return owner.block_factor(tensor, row)

    def input_order(self, name: str) -> NDArray[np.int32] | None:
        owner, tensor = self._origin(name)
        return owner.input_order(tensor)

    def _origin(self, name: str) -> tuple[Checkpoint, str]:
        return self._origins.get(name, (self._base, name))

    def _in_base(self, tensors: Wanted) -> Wanted:
        return tensors and [own for owner, own in map(self._origin, tensors) if owner is self._base]

    def _merged(self, name: str, rows: Rows, values: Floats) -> Floats:
        if name not in self._patches:
            return values
        values = values.copy()
        for patch in self._patches[name]:
            update, own = patch.update, rows if patch.rows is None else patch.rows[rows]
            left, right, hit = self._factor(update.up), self._factor(update.down), own >= 0
            if patch.is_transposed:
                left, right = right.T, left.T
            merged = values[hit] + (left[own[hit]] * np.float32(update.scale)) @ right
            if update.lengths:
                lengths = self._factor(update.lengths)[0, own[hit], None]
                merged *= lengths / np.linalg.norm(merged, axis=1, keepdims=True)
            values[hit] = merged
        return values


def _read_whole(checkpoint: Checkpoint, name: str) -> Floats:
    return checkpoint.read_rows(name, 0, matrix_shape(checkpoint.tensors[name].shape)[0])
