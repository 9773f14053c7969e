"""Blocks of random bytes in any of GGUF's types, with scales that keep their values modest."""

import re

import gguf
import numpy as np

from numadeck.formats import FORMATS

BLOCK_FORMATS = [name for name, row in FORMATS.items() if row.gguf_type and not row.is_plain]
WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 8, "head_dim": 32}
# Where a block has its half-precision scales, if not in its first two bytes.
_HALVES = {"q6_k": [208], "q3_k": [108], "q2_k": [80, 82]}
_HALVES |= dict.fromkeys(("q4_1", "q5_1", "q4_k", "q5_k"), (0, 2))


def gguf_type(format):
    return gguf.GGMLQuantizationType[re.sub("^FP", "F", format.upper())]


def random_blocks(format, rows, columns, random):
    values, size = gguf.GGML_QUANT_SIZES[gguf_type(format)]
    blocks = random.integers(0, 256, (rows, -(-columns // values), size), np.uint8)
    if format == "mxfp4":
        blocks[..., 0] = random.integers(118, 123, blocks.shape[:2])
    elif format == "nvfp4":
        blocks[..., :4] = random.integers(0, 24, (*blocks.shape[:2], 4))
    else:
        _set_halves(blocks, format, lambda: random.uniform(-1, 1, blocks.shape[:2]))
        unit = 0.07 / gguf.dequantize(blocks.reshape(rows, -1), gguf_type(format)).std()
        _set_halves(blocks, format, lambda: random.uniform(-unit, unit, blocks.shape[:2]))
    return blocks.reshape(rows, -1)


def _set_halves(blocks, format, draw):
    if format == "iq1_m":  # A nibble at the top of each of its last four words.
        nibbles = draw().astype(np.float16).view(np.uint16)[..., None] >> 4 * np.arange(4) & 15
        blocks[..., 49::2] = blocks[..., 49::2] & 15 | nibbles << 4
        return
    for at in _HALVES.get(format, [0]):
        blocks[..., at : at + 2] = draw().astype(np.float16)[..., None].view(np.uint8)


def scale_bytes(format, shape):
    """True for the bytes of rows that cannot take just any value."""
    mask = np.zeros(gguf.GGML_QUANT_SIZES[gguf_type(format)][1], bool)
    special = {"mxfp4": [0], "nvfp4": range(4), "iq1_m": range(49, 56, 2)}
    halves = [at + byte for at in _HALVES.get(format, [0]) for byte in (0, 1)]
    mask[list(special.get(format, halves))] = True
    return np.resize(mask, shape)
