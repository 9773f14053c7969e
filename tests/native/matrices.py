"""Single matrices in the native module, and their values by the gguf package."""

import os

import gguf
import numpy as np

from numadeck import _native
from numadeck.architectures.operations import HIDDEN
from numadeck.architectures.program import Program
from numadeck.codebooks import packed_ranks
from numadeck.formats import FORMATS
from numadeck.planning import footprint
from tests.support.blocks import gguf_type

ISAS = _native.supported_isas()
DONE = _native.LoadResult.done


def dequantized(rows, format):
    if format == "q8align":
        blocks = rows.reshape(len(rows), -1, 36)
        values = blocks[..., :32].view(np.int8) * blocks[..., 32:].view(np.float32)
        return values.reshape(len(rows), -1)
    return gguf.dequantize(rows, gguf_type(format))


def one_thread():
    return _native.Pool([(0, [min(os.sched_getaffinity(0))])])


class LoneMatrix:
    def __init__(self, format, rows, columns, isa=ISAS[0]):
        self.rows = rows
        size = footprint.matrix_bytes(format, rows, columns)
        self.weights = _native.Weights(one_thread(), isa, [size])
        if FORMATS[format].has_codebook:
            self.weights.set_codebook(format, packed_ranks(format))
        self.matrix = self.weights.add_matrix(format, 1, rows, columns, "split", [0, rows])

    def load(self, values, encoding="fp32", importance=None):
        rows = np.ascontiguousarray(values).view(np.uint8)
        return self.weights.load_memory(self.matrix, 0, encoding, 0, rows, importance)

    def blocks(self):
        return self.weights.read_blocks(self.matrix, 0)

    def times(self, inputs):
        program = Program(1, {HIDDEN: 1})
        decoder = _native.Decoder(self.weights, program, {}, len(inputs), "fp16", 1, [], 0)
        outputs = np.empty((len(inputs), self.rows), np.float32)
        decoder.multiply(self.matrix, inputs, outputs)
        return outputs
