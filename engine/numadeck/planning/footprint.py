"""Bytes that the native backend takes for weights, KV cache and scratch."""

from numadeck.architectures.operations import Attend
from numadeck.architectures.program import Program
from numadeck.settings import Format, KvFormat

ROW_TILE = 16
CACHE_TILE = 128
_CACHE_LINE = 64

# Values in a block, and its bytes.
BLOCKS: dict[Format, tuple[int, int]] = {
    "fp32": (1, 4),
    "fp16": (1, 2),
    "bf16": (1, 2),
    "q8_0": (32, 34),
    "q8align": (32, 36),
    "q4_0": (32, 18),
    "q4_1": (32, 20),
    "q4_k": (256, 144),
    "q6_k": (256, 210),
}


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def row_bytes(format: Format, columns: int) -> int:
    values, size = BLOCKS[format]
    return round_up(columns, values) // values * size


def matrix_bytes(format: Format, rows: int, columns: int) -> int:
    """One shard's slice of one matrix."""
    return round_up(round_up(rows, ROW_TILE) * row_bytes(format, columns), _CACHE_LINE)


def vector_bytes(length: int) -> int:
    return round_up(4 * length, _CACHE_LINE)


def cache_tile_bytes(format: KvFormat, attend: Attend) -> int:
    """One tile of one KV head in one layer."""
    values = 0 if attend.value is None else round_up(attend.value_width, ROW_TILE)
    gains = 2 * 4
    return CACHE_TILE * (row_bytes(format, attend.key_width) + row_bytes(format, values) + gains)


def scratch_bytes(program: Program, batch: int, context: int, threads: int) -> int:
    """Activations and work space of one shard with this many threads."""
    return 8 * batch * sum(program.buffers.values()) + threads * (1 << 20)
