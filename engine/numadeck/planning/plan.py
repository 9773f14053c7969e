"""The load plan: what the fit display draws and the loader executes."""

import msgspec

from numadeck.settings import BackendName, Dtype, Format, KvFormat, Role, Store

PAGE = 128  # Positions. Attention works in tiles of this size, so paging changes no result.


class Shard(msgspec.Struct, frozen=True):
    """A group of threads with memory of its own. A torch plan has exactly one."""

    node: int
    memory_node: int  # The nearest node with memory.
    cpus: tuple[int, ...]  # One thread for each entry; a CPU may repeat.


class WeightPlan(msgspec.Struct, frozen=True):
    """One weight. Vectors are always fp32 and mirrored."""

    name: str
    role: Role
    layer: int | None
    format: Format
    source_encoding: str
    store: Store
    # Shard i computes rows [row_bounds[i], row_bounds[i + 1]) of each matrix, whatever the store
    # method. Inner bounds are multiples of `footprint.ROW_TILE`, or equal to the row count.
    row_bounds: tuple[int, ...]
    shard_bytes: tuple[int, ...]


class PoolPlan(msgspec.Struct, frozen=True):
    """The pages of one kind of cache. A page holds `PAGE` positions of all its layers."""

    pages: int
    window: int | None
    # The shard that keeps KV head h of page p, in every layer, is owners[p * kv_heads + h].
    owners: tuple[int, ...]

    def first_seen(self, position: int) -> int:
        """Which of a sequence's pages is the first that this position attends to."""
        return max(0, position + 1 - self.window) // PAGE if self.window else 0


class CachePlan(msgspec.Struct, frozen=True):
    """What all sequences share."""

    format: KvFormat
    context: int  # The longest sequence.
    tokens: int  # Of all sequences together.
    parallel: int  # The most sequences in one step.
    pools: tuple[PoolPlan, ...]  # In the order of `Program.caches`.
    shard_bytes: tuple[int, ...]
    slots: int = 0  # Copies of the recurrent state, for a program that has any.


class LoadPlan(msgspec.Struct, frozen=True):
    backend: BackendName
    device: str  # As torch spells it: "cpu", "cuda:0".
    dtype: Dtype
    batch: int  # The most tokens in one step.
    shards: tuple[Shard, ...]
    weights: tuple[WeightPlan, ...]  # In the order of `Program.weights`.
    cache: CachePlan
    scratch_bytes: tuple[int, ...]
