"""One quantized matrix: weight = (code - zero) * scale, with a scale and zero for each group."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numadeck import limits
from numadeck.arrays import Bytes, Floats
from numadeck.checkpoints.prequantized.packing import BLOCK, pack_blocks
from numadeck.checkpoints.stored.checkpoint import StoredCheckpoint
from numadeck.checkpoints.stored.tensors import matrix_shape, to_floats
from numadeck.errors import CheckpointError
from numadeck.formats import PLAIN_FORMATS

_SLAB_BYTES = 4 * limits.MIB
_FLOATS = {*PLAIN_FORMATS, "fp64", "e8m0"}
_MISMATCH = "Its quantization_config does not describe these weights; get both from one source."


class Layer(ABC):
    """Subclasses claim their tensors, and set the attributes below."""

    rows: int
    columns: int
    group_size: int
    encoding: str
    group_index: str | None = None  # The tensor that gives each input's group, if any.
    input_divisor: str | None = None  # The tensor that divides each input, if any.

    def __init__(self, stored: StoredCheckpoint, prefix: str) -> None:
        self.stored = stored
        self.prefix = prefix
        self.claimed: list[str] = []

    @abstractmethod
    def codes(self, start: int, stop: int) -> NDArray[Any]:
        """[rows, columns]"""

    @abstractmethod
    def scales(self, start: int, stop: int) -> Floats:
        """[rows, groups]"""

    @abstractmethod
    def zeros(self, start: int, stop: int) -> NDArray[Any]:
        """[rows, groups]"""

    @property
    def name(self) -> str:
        """Of the tensor that it stands for."""
        return f"{self.prefix}.weight"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rows, self.columns

    @property
    def group_count(self) -> int:
        return -(-self.columns // self.group_size)

    def read_rows(self, start: int, stop: int) -> Floats:
        groups = self._groups()
        values = self.codes(start, stop).astype(np.float32, order="C")
        with np.errstate(all="ignore"):  # The loader names a tensor that is not finite.
            values -= self.zeros(start, stop).take(groups, axis=1)
            values *= self.scales(start, stop).take(groups, axis=1)
            if self.input_divisor:
                values /= self.stored.read_rows(self.input_divisor, 0, 1)
        return values

    def read_blocks(self, start: int, stop: int) -> Bytes:
        codes, zeros = self.codes(start, stop), self.zeros(start, stop)
        if (order := self.input_order()) is not None:
            codes = codes.take(order, axis=1)
        groups = np.arange(0, self.columns, BLOCK) // self.group_size
        scales = self.scales(start, stop).take(groups, axis=1)
        if self.encoding == "q4_1":
            return pack_blocks(codes, scales, -scales * zeros.take(groups, axis=1))
        if (zeros != 8).any():
            raise self.mismatch(
                "is declared symmetric, but its zero points are not",
                'Check "sym" and "checkpoint_format" in its quantization_config.',
            )
        return pack_blocks(codes, scales, None)

    def factor(self) -> float:
        """What `read_blocks` leaves out."""
        return 1.0

    def input_order(self) -> NDArray[np.int32] | None:
        if self.group_index is None or self.encoding not in {"q4_0", "q4_1"}:
            return None
        groups = self._groups()
        order = np.argsort(groups, kind="stable").astype(np.int32)
        inputs = np.arange(self.columns)
        if not np.array_equal(groups[order], inputs // self.group_size):
            raise self.mismatch(f"does not have groups of {self.group_size} inputs")
        return None if np.array_equal(order, inputs) else order

    def integer_encoding(self, bits: int, symmetric: bool) -> str:
        """4-bit codes are kept as they are when no block would straddle two groups."""
        if bits == 4 and (self.group_size % BLOCK == 0 or self.group_count == 1):
            return "q4_0" if symmetric else "q4_1"
        return f"int{bits}"

    def shape_of(self, suffix: str) -> tuple[int, int]:
        shape = self.stored.tensors[self._present(suffix)].shape
        if len(shape) != 2 or not all(shape):
            raise self.mismatch(f"has a {suffix} of shape {list(shape)}")
        return shape[0], shape[1]

    def has(self, suffix: str) -> bool:
        return f"{self.prefix}.{suffix}" in self.stored.tensors

    def claim(self, suffix: str, shape: tuple[int, ...], *encodings: str) -> str:
        """Check one of the layer's tensors, which holds floats unless `encodings` are given."""
        info = self.stored.tensors[self._present(suffix)]
        if info.shape != shape:
            raise self.mismatch(f"has a {suffix} of shape {list(info.shape)}, not {list(shape)}")
        if info.encoding not in (encodings or _FLOATS):
            raise self.mismatch(f"has a {suffix} of type {info.encoding}")
        self.claimed.append(info.name)
        return info.name

    def mismatch(self, fault: str, remedy: str = _MISMATCH) -> CheckpointError:
        return CheckpointError(f"{self.prefix} in {self.stored.name} {fault}.", remedy)

    def read_columns(self, name: str, start: int, stop: int) -> NDArray[Any]:
        """Columns of a tensor whose outputs run across, without holding all of it."""
        info = self.stored.tensors[name]
        rows, _ = matrix_shape(info.shape)
        step = max(1, rows * _SLAB_BYTES // info.stored_bytes)
        return np.concatenate(
            [
                self.stored.read_elements(name, row, min(row + step, rows))[:, start:stop].copy()
                for row in range(0, rows, step)
            ]
        )

    def read_float_columns(self, name: str, start: int, stop: int) -> Floats:
        return to_floats(self.read_columns(name, start, stop), self.stored.tensors[name].encoding)

    def _present(self, suffix: str) -> str:
        if not self.has(suffix):
            raise self.mismatch(f"lacks its {suffix}", "Check that every shard is present.")
        return f"{self.prefix}.{suffix}"

    def _groups(self) -> NDArray[Any]:
        if self.group_index is not None:
            groups: NDArray[Any] = self.stored.read_elements(self.group_index, 0, 1)[0]
            if (groups != -1).any():  # compressed-tensors' mark for "not reordered".
                if groups.min() < 0 or groups.max() >= self.group_count:
                    raise self.mismatch("names groups that it has no scales for", limits.DAMAGED)
                return groups
        return np.arange(self.columns) // self.group_size
