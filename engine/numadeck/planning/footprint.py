"""Bytes that the native backend takes for weights, KV cache and scratch."""

from numadeck.architectures.operations import Attend, FeedForward, RouteExperts
from numadeck.architectures.program import Program
from numadeck.settings import Format, KvFormat

ROW_TILE = 16
CACHE_TILE = 128
_CACHE_LINE = 64
_CHUNK_ROWS = 64
_QUERY_BLOCK = 48
_INPUT_BLOCK = 48  # Bytes of 32 quantized activations.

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
    """Activations and work space of one shard with this many threads.

    This follows native/decoder/scratch.cpp for quantized weights, leaving out its smallest arrays.
    """
    # Values in a hidden layer for each token, and the rows that they come in.
    inners = [(0, 0)]
    for op in program.operations:
        if isinstance(op, FeedForward):
            inners.append((op.up.weight.rows, 1))
        elif isinstance(op, RouteExperts):
            inners.append((op.up.rows, op.routing.top_k))
    inputs = [*inners, *((weight.columns, 1) for weight in program.weights)]
    blocks = max(rows * round_up(width, 32) // 32 for width, rows in inputs) * _INPUT_BLOCK
    per_token = (
        sum(map(_float_row, (*program.buffers.values(), program.hidden_size)))
        + max(rows * _float_row(width) for width, rows in inners)
        + blocks
    )
    shared = batch * per_token
    per_thread = batch * 2 * _CHUNK_ROWS * 4 + blocks + _float_row(program.hidden_size)
    if program.attentions:
        attend = program.attentions[0]
        key, partial = 4 * attend.key_width, _float_row(attend.value_width)
        few_tokens = min(batch, max(1, min(8, 256 // attend.heads)))
        shared += few_tokens * attend.heads * round_up(context, CACHE_TILE) // CACHE_TILE * partial
        per_thread += _QUERY_BLOCK * (key + 2 * partial) + CACHE_TILE * (key + partial)
    return shared + threads * per_thread


def _float_row(width: int) -> int:
    return 4 * (round_up(width, ROW_TILE) + ROW_TILE)
