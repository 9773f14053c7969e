"""MXFP4 and NVFP4: 4-bit floats, two neighbours to a byte."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from numadeck import limits
from numadeck.arrays import Bytes, Floats
from numadeck.checkpoints.prequantized.layer import Layer
from numadeck.checkpoints.prequantized.packing import BLOCK
from numadeck.checkpoints.stored.checkpoint import StoredCheckpoint
from numadeck.checkpoints.stored.tensors import to_floats

_SIZES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_LEVELS = np.concatenate([_SIZES, -_SIZES])


class Mxfp4Layer(Layer):
    """A power of two scales every 32. GGUF pairs each value with the sixteenth after it."""

    encoding, group_size = "mxfp4", BLOCK
    scale_encodings: tuple[str, ...] = ("u8", "e8m0")

    def __init__(self, stored: StoredCheckpoint, prefix: str, codes: str, scales: str) -> None:
        super().__init__(stored, prefix)
        self._codes, self._scales = codes, scales
        stated = stored.tensors.get(scales) if codes in stored.tensors else None
        if stated is None or stated.encoding not in self.scale_encodings or len(stated.shape) < 2:
            raise self.mismatch("lacks its scales, as one byte for each block")
        *outer, blocks = stated.shape
        size = self.group_size // 2
        if stored.tensors[codes].shape not in ((*outer, blocks, size), (*outer, blocks * size)):
            raise self.mismatch("has scales that do not fit its blocks")
        if stored.tensors[codes].encoding not in ("u8", "i8"):
            raise self.mismatch("does not hold its blocks as bytes")
        self.claimed += [codes, scales]
        self._outer = tuple(outer)
        self.rows, self.columns = int(np.prod(outer)), blocks * self.group_size

    @property
    def name(self) -> str:
        return self._codes.removesuffix("_packed")

    @property
    def shape(self) -> tuple[int, ...]:
        return *self._outer, self.columns

    def codes(self, start: int, stop: int) -> NDArray[Any]:
        levels: Floats = _LEVELS[self._nibbles(start, stop)]
        return levels.reshape(stop - start, self.columns)

    def scales(self, start: int, stop: int) -> Floats:
        return to_floats(self.stored.read_elements(self._scales, start, stop), "e8m0")

    def zeros(self, start: int, stop: int) -> NDArray[Any]:
        return np.zeros((stop - start, self.group_count), np.float32)

    def read_blocks(self, start: int, stop: int) -> Bytes:
        nibbles = self._nibbles(start, stop)
        exponents = self.stored.read_elements(self._scales, start, stop)[..., None]
        blocks = np.concatenate([exponents, nibbles[..., :16] | nibbles[..., 16:] << 4], axis=2)
        return blocks.reshape(stop - start, -1)

    def _nibbles(self, start: int, stop: int) -> Bytes:
        """[rows, groups, their values]"""
        is_by_block = len(self.stored.tensors[self._codes].shape) > len(self.shape)
        each = self.group_count if is_by_block else 1
        pairs = self.stored.read_elements(self._codes, start * each, stop * each).view(np.uint8)
        return np.stack([pairs & 15, pairs >> 4], axis=2).reshape(
            -1, self.group_count, self.group_size
        )


class Nvfp4Layer(Mxfp4Layer):
    """An 8-bit float scales every 16, and one more number the whole matrix."""

    encoding, group_size = "nvfp4", 16
    scale_encodings = ("fp8",)

    def __init__(self, stored: StoredCheckpoint, prefix: str, codes: str) -> None:
        super().__init__(stored, prefix, codes, f"{prefix}.weight_scale")
        self._divides = self.has("weight_global_scale")  # compressed-tensors; else Model Optimizer.
        suffix = "weight_global_scale" if self._divides else "weight_scale_2"
        stated = stored.tensors.get(f"{prefix}.{suffix}")
        self._factor = self.claim(suffix, (1,) if stated and stated.shape else ())

    def factor(self) -> float:
        stated = self.stored.read_rows(self._factor, 0, 1)[0, 0]
        with np.errstate(divide="ignore"):  # The loader names a tensor that is not finite.
            return float(1 / stated if self._divides else stated)

    def scales(self, start: int, stop: int) -> Floats:
        return self.stored.read_rows(self._scales, start, stop) * np.float32(self.factor())

    def read_blocks(self, start: int, stop: int) -> Bytes:
        scales = self.stored.read_elements(self._scales, start, stop).view(np.uint8)
        if (scales >= 127).any():
            raise self.mismatch("has scales that are negative or no numbers", limits.DAMAGED)
        nibbles, padding = self._nibbles(start, stop), ((0, 0), (0, -self.group_count % 4), (0, 0))
        fields = scales[..., None], nibbles[..., :8] | nibbles[..., 8:] << 4
        by_block = [
            np.pad(each, padding).reshape(stop - start, -1, 4 * each.shape[2]) for each in fields
        ]
        return np.concatenate(by_block, axis=2).reshape(stop - start, -1)
