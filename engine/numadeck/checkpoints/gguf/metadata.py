"""Checked access to a GGUF file's metadata."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from numadeck import limits
from numadeck.errors import CheckpointError

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Metadata:
    """A key that starts with a dot belongs to the architecture, like ".block_count"."""

    values: Mapping[str, Any]
    label: str

    @property
    def architecture(self) -> str:
        return self.require("general.architecture", str)

    def get(self, key: str, kind: type[T]) -> T | None:
        key = self._full(key)
        value = self.values.get(key)
        if kind is int and isinstance(value, np.ndarray) and len(np.unique(value)) == 1:
            value = value[0].item()  # Given for each layer, and the same in all.
        if kind is float and type(value) is int:
            value = float(value)
        usable = not isinstance(value, int | float) or (math.isfinite(value) and value >= 0)
        if value is None or (usable and type(value) is kind):
            return value
        raise CheckpointError(f"{key} in {self.label} has an unusable value.", limits.DAMAGED)

    def require(self, key: str, kind: type[T]) -> T:
        value = self.get(key, kind)
        if value is None or (kind is int and not value):
            raise CheckpointError(f"{self.label} lacks {self._full(key)}.", limits.DAMAGED)
        return value

    def _full(self, key: str) -> str:
        return self.architecture + key if key.startswith(".") else key
