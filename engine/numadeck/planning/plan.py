"""The load plan: what the fit display draws and the loader executes."""

import msgspec

from numadeck.settings import BackendName, Dtype, Format, KvFormat, Role, Store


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


class CachePlan(msgspec.Struct, frozen=True):
    """One sequence's KV cache, cut into tiles of `footprint.CACHE_TILE` positions."""

    format: KvFormat
    context: int
    # The shard that keeps tile t of KV head h, in every layer, is owners[t * kv_heads + h].
    owners: tuple[int, ...]
    shard_bytes: tuple[int, ...]


class LoadPlan(msgspec.Struct, frozen=True):
    backend: BackendName
    device: str  # As torch spells it: "cpu", "cuda:0".
    dtype: Dtype
    batch: int  # The most tokens in one step.
    shards: tuple[Shard, ...]
    weights: tuple[WeightPlan, ...]  # In the order of `Program.weights`.
    cache: CachePlan
    scratch_bytes: tuple[int, ...]
