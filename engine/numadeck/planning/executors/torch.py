"""The torch backend's costs."""

from numadeck.architectures.operations import PagedCache
from numadeck.architectures.weights import Weight
from numadeck.formats import Format, KvFormat
from numadeck.hardware.abilities import TORCH
from numadeck.hardware.devices import ResolvedDevice
from numadeck.planning import torch_footprint
from numadeck.planning.executors.executor import PROCESS_BYTES, Assignment, Executor
from numadeck.planning.plan import CachePlan, Shard
from numadeck.settings import Store

TORCH_BYTES = 210 << 20  # What importing torch adds to a process.


class TorchExecutor(Executor):
    abilities = TORCH
    process_bytes = PROCESS_BYTES + TORCH_BYTES

    def arrange(self, shards: tuple[Shard, ...]) -> tuple[Shard, ...]:
        """One, with all the threads."""
        cpus = tuple(cpu for shard in shards for cpu in shard.cpus)
        return (Shard(shards[0].node, shards[0].memory_node, cpus),)

    def default_quant(self, device: ResolvedDevice) -> tuple[Format, str]:
        return device.dtype, "torch keeps weights in its dtype"

    def weight_bytes(
        self, work: Assignment, weight: Weight, format: Format, store: Store, rows: tuple[int, ...]
    ) -> tuple[int, ...]:
        return (
            torch_footprint.weight_bytes(weight, format, work.program, work.settings, work.device),
        )

    def page_bytes(self, work: Assignment, cache: PagedCache, format: KvFormat) -> int:
        return torch_footprint.cache_tile_bytes(format, cache, work.device.dtype)

    def slot_bytes(self, work: Assignment, threads: tuple[int, ...]) -> tuple[int, ...]:
        return (4 * sum(map(torch_footprint.state_values, work.program.recurrences)),)

    def scratch_bytes(
        self, work: Assignment, batch: int, cache: CachePlan, threads: tuple[int, ...]
    ) -> tuple[int, ...]:
        return (torch_footprint.scratch_bytes(work.program, batch, cache.context, work.device),)
