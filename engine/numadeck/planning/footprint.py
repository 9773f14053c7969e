"""Bytes that the native backend takes for weights, KV cache and scratch."""

from numadeck.architectures.operations import Attend, FeedForward, RouteExperts
from numadeck.architectures.program import Program
from numadeck.formats import Format, KvFormat, row_bytes
from numadeck.planning.plan import PAGE

ROW_TILE = 16
CHUNK_ROWS = 64  # The most rows of a matrix in one task.
QUERY_BLOCK = 48  # The most queries in one task.
INPUT_BLOCK = 32  # Activations that are quantized together.
_INPUT_BLOCK_BYTES = 48
_CACHE_LINE = 64


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def matrix_bytes(format: Format, rows: int, columns: int) -> int:
    """One shard's slice of one matrix."""
    return round_up(round_up(rows, ROW_TILE) * row_bytes(format, columns), _CACHE_LINE)


def vector_bytes(length: int) -> int:
    return round_up(4 * length, _CACHE_LINE)


def cache_tile_bytes(format: KvFormat, attend: Attend) -> int:
    """One tile of one KV head in one layer."""
    values = 0 if attend.value is None else round_up(attend.value_width, ROW_TILE)
    gains = 2 * 4
    return PAGE * (row_bytes(format, attend.key_width) + row_bytes(format, values) + gains)


def block_row_bytes(width: int) -> int:
    """One row of quantized activations."""
    return ceil_div(width, INPUT_BLOCK) * _INPUT_BLOCK_BYTES


def router_slices(columns: int) -> int:
    """How many parts of a router's columns are multiplied apart."""
    return ceil_div(columns, round_up(ceil_div(columns, 16), 128))


def are_scarce(rows: int, threads: int) -> bool:
    """Whether these rows of `down` are so few that each expert's become tasks of their own."""
    return 0 < ceil_div(rows, ROW_TILE) < 2 * threads


def scratch_bytes(
    program: Program, batch: int, context: int, threads: tuple[int, ...]
) -> tuple[int, ...]:
    """Activations and work space of shards with these threads.

    This follows native/decoder/scratch.cpp for quantized weights, leaving out its smallest arrays.
    """
    # Values in a hidden layer for each token, and the rows that they come in.
    inners, shard_work, thread_work = [(0, 0)], 0, 0
    for op in program.operations:
        if isinstance(op, FeedForward):
            inners.append((op.up.weight.rows, 1))
        elif isinstance(op, RouteExperts):
            inners.append((op.up.rows, op.routing.top_k))
            shard_work = max(shard_work, batch * _routing_bytes(op, threads))
        elif isinstance(op, Attend):
            key, partial = 4 * op.key_width, _float_row(op.value_width)
            few_tokens = min(batch, max(1, min(8, 256 // op.heads)))
            tiles = min(ceil_div(context, PAGE), (op.window or context) // PAGE + 3)
            shard_work = max(shard_work, few_tokens * op.heads * tiles * partial)
            space = QUERY_BLOCK * (key + 2 * partial) + PAGE * (key + partial)
            thread_work = max(thread_work, space)
    inputs = [*inners, *((weight.columns, 1) for weight in program.weights)]
    blocks = max(rows * block_row_bytes(width) for width, rows in inputs)
    per_token = (
        sum(map(_float_row, (*program.buffers.values(), program.hidden_size)))
        + max(rows * _float_row(width) for width, rows in inners)
        + blocks
    )
    per_thread = batch * 2 * CHUNK_ROWS * 4 + blocks + _float_row(program.hidden_size) + thread_work
    return tuple(batch * per_token + shard_work + count * per_thread for count in threads)


def _routing_bytes(op: RouteExperts, threads: tuple[int, ...]) -> int:
    """For each token."""
    router = op.router.weight
    shares = ((round_up(op.down.rows * own // sum(threads), ROW_TILE), own) for own in threads)
    results = max((rows for rows, own in shares if are_scarce(rows, own)), default=0)
    return 4 * (router.rows * router_slices(router.columns) + op.routing.top_k * (5 + results))


def _float_row(width: int) -> int:
    return 4 * (round_up(width, ROW_TILE) + ROW_TILE)
