"""4-bit floats in blocks of 32, each block scaled by a power of two."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from numadeck.arrays import Bytes, Floats
from numadeck.checkpoints.prequantized.layer import Layer
from numadeck.checkpoints.prequantized.packing import BLOCK
from numadeck.checkpoints.stored.checkpoint import StoredCheckpoint
from numadeck.checkpoints.stored.tensors import to_floats

_SIZES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_LEVELS = np.concatenate([_SIZES, -_SIZES])


class Mxfp4Layer(Layer):
    """Neighbours share a byte, where GGUF pairs each value with the sixteenth after it."""

    encoding, group_size = "mxfp4", BLOCK

    def __init__(self, stored: StoredCheckpoint, prefix: str, codes: str, scales: str) -> None:
        super().__init__(stored, prefix)
        self._name, self._exponents = codes, scales
        stated = stored.tensors.get(scales)
        if stated is None or stated.encoding not in ("u8", "e8m0") or len(stated.shape) < 2:
            raise self.mismatch("lacks its scales, as one byte for each block")
        *outer, blocks = stated.shape
        if stored.tensors[codes].shape not in ((*outer, blocks, 16), (*outer, blocks * 16)):
            raise self.mismatch("has scales that do not fit its blocks")
        if stored.tensors[codes].encoding not in ("u8", "i8"):
            raise self.mismatch("does not hold its blocks as bytes")
        self.claimed += [codes, scales]
        self._outer = tuple(outer)
        self.rows, self.columns = int(np.prod(outer)), blocks * BLOCK

    @property
    def name(self) -> str:
        return self._name

    @property
    def shape(self) -> tuple[int, ...]:
        return *self._outer, self.columns

    def codes(self, start: int, stop: int) -> NDArray[Any]:
        levels: Floats = _LEVELS[self._nibbles(start, stop)]
        return levels.reshape(stop - start, self.columns)

    def scales(self, start: int, stop: int) -> Floats:
        return to_floats(self.stored.read_elements(self._exponents, start, stop), "e8m0")

    def zeros(self, start: int, stop: int) -> NDArray[Any]:
        return np.zeros((stop - start, self.group_count), np.float32)

    def read_blocks(self, start: int, stop: int) -> Bytes:
        nibbles = self._nibbles(start, stop)
        exponents = self.stored.read_elements(self._exponents, start, stop)[..., None]
        blocks = np.concatenate([exponents, nibbles[..., :16] | nibbles[..., 16:] << 4], axis=2)
        return blocks.reshape(stop - start, -1)

    def _nibbles(self, start: int, stop: int) -> Bytes:
        """[rows, blocks, 32]"""
        is_by_block = len(self.stored.tensors[self._name].shape) > len(self.shape)
        each = self.group_count if is_by_block else 1
        pairs = self.stored.read_elements(self._name, start * each, stop * each).view(np.uint8)
        return np.stack([pairs & 15, pairs >> 4], axis=2).reshape(-1, self.group_count, BLOCK)
