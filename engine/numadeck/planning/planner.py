"""Build the load plan: a pure function of tensor headers, settings and topology."""

from collections.abc import Mapping
from functools import cached_property
from itertools import pairwise

from msgspec.structs import replace

from numadeck.architectures.dividing import divide
from numadeck.architectures.operations import Embed
from numadeck.architectures.program import Program
from numadeck.architectures.weights import Weight
from numadeck.checkpoints.checkpoint import Checkpoint
from numadeck.errors import SettingsError
from numadeck.formats import Format
from numadeck.hardware.devices import HOST, ResolvedDevice
from numadeck.hardware.machine import Topology
from numadeck.planning.cache import plan_cache
from numadeck.planning.division import row_bounds
from numadeck.planning.executors import executor_named
from numadeck.planning.executors.executor import Assignment
from numadeck.planning.fit import shard_weight_bytes
from numadeck.planning.footprint import INPUT_BLOCK
from numadeck.planning.format_rules import FormatRules
from numadeck.planning.offload import HOST_OWNER, Offload
from numadeck.planning.parts import join_parts
from numadeck.planning.plan import LoadPlan, Segment, WeightPlan
from numadeck.planning.shards import choose_shards
from numadeck.settings import Settings, Store

DEFAULT_CONTEXT = 4096
MAX_CONTEXT = 1 << 24
MAX_WHOLE_TEXT = 1 << 14


def build_plan(
    checkpoint: Checkpoint,
    program: Program,
    settings: Settings,
    topology: Topology,
    device: ResolvedDevice,
    formats: Mapping[str, Format] | None = None,
    spare: Mapping[str, int] | None = None,
) -> LoadPlan:
    """`formats` overrides the format of matrices, by weight name. The plan may not fit.

    `spare` has, by device, the bytes that it will have beyond those free now.
    """
    return Planner(checkpoint, program, settings, topology, device, formats, spare).plan()


class Planner:
    def __init__(
        self,
        checkpoint: Checkpoint,
        program: Program,
        settings: Settings,
        topology: Topology,
        device: ResolvedDevice,
        formats: Mapping[str, Format] | None = None,
        spare: Mapping[str, int] | None = None,
    ) -> None:
        self._formats, self._spare = formats or {}, spare or {}
        _check_overrides(program, settings, self._formats)
        self._rules = FormatRules(checkpoint, program, settings, device)
        self._work = Assignment(program, settings, device)
        self._shards = choose_shards(settings, topology).shards
        self._context = context_of(program, settings)
        self._batch = min(settings.batch, self._context) if program.is_causal else self._context
        self.whole = self._plan_on(program, device)  # With everything on the first device.

    @cached_property
    def offload(self) -> Offload | None:
        """None where there is nothing to divide, or nothing to divide it with."""
        work = self._work
        can_divide = work.device.abilities.accelerates and work.program.layers
        return Offload(work, self.whole, self._spare) if can_divide else None

    def plan(self) -> LoadPlan:
        if self._stays_whole() or (offload := self.offload) is None:
            return self.whole
        division = offload.choose()
        owners = offload.owners(division)
        used = sorted(set(owners))
        devices = [HOST if at == HOST_OWNER else self._work.device.each[at] for at in used]
        if len(used) == 1:
            return self._plan_on(self._work.program, devices[0])
        owners = [used.index(owner) for owner in owners]
        divided = divide(self._work.program, owners[:-1], len(used))
        parts = [self._plan_on(e.program, at) for e, at in zip(divided.parts, devices, strict=True)]
        if room := offload.stream_bytes(division):
            for at in {visit.home for visit in divided.visits if visit.home is not None}:
                scratch = (parts[at].scratch_bytes[0] + room,)
                parts[at] = replace(parts[at], scratch_bytes=scratch, stream_bytes=room)
        return join_parts(self.whole, parts, owners)

    def _stays_whole(self) -> bool:
        settings, device = self._work.settings, self._work.device
        if device.others or settings.cpu_experts or settings.device_layers not in (None, "all"):
            return False
        if device.free_bytes is None:
            return True
        whole = self.whole
        needed = sum((*shard_weight_bytes(whole), *whole.cache.shard_bytes, *whole.scratch_bytes))
        room = device.free_bytes + self._spare.get(device.name, 0)
        return needed <= min(room, device.cap_bytes or room)

    def _plan_on(self, program: Program, device: ResolvedDevice) -> LoadPlan:
        settings, rules = self._work.settings, self._rules
        executor, work = executor_named(device.backend), Assignment(program, settings, device)
        shards = executor.arrange(self._shards)
        threads = tuple(len(shard.cpus) for shard in shards)

        def plan_weight(weight: Weight) -> WeightPlan:
            format = self._formats.get(weight.name) or rules.format(weight)
            store = _store(weight, program, settings)
            bounds = row_bounds(weight.rows, threads, _row_group(weight, program))
            rows = tuple(stop - start for start, stop in pairwise(bounds))
            sizes = executor.weight_bytes(work, weight, format, store, rows)
            encoding = rules.source_encoding(weight)
            return WeightPlan(
                weight.name, weight.role, weight.layer, format, encoding, store, bounds, sizes
            )

        cache = plan_cache(work, rules.kv[0], self._context, self._batch, threads)
        operations, own = len(program.operations), tuple(range(len(shards)))
        return LoadPlan(
            segments=(Segment(0, operations, device.backend, device.name, device.dtype, own),),
            batch=self._batch,
            shards=shards,
            weights=tuple(plan_weight(weight) for weight in program.weights),
            cache=cache,
            scratch_bytes=executor.scratch_bytes(work, self._batch, cache, threads),
            has_kernels=device.has_kernels,
        )


def _check_overrides(program: Program, settings: Settings, formats: Mapping[str, Format]) -> None:
    matrices = {weight.name for weight in program.weights if not weight.is_vector}
    if unknown := sorted(formats.keys() - matrices):
        raise SettingsError(
            f"This model has no matrix named {', '.join(unknown)}.",
            "Make the mixed plan for this model again.",
            setting="weight_budget",
        )
    for role, store in settings.role_placement.items():
        if role in ("norm", "bias") and store != "mirror":
            raise SettingsError(
                f"The role {role} cannot be stored as {store}: every thread reads all of it.",
                "Leave it mirrored.",
                setting="role_placement",
            )


def _store(weight: Weight, program: Program, settings: Settings) -> Store:
    if weight.is_vector:
        return "mirror"
    chosen = settings.role_placement
    if program.head and weight is program.head.linear.weight:
        # A tied embedding is multiplied as the head, and only looked up as the embedding.
        is_tied = any(isinstance(op, Embed) and op.table is weight for op in program.prologue)
        as_embedding = chosen.get("embedding") if is_tied else None
        return chosen.get("head") or as_embedding or settings.placement
    if weight.role == "embedding":
        return chosen.get("embedding", "first")
    return chosen.get(weight.role, "mirror" if weight.role == "router" else settings.placement)


def _row_group(weight: Weight, program: Program) -> int:
    """Rows that had best stay on one shard: a head, or a block that is quantized as it is made."""
    if weight.role in ("gate", "up"):
        return INPUT_BLOCK
    attend = program.attention_beside.get(weight.name)
    if weight.role not in ("query", "key", "value") or attend is None:
        return 1
    return attend.value_width if weight.role == "value" else attend.key_width


def context_of(program: Program, settings: Settings) -> int:
    if settings.context is None:
        return min(program.max_context, DEFAULT_CONTEXT)
    tables = [op.positions for op in program.prologue if isinstance(op, Embed) and op.positions]
    limit = tables[0].rows if tables else MAX_CONTEXT if program.is_causal else MAX_WHOLE_TEXT
    if not 1 <= settings.context <= limit:
        why = f": this model has learned {limit:,} positions" if tables else ""
        if not (tables or program.is_causal):
            why = ": this model reads a whole text in one step"
        raise SettingsError(
            f"A context of {settings.context:,} tokens cannot be used{why}.",
            f"Choose from 1 to {limit:,}.",
            setting="context",
        )
    return settings.context
