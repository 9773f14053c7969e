"""Bytes that the native backend takes for weights, KV cache and scratch."""

from itertools import accumulate, pairwise

from numadeck.architectures.operations import (
    Attend,
    FeedForward,
    Multiply,
    PagedCache,
    RouteExperts,
)
from numadeck.architectures.program import Program
from numadeck.architectures.recurrent import Recur, State
from numadeck.architectures.sparse import AttendSparse, Choose, Remember
from numadeck.formats import Format, KvFormat, row_bytes
from numadeck.planning.plan import PAGE

ROW_TILE = 16
# The most rows of a matrix in one task: for several tokens, and for one.
CHUNK_ROWS, SINGLE_CHUNK_ROWS = 64, 512
QUERY_BLOCK = 48  # The most queries in one task.
INPUT_BLOCK = 32  # Activations that are quantized together.
_INPUT_BLOCK_BYTES = 48
_CACHE_LINE = 64
_CHOOSING_TOKENS, _RECURRING_TOKENS = 8, 16  # That are worked on together.


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def matrix_bytes(format: Format, rows: int, columns: int) -> int:
    """One shard's slice of one matrix."""
    return round_up(round_up(rows, ROW_TILE) * row_bytes(format, columns), _CACHE_LINE)


def vector_bytes(length: int) -> int:
    return round_up(4 * length, _CACHE_LINE)


def cache_tile_bytes(format: KvFormat, cache: PagedCache) -> int:
    """One page of one KV head in one layer."""
    gain = 4
    if cache.stride:
        widths = filter(None, (cache.key_width, cache.value_width))
        sizes = (row_bytes(format, round_up(width, INPUT_BLOCK)) for width in widths)
        return PAGE // cache.stride * sum(round_up(size, 4) + gain for size in sizes)
    values = round_up(cache.value_width or 0, ROW_TILE)
    return PAGE * (row_bytes(format, cache.key_width) + row_bytes(format, values) + 2 * gain)


def state_parts(state: State, threads: tuple[int, ...]) -> tuple[int, ...]:
    """How many parts each shard keeps and computes."""
    bounds = (state.parts * done // sum(threads) for done in accumulate(threads, initial=0))
    return tuple(stop - start for start, stop in pairwise(bounds))


def slot_bytes(program: Program, threads: tuple[int, ...]) -> tuple[int, ...]:
    sizes = [0] * len(threads)
    for op in program.recurrences:
        for shard, parts in enumerate(state_parts(op.state, threads)):
            sizes[shard] += parts * vector_bytes(op.state.values)
    return tuple(sizes)


def block_row_bytes(width: int) -> int:
    """One row of quantized activations."""
    return ceil_div(width, INPUT_BLOCK) * _INPUT_BLOCK_BYTES


def router_slices(columns: int) -> int:
    """How many parts of a router's columns are multiplied apart."""
    return ceil_div(columns, round_up(ceil_div(columns, 16), 128))


def _are_scarce(rows: int, threads: int) -> bool:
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
    strides: dict[str, int] = {}
    for op in program.operations:
        if isinstance(op, FeedForward):
            inners.append((op.up.weight.rows, 1))
        elif isinstance(op, RouteExperts):
            inners.append((op.up.weight.rows, op.routing.top_k))
            shard_work = max(shard_work, batch * _routing_bytes(op, threads))
        elif isinstance(op, Attend):
            few_tokens = min(batch, max(1, min(8, 256 // op.heads)))
            tiles = min(ceil_div(context, PAGE), (op.window or context) // PAGE + 3)
            shard_work = max(shard_work, few_tokens * op.heads * tiles * _float_row(op.value_width))
            thread_work = max(thread_work, _attention_bytes(op.key_width, op.value_width))
        elif isinstance(op, AttendSparse):
            key_width = program.buffers[op.query] // op.heads
            thread_work = max(thread_work, _attention_bytes(key_width, op.value_width))
        elif isinstance(op, Remember):
            strides[op.memory] = op.cache.stride or 1
        elif isinstance(op, Choose):
            scores = 4 * context // (strides[op.memory] * (op.block or 1))
            shard_work = max(shard_work, _CHOOSING_TOKENS * (op.heads if op.block else 1) * scores)
            thread_work = max(thread_work, scores + 4 * op.target_width)
        elif isinstance(op, Recur):
            thread_work = max(
                thread_work, 4 * _RECURRING_TOKENS * (4 * op.key_width + 2 * op.value_width)
            )
        elif isinstance(op, Multiply):
            thread_work = max(thread_work, 8 * program.buffers[op.target])
    inputs = [*inners, *((weight.columns, 1) for weight in program.weights if not weight.is_vector)]
    blocks = max(rows * block_row_bytes(width) for width, rows in inputs)
    per_token = (
        sum(map(_float_row, (*program.buffers.values(), program.hidden_size)))
        + max(rows * _float_row(width) for width, rows in inners)
        + blocks
    )
    chunks = 2 * 4 * max(batch * CHUNK_ROWS, SINGLE_CHUNK_ROWS)
    per_thread = chunks + blocks + _float_row(program.hidden_size) + thread_work
    return tuple(batch * per_token + shard_work + count * per_thread for count in threads)


def _attention_bytes(key_width: int, value_width: int) -> int:
    """For each thread: a block of queries, and a page."""
    key, partial = 4 * key_width, _float_row(value_width)
    return QUERY_BLOCK * (key + 2 * partial) + PAGE * (key + partial)


def _routing_bytes(op: RouteExperts, threads: tuple[int, ...]) -> int:
    """For each token."""
    slices = 1 if isinstance(op.router, str) else router_slices(op.router.weight.columns)
    shares = (
        (round_up(op.down.weight.rows * own // sum(threads), ROW_TILE), own) for own in threads
    )
    results = max((rows for rows, own in shares if _are_scarce(rows, own)), default=0)
    return 4 * (op.count * slices + op.routing.top_k * (5 + results))


def _float_row(width: int) -> int:
    return 4 * (round_up(width, ROW_TILE) + ROW_TILE)
