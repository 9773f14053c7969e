"""Plain tensors in a file, and their values."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numadeck.arrays import Floats
from numadeck.checkpoints.checkpoint import TensorInfo
from numadeck.checkpoints.files import ModelFiles

# Types that numpy lacks are held as their bit patterns.
ELEMENT_TYPES: dict[str, np.dtype[Any]] = {
    encoding: np.dtype(code)
    for encoding, code in {
        "fp64": "<f8", "fp32": "<f4", "fp16": "<f2", "bf16": "<u2", "fp8": "u1", "fp8_e5m2": "u1",
        "i64": "<i8", "i32": "<i4", "i16": "<i2", "i8": "i1", "bool": "u1",
        "u64": "<u8", "u32": "<u4", "u16": "<u2", "u8": "u1", "e8m0": "u1",
    }.items()
}  # fmt: skip


def matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    """Rows and columns, with every axis but the last merged."""
    return math.prod(shape[:-1]), shape[-1] if shape else 1


def check_rows(info: TensorInfo, start: int, stop: int) -> None:
    rows, _ = matrix_shape(info.shape)
    if not 0 <= start <= stop <= rows:
        raise IndexError(f"{info.name} has {rows} rows, not [{start}, {stop})")


@dataclass(frozen=True, slots=True)
class StoredTensor:
    info: TensorInfo
    file: str
    offset: int
    strides: tuple[int, ...] | None = None  # In elements; only for a torch file's views.
    held: NDArray[Any] | None = None  # The elements, where the file cannot be read in parts.

    def read_elements(self, files: ModelFiles, start: int, stop: int) -> NDArray[Any]:
        """Rows [start, stop) in the `ELEMENT_TYPES` of their encoding."""
        check_rows(self.info, start, stop)
        dtype = ELEMENT_TYPES[self.info.encoding]
        rows, columns = matrix_shape(self.info.shape)
        if self.held is not None:
            return self.held.reshape(rows, columns)[start:stop].copy()
        if self.strides is None:
            row_bytes = columns * dtype.itemsize
            offset = self.offset + start * row_bytes
            data = files.read_array(self.file, offset, (stop - start) * row_bytes)
            return data.view(dtype).reshape(stop - start, columns)
        data = files.read_array(self.file, self.offset, self.info.stored_bytes)
        steps = [stride * dtype.itemsize for stride in self.strides]
        view: NDArray[Any] = np.ndarray(self.info.shape, dtype, data, strides=steps)
        return view.reshape(rows, columns)[start:stop].copy()


def to_floats(elements: NDArray[Any], encoding: str) -> Floats:
    if encoding == "bf16":
        words = elements.astype(np.uint32)
        words <<= 16
        return words.view(np.float32)
    if encoding == "fp8_e5m2":  # The upper half of an fp16.
        halves = elements.astype(np.uint16)
        halves <<= 8
        return halves.view(np.float16).astype(np.float32)
    if encoding == "e8m0":  # An exponent alone. 255 means NaN, and becomes infinity.
        return (elements.astype(np.uint32) << np.uint32(23)).view(np.float32)
    if encoding == "fp8":
        values: Floats = _e4m3_values()[elements]
        return values
    return elements.astype(np.float32, copy=False)


@cache
def _e4m3_values() -> Floats:
    code = np.arange(128)
    exponent, fraction = code >> 3, (code & 7) / 8
    size = np.where(exponent == 0, fraction * 2.0**-6, (1 + fraction) * 2.0 ** (exponent - 7))
    size[127] = np.nan
    return np.concatenate([size, -size]).astype(np.float32)
