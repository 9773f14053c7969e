"""Small integers in 32-bit words, and in GGUF's 4-bit blocks."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from numadeck.arrays import Bytes, Floats

BLOCK = 32
# AWQ's nibbles hold outputs 0, 2, 4, 6, 1, 3, 5, 7; this is the nibble of each output.
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]


def words_for(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def unpack(words: NDArray[Any], bits: int, count: int) -> Bytes:
    """The first `count` values in each row of words, lowest bits first."""
    data = np.ascontiguousarray(words).view(np.uint8)
    if 8 % bits == 0:
        parts = [(data >> shift) & ((1 << bits) - 1) for shift in range(0, 8, bits)]
        return np.stack(parts, axis=-1).reshape(len(data), data.shape[1] * len(parts))[:, :count]
    stream = np.unpackbits(data, axis=-1, count=count * bits, bitorder="little")
    return np.packbits(stream.reshape(len(data), count, bits), axis=-1, bitorder="little")[..., 0]


def unpack_awq(words: NDArray[Any]) -> Bytes:
    rows, count = words.shape
    nibbles = unpack(words, 4, 8 * count).reshape(rows, count, 8)
    return nibbles[:, :, _AWQ_NIBBLES].reshape(rows, 8 * count)


def pack_blocks(codes: Bytes, scales: Floats, offsets: Floats | None) -> Bytes:
    """q4_0 blocks, or with `offsets` q4_1, from codes [rows, columns] and one scale a block."""
    rows, blocks = scales.shape
    padded = np.pad(codes, ((0, 0), (0, blocks * BLOCK - codes.shape[1])), constant_values=8)
    halves = padded.reshape(rows, blocks, 2, BLOCK // 2)
    with np.errstate(over="ignore"):  # The loader names a tensor that is not finite.
        factors = np.stack([scales] if offsets is None else [scales, offsets], -1).astype("<f2")
    parts = np.concatenate([factors.view(np.uint8), halves[:, :, 0] | halves[:, :, 1] << 4], -1)
    return parts.reshape(rows, blocks * parts.shape[-1])
