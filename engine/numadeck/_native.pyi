"""The C++ core. Every call checks its sizes, and raises ValueError for a wrong one."""

import enum
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from numadeck.architectures.program import Program
from numadeck.arrays import Bytes, Floats, TokenIds

_Shards = Sequence[tuple[int, Sequence[int]]]  # Memory node, and one CPU for each thread.
_Regions = list[tuple[int, int, int]]  # Shard, address, bytes.
_Check = Callable[[], None]  # Called about every 50 ms; raising stops the work.

def supported_isas() -> list[str]:
    """The instruction sets that this CPU runs, fastest first."""

def page_nodes(address: int, size: int, /) -> dict[int, int]:
    """Bytes of the range on each node, -1 meaning absent. Raises OSError if denied."""

def binding_problem(node: int, /) -> str | None:
    """Why memory cannot be bound to the node, if it cannot."""

def read_bandwidth(shards: _Shards, bytes_per_shard: int, /) -> float:
    """Bytes per second that all shards read together."""

def quantize(values: Floats, format: str, importance: Floats | None = None) -> Bytes:
    """Rows of GGUF blocks. Raises OverflowError for a value that the format cannot hold."""

class Pool:
    def __init__(self, shards: _Shards, /) -> None: ...
    @property
    def pinning_problem(self) -> str | None: ...
    def adopt_caller(self) -> None:
        """Pin the calling thread as worker 0, until it is released or the pool is gone."""

    def release_caller(self) -> None: ...
    def counts(self, shard: int, /) -> tuple[int, int, int]:
        """So far: barriers of all threads, barriers of this shard alone, and its tasks."""

    def affinities(self) -> list[list[list[int]]]: ...

def fit_scales(values: Floats, format: str, importance: Floats, /) -> tuple[Bytes, Floats]:
    """Blocks without codes, and their grid: [scales and offsets, rows, runs of 16 columns]."""

def write_codes(values: Floats, format: str, blocks: Bytes, grid: Floats) -> None: ...
def feed_back(format: str, weights: Floats, grid: Floats, shares: Floats, values: Floats) -> None:
    """`Kernels::feed_back`. Here arrays are [columns, rows], and the grid has every column."""

MAX_VOCABULARY: int

class Sampler:
    def __init__(
        self,
        temperature: float,
        top_k: int,
        top_p: float,
        min_p: float,
        repetition_penalty: float,
        prompt: Sequence[int],
        suppressed: Sequence[int],
        isa: str,
        /,
    ) -> None: ...
    def sample(
        self, logits: Floats, mask: TokenIds | None, first: float, second: float
    ) -> tuple[int, int] | None:
        """A token and how many of the two draws it took, or None if no token is allowed."""
    def candidates(
        self, logits: Floats, mask: TokenIds | None
    ) -> tuple[list[int], list[float]]: ...

def top_tokens(scores: Floats, count: int, isa: str, /) -> list[int]: ...

class LoadResult(enum.Enum):
    done = ...
    cut_short = ...
    unreadable = ...
    not_finite = ...
    too_large = ...

class Vector:
    def regions(self) -> _Regions: ...

class Matrix:
    def regions(self) -> _Regions: ...
    def observe(self) -> None:
        """Keep every row that it multiplies from now on. Not for a router."""

    def take_observed(self, item: int, /) -> Floats: ...

class Weights:
    def __init__(self, pool: Pool, isa: str, shard_bytes: Sequence[int], /) -> None: ...
    @property
    def binding_problem(self) -> str | None: ...
    def add_vector(self, values: Floats, /) -> Vector: ...
    def add_matrix(
        self, format: str, count: int, rows: int, columns: int, store: str, bounds: Sequence[int], /
    ) -> Matrix: ...
    def set_codebook(self, format: str, entries: NDArray[np.uint32], /) -> None: ...
    def set_factor(self, matrix: Matrix, item: int, factor: float, /) -> None: ...
    def reorder_inputs(self, matrix: Matrix, item: int, order: Sequence[int], /) -> None: ...
    def load_file(
        self,
        matrix: Matrix,
        item: int,
        encoding: str,
        file: int,
        runs: Sequence[tuple[int, int]],  # Byte offset, rows.
        importance: Floats | None,
        check: _Check,
    ) -> LoadResult: ...
    def load_memory(
        self,
        matrix: Matrix,
        item: int,
        encoding: str,
        first_row: int,
        rows: Bytes,
        importance: Floats | None,
    ) -> LoadResult: ...
    def use_pool(self, pool: Pool, /) -> None: ...
    def read_blocks(
        self, matrix: Matrix, item: int, start: int = 0, stop: int | None = None
    ) -> Bytes: ...
    def read_stack(self, matrix: Matrix, first_item: int, rows: Bytes) -> None: ...

class Decoder:
    def __init__(
        self,
        weights: Weights,
        program: Program,
        loaded: Mapping[str, Matrix | Vector],
        batch: int,
        cache_format: str,
        context: int,
        pools: Sequence[tuple[int, Sequence[int]]],  # Pages, and their owners.
        slots: int,
        /,
    ) -> None: ...
    def scratch_regions(self) -> _Regions: ...
    def cache_regions(self) -> _Regions: ...
    def copy_page(self, pool: int, source: int, target: int, /) -> None: ...
    def step(
        self,
        # Tokens, position, pages, and the slots to read and write.
        spans: Sequence[tuple[int, int, Sequence[Sequence[int]], int, int]],
        token_ids: TokenIds | None,
        hidden_inputs: Floats | None,
        rope_angles: Sequence[Floats],
        logit_rows: TokenIds,
        logits: Floats,
        hidden_outputs: Floats | None,
        stop: NDArray[np.int32],
        check: _Check | None,
        choices: NDArray[np.int32] | None = None,  # To fill: each routing's [tokens, top_k].
        is_timed: bool = False,
        delay: tuple[int, int, int] = (-1, -1, 0),
        leg: int | None = None,  # Of `Program.legs`, with rows for each buffer that crosses.
        arrivals: Sequence[Floats] = (),
        departures: Sequence[Floats] = (),
    ) -> bool:
        """False if it gave up because another thread made `stop[0]` non-zero."""

    def marks(self) -> NDArray[np.int64]:
        """Of the last timed step, as `Observation.marks`."""

    def multiply(self, matrix: Matrix, inputs: Floats, outputs: Floats) -> None: ...
