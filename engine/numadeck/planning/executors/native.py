"""The native backend's costs."""

from numadeck.architectures.operations import PagedCache
from numadeck.architectures.weights import Weight
from numadeck.formats import Format, KvFormat
from numadeck.hardware.abilities import NATIVE
from numadeck.hardware.devices import ResolvedDevice
from numadeck.planning import footprint
from numadeck.planning.executors.executor import Assignment, Executor
from numadeck.planning.plan import CachePlan, Shard
from numadeck.settings import Store


class NativeExecutor(Executor):
    abilities = NATIVE

    def arrange(self, shards: tuple[Shard, ...]) -> tuple[Shard, ...]:
        return shards

    def default_quant(self, device: ResolvedDevice) -> tuple[Format, str]:
        return "q8_0", "the native default, close to lossless"

    def weight_bytes(
        self, work: Assignment, weight: Weight, format: Format, store: Store, rows: tuple[int, ...]
    ) -> tuple[int, ...]:
        if weight.is_vector:
            return (footprint.vector_bytes(weight.columns),) * len(rows)
        if store != "split":
            rows = (weight.rows,) + (weight.rows if store == "mirror" else 0,) * (len(rows) - 1)
        return tuple(
            weight.count * footprint.matrix_bytes(format, own, weight.columns) for own in rows
        )

    def page_bytes(self, work: Assignment, cache: PagedCache, format: KvFormat) -> int:
        return footprint.cache_tile_bytes(format, cache)

    def slot_bytes(self, work: Assignment, threads: tuple[int, ...]) -> tuple[int, ...]:
        return footprint.slot_bytes(work.program, threads)

    def scratch_bytes(
        self, work: Assignment, batch: int, cache: CachePlan, threads: tuple[int, ...]
    ) -> tuple[int, ...]:
        return footprint.scratch_bytes(work.program, batch, cache.context, threads)
