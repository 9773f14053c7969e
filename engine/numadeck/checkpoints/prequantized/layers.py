"""How each method lays a matrix out."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numadeck.arrays import Floats
from numadeck.checkpoints.prequantized.layer import Layer
from numadeck.checkpoints.prequantized.packing import unpack, unpack_awq, words_for
from numadeck.checkpoints.stored.checkpoint import StoredCheckpoint

_WORDS = ("i32", "u32")
_INDEXES = ("i32", "i64")


class AwqLayer(Layer):
    def __init__(self, stored: StoredCheckpoint, prefix: str, group_size: int) -> None:
        super().__init__(stored, prefix)
        self.columns, words = self.shape_of("qweight")
        self.rows = 8 * words
        self.group_size = group_size if group_size > 0 else self.columns
        self.encoding = self.integer_encoding(4, symmetric=False)
        self._codes = self.claim("qweight", (self.columns, words), *_WORDS)
        self._zeros = self.claim("qzeros", (self.group_count, words), *_WORDS)
        self._scales = self.claim("scales", (self.group_count, self.rows))
        block, _, part = prefix.rpartition(".")
        for name in (f"{block}.gelu_impl.scales", f"{block}.act.scales"):
            info = stored.tensors.get(name)
            if part == "dense_4h_to_h" and info and info.shape == (self.columns,):
                # Bloom and Falcon divide the activation by these. Folded into the columns that
                # read it, they leave values that no longer lie on a 4-bit grid.
                self.input_divisor, self.encoding = name, "int4"
                self.claimed.append(name)

    def codes(self, start: int, stop: int) -> NDArray[Any]:
        return self._outputs(self._codes, start, stop)

    def scales(self, start: int, stop: int) -> Floats:
        return self.read_float_columns(self._scales, start, stop).T

    def zeros(self, start: int, stop: int) -> NDArray[Any]:
        return self._outputs(self._zeros, start, stop)

    def _outputs(self, name: str, start: int, stop: int) -> NDArray[Any]:
        values = unpack_awq(self.read_columns(name, start // 8, words_for(stop, 4)))
        return np.ascontiguousarray(values[:, start % 8 : start % 8 + stop - start].T)


class GptqLayer(Layer):
    def __init__(
        self,
        stored: StoredCheckpoint,
        prefix: str,
        *,
        bits: int,
        group_size: int,
        symmetric: bool,
        zero_offset: int,
    ) -> None:
        super().__init__(stored, prefix)
        self._bits = bits
        self._zero_offset = zero_offset
        words, self.rows = self.shape_of("qweight")
        self.columns = words * 32 // bits
        self.group_size = group_size if group_size > 0 else self.columns
        self.encoding = self.integer_encoding(bits, symmetric)
        self._codes = self.claim("qweight", (words, self.rows), *_WORDS)
        self._zeros = self.claim("qzeros", (self.group_count, words_for(self.rows, bits)), *_WORDS)
        self._scales = self.claim("scales", (self.group_count, self.rows))
        if self.has("g_idx"):
            self.group_index = self.claim("g_idx", (self.columns,), *_INDEXES)

    def codes(self, start: int, stop: int) -> NDArray[Any]:
        return unpack(self.read_columns(self._codes, start, stop).T, self._bits, self.columns)

    def scales(self, start: int, stop: int) -> Floats:
        return self.read_float_columns(self._scales, start, stop).T

    def zeros(self, start: int, stop: int) -> NDArray[Any]:
        words = self.stored.read_elements(self._zeros, 0, self.group_count)
        stored = unpack(words, self._bits, stop)[:, start:].T
        return (stored + np.uint8(self._zero_offset)) & np.uint8((1 << self._bits) - 1)


class PackedLayer(Layer):
    """compressed-tensors' pack-quantized. Codes and zeros are both offset by half their range."""

    def __init__(self, stored: StoredCheckpoint, prefix: str, bits: int, group_size: int) -> None:
        super().__init__(stored, prefix)
        self._bits = bits
        self.rows, words = self.shape_of("weight_packed")
        self.columns = words * 32 // bits
        if self.has("weight_shape"):
            self._take_width(self.claim("weight_shape", (2,), *_INDEXES), words)
        self.group_size = group_size if group_size > 0 else self.columns
        self._codes = self.claim("weight_packed", (self.rows, words), *_WORDS)
        self._scales = _Grid(self, "weight_scale", 1)
        self._zeros: _Grid | str | None = None
        if self.has("weight_zero_point"):
            if stored.tensors[f"{prefix}.weight_zero_point"].encoding in _WORDS:
                packed = (words_for(self.rows, bits), self.group_count)
                self._zeros = self.claim("weight_zero_point", packed, *_WORDS)
            else:
                self._zeros = _Grid(self, "weight_zero_point", 1, "i8")
        if self.has("weight_g_idx"):
            self.group_index = self.claim("weight_g_idx", (self.columns,), *_INDEXES)
        self.encoding = self.integer_encoding(bits, symmetric=self._zeros is None)

    def codes(self, start: int, stop: int) -> NDArray[Any]:
        return unpack(self.stored.read_elements(self._codes, start, stop), self._bits, self.columns)

    def scales(self, start: int, stop: int) -> Floats:
        return self._scales.read(start, stop)

    def zeros(self, start: int, stop: int) -> NDArray[Any]:
        if isinstance(self._zeros, str):
            words = self.stored.read_elements(self._zeros, 0, words_for(stop, self._bits))
            return unpack(words.T, self._bits, stop)[:, start:].T
        middle = np.full((stop - start, self.group_count), 1 << self._bits - 1, np.float32)
        return middle + self._zeros.read(start, stop) if self._zeros else middle

    def _take_width(self, name: str, words: int) -> None:
        """The last word may be part empty. Before a download, real models' full words are taken."""
        if self.stored.is_fetched(name):
            rows, self.columns = map(int, self.stored.read_elements(name, 0, 1)[0])
            if rows != self.rows or words_for(self.columns, self._bits) != words:
                raise self.mismatch(f"does not fit its weight_shape of {[rows, self.columns]}")


class ScaledLayer(Layer):
    """fp8 or int8 values, with a scale for the tensor, each row, each group or each block."""

    def __init__(self, stored: StoredCheckpoint, prefix: str, block: tuple[int, int]) -> None:
        super().__init__(stored, prefix)
        self.rows, self.columns = self.shape_of("weight")
        self._codes = self.claim("weight", (self.rows, self.columns), "fp8", "fp8_e5m2", "i8")
        self.encoding = "int8" if stored.tensors[self._codes].encoding == "i8" else "fp8"
        self.group_size = block[1] if block[1] > 0 else self.columns
        # Despite its name, weight_scale_inv multiplies too.
        suffix = next(filter(self.has, ("weight_scale_inv", "scale")), "weight_scale")
        self._scales = _Grid(self, suffix, block[0])
        self._zeros = None
        if self.has("weight_zero_point"):
            self._zeros = _Grid(self, "weight_zero_point", block[0], "i8", "fp8")

    def codes(self, start: int, stop: int) -> NDArray[Any]:
        return self.stored.read_rows(self._codes, start, stop)

    def scales(self, start: int, stop: int) -> Floats:
        return self._scales.read(start, stop)

    def zeros(self, start: int, stop: int) -> NDArray[Any]:
        if self._zeros:
            return self._zeros.read(start, stop)
        return np.zeros((stop - start, self.group_count), np.float32)


class _Grid:
    """A value for the whole matrix, or one for every `height` rows of each group."""

    def __init__(self, layer: Layer, suffix: str, height: int, *encodings: str) -> None:
        self._layer = layer
        self._height = height
        shape: tuple[int, ...] = (-(-layer.rows // height), layer.group_count)
        found = layer.stored.tensors.get(f"{layer.prefix}.{suffix}")
        if found and len(found.shape) <= 2 and math.prod(found.shape) == 1:
            shape, self._height = found.shape, layer.rows
        elif found and (*found.shape, 1) == shape:
            shape = found.shape
        self._is_matrix = len(shape) == 2
        self._name = layer.claim(suffix, shape, *encodings)

    def read(self, start: int, stop: int) -> Floats:
        stored, first = self._layer.stored, start // self._height
        if self._is_matrix:
            values = stored.read_rows(self._name, first, -(-stop // self._height))
        else:
            values = stored.read_rows(self._name, 0, 1).T[first:]
        spread = values[np.arange(start, stop) // self._height - first]
        return np.broadcast_to(spread, (stop - start, self._layer.group_count))
