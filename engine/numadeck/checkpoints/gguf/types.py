"""GGUF's tensor types. The gguf package is slow to import, so only rare types ask it."""

from dataclasses import dataclass

import numpy as np

from numadeck.arrays import Bytes, Floats
from numadeck.checkpoints.stored.tensors import ELEMENT_TYPES, to_floats
from numadeck.errors import UnsupportedModelError
from numadeck.formats import FORMATS


@dataclass(frozen=True, slots=True)
class TensorType:
    code: int
    encoding: str
    block_values: int
    block_bytes: int

    def decode(self, rows: Bytes) -> Floats:
        """[rows, bytes] to [rows, values]."""
        if self.block_values == 1:
            return to_floats(rows.view(ELEMENT_TYPES[self.encoding]), self.encoding)
        if not len(rows):
            return np.empty((0, rows.shape[1] // self.block_bytes * self.block_values), np.float32)
        from gguf import GGMLQuantizationType, dequantize

        with np.errstate(all="ignore"):  # The loader names a tensor that is not finite.
            return dequantize(rows, GGMLQuantizationType(self.code)).astype(np.float32, copy=False)


_KNOWN = {
    row.gguf_type: TensorType(row.gguf_type, row.name, row.block_values, row.block_bytes)
    for row in FORMATS.values()
    if row.gguf_type is not None
} | {26: TensorType(26, "i32", 1, 4)}


def type_named(encoding: str) -> TensorType:
    return next(kind for kind in _KNOWN.values() if kind.encoding == encoding)


def tensor_type(code: int, subject: str) -> TensorType:
    if code not in _KNOWN:
        import gguf

        name = str(code)
        try:
            kind = gguf.GGMLQuantizationType(code)
            name = kind.name
            values, size = gguf.GGML_QUANT_SIZES[kind]
            gguf.dequantize(np.zeros((1, size), np.uint8), kind)
        except (ValueError, NotImplementedError):
            raise UnsupportedModelError(
                f"{subject} has the type {name}, which the gguf package cannot decode.",
                "Choose another quantization, such as Q4_K_M or Q8_0.",
            ) from None
        _KNOWN[code] = TensorType(code, name.lower(), values, size)
    return _KNOWN[code]
