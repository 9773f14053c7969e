"""Plans a model over several machines. Each takes a section, and plans it like a whole model."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise

from msgspec.structs import replace

from numadeck.architectures.dividing import layer_places
from numadeck.architectures.program import Program, weights_in
from numadeck.checkpoints.checkpoint import Checkpoint
from numadeck.errors import SettingsError
from numadeck.hardware.devices import HOST
from numadeck.planning.balancing import Stage, balance
from numadeck.planning.cache import layer_cache_bytes
from numadeck.planning.estimate import Estimator, read_limit, speeds_key
from numadeck.planning.executors.executor import Assignment
from numadeck.planning.fit import Credit, Fit, check_fit, process_bytes, spare_bytes
from numadeck.planning.machines import Machine, settings_on
from numadeck.planning.parts import join_shares
from numadeck.planning.plan import LoadPlan, Share
from numadeck.planning.planner import Planner, build_plan
from numadeck.planning.shards import choose_shards
from numadeck.planning.traffic import count_traffic
from numadeck.settings import Settings

_TRIES = 5
_FILLED = 0.97  # Of a machine's room, since its share's own plan differs a little from this one.


class SpreadPlanner:
    """`machines` are in the order of their layers. The last is the engine's, and has the head."""

    offload = None

    def __init__(
        self,
        checkpoint: Checkpoint,
        program: Program,
        settings: Settings,
        machines: Sequence[Machine],
        credit: Credit | None = None,
        draft: LoadPlan | None = None,
    ) -> None:
        self._checkpoint, self._program, self._settings = checkpoint, program, settings
        self._machines, self._credit, self._draft = machines, credit or Credit(), draft
        home = machines[-1]
        # It settles the formats and the cache for all, so that they are those of one machine.
        self._whole = Planner(checkpoint, program, settings, home.topology, home.device).whole
        self._cuts = [*program.cuts(), len(program.layers)]
        if len(machines) >= len(self._cuts):
            raise SettingsError(
                f"This model's layers can be shared with {len(self._cuts) - 2} host(s) at most.",
                "Name fewer hosts.",
                setting="hosts",
            )

    def plan(self) -> LoadPlan:
        stops = self._asked_stops()
        return join_shares(self._whole, self._shares(stops) if stops else self._balanced())

    def _shares(self, stops: list[int]) -> list[Share]:
        pairs = zip(self._machines, pairwise([0, *stops]), strict=True)
        return [self._share(each, *layers) for each, layers in pairs]

    def _balanced(self) -> list[Share]:
        """A stage's room is only reckoned, so one whose real plan overflows gets less."""
        stages = self._stages()
        for _ in range(_TRIES):
            shares = self._shares(balance(stages, self._cuts))
            sizes = [e.size(own.start, own.stop) for e, own in zip(stages, shares, strict=True)]
            if any(size > stage.room for size, stage in zip(sizes, stages, strict=True)):
                break
            fits = [
                share_fit(share, self._program, machine, self._credit, self._draft)
                for share, machine in zip(shares, self._machines, strict=True)
            ]
            if all(fit.fits for fit in fits):
                break
            stages = [
                stage if fit.fits else dataclasses.replace(stage, room=int(size / _fullness(fit)))
                for stage, size, fit in zip(stages, sizes, fits, strict=True)
            ]
        return shares

    def _asked_stops(self) -> list[int]:
        stops, count = list(accumulate(self._settings.host_layers)), self._cuts[-1]
        if stops and stops[-1] >= count:
            cause = f"host_layers adds up to {stops[-1]}, but the model has {count} layers."
            raise SettingsError(cause, "Leave this machine at least one.", setting="host_layers")
        if wrong := [stop for stop in stops if stop not in self._cuts]:
            raise SettingsError(
                f"The model cannot be cut after {wrong[0]} layers: later ones share their cache.",
                f"It can after {', '.join(map(str, self._cuts[1:-1]))}.",
                setting="host_layers",
            )
        return stops and [*stops, count]

    def _stages(self) -> list[Stage]:
        program, whole = self._program, self._whole
        sizes = {each.name: _one_copy(each.shard_bytes, each.store) for each in whole.weights}
        work = Assignment(program, self._settings, self._machines[-1].device)
        groups = (program.prologue, *program.layers, (program.epilogue, program.head))
        held = [sum(sizes[each.name] for each in set(weights_in(group))) for group in groups]
        for layer in range(len(program.layers)):
            held[1 + layer] += layer_cache_bytes(work, whole, layer)
        return [self._stage(each, held) for each in self._machines]

    def _stage(self, machine: Machine, held: list[int]) -> Stage:
        """`held` has the bytes of the prologue, of each layer and of the ending."""
        device, program = machine.device, self._program
        credit = self._credit.on(machine.host)
        spare = spare_bytes(credit, None if machine.host else self._draft)
        scratch = sum(self._whole.scratch_bytes)
        gpus = [each for each in device.each if each.free_bytes is not None]
        on_gpus = sum(max(0, (e.free_bytes or 0) + spare[e.name] - scratch) for e in gpus)
        on_nodes = self._node_room(machine, credit) + spare["cpu"] - scratch
        room = max(on_gpus, on_nodes) if device.is_unified else on_gpus + on_nodes

        settings = settings_on(machine.host, self._settings)
        threads = sum(len(each.cpus) for each in choose_shards(settings, machine.topology).shards)
        estimator = Estimator(self._whole, program, machine.speeds, None, threads)
        places, times = [*layer_places(program), len(program.layers)], []
        for each in (device, HOST if gpus else device):
            seconds = [0.0] * len(held)
            for layer, own in zip(
                places, estimator.token_s(speeds_key(each.backend, each.name)), strict=True
            ):
                seconds[1 + layer] += own
            times.append(list(accumulate(seconds, initial=0.0)))
        totals = list(accumulate(held, initial=0))

        def between(sums: Sequence[float], start: int, stop: int) -> float:
            """With the prologue for the first layers, and the ending for this machine."""
            return sums[stop + 1 + (not machine.host)] - sums[start and start + 1]

        def seconds_of(start: int, stop: int) -> float:
            share = min(1.0, on_gpus / max(1, between(totals, start, stop)))
            quick, slow = (between(each, start, stop) for each in times)
            return share * quick + (1 - share) * slow

        return Stage(int(_FILLED * room), lambda *layers: between(totals, *layers), seconds_of)

    def _node_room(self, machine: Machine, credit: Credit) -> int:
        """For one copy of the weights, where the node that fills first sets the limit."""
        topology, settings = machine.topology, settings_on(machine.host, self._settings)
        shards, shares = choose_shards(settings, topology).shards, dict[int, float]()
        threads = sum(len(each.cpus) for each in shards)
        for shard in shards[: 1 if settings.placement == "first" else None]:
            share = len(shard.cpus) / threads if settings.placement == "split" else 1.0
            shares[shard.memory_node] = shares.get(shard.memory_node, 0.0) + share
        freed = Counter(credit.node_bytes)
        vocabulary = 0 if machine.host else self._program.vocabulary
        free = topology.headroom_bytes + freed.total() - process_bytes(["torch"], vocabulary)
        by_node = (
            (topology.node(at).available_bytes + freed[at]) / own for at, own in shares.items()
        )
        return int(min(free / sum(shares.values()), *by_node))

    def _share(self, machine: Machine, start: int, stop: int) -> Share:
        whole, cache, section = self._whole, self._whole.cache, self._program.section(start, stop)
        settings = replace(
            settings_on(machine.host, self._settings),
            kv=cache.format,
            context=cache.context,
            batch=whole.batch,
        )
        matrices = {each.name for each in section.weights if not each.is_vector}
        formats = {each.name: each.format for each in whole.weights if each.name in matrices}
        draft = None if machine.host else self._draft
        spare: Mapping[str, int] = spare_bytes(self._credit.on(machine.host), draft)
        planned = self._checkpoint, section, settings, machine.topology, machine.device
        plan = build_plan(*planned, formats, spare)
        limit = read_limit(plan, count_traffic(plan, section), machine.speeds)
        return Share(machine.host, start, stop, plan, limit)


def share_fit(
    share: Share, program: Program, machine: Machine, credit: Credit, draft: LoadPlan | None
) -> Fit:
    # Only this machine has the draft, and a tokenizer, for which the vocabulary stands.
    held, beside = (
        (dataclasses.replace(program, prologue=()), None) if share.host else (program, draft)
    )
    where = machine.topology, machine.device, credit.on(share.host)
    return check_fit(share.plan, held, *where, beside, ["torch"])


def _fullness(fit: Fit) -> float:
    pools = (pool.needed_bytes / max(pool.headroom_bytes, 1) for pool in fit.pools)
    return max(fit.peak_bytes / max(fit.headroom_bytes, 1), *pools)


def _one_copy(shard_bytes: Sequence[int], store: str) -> int:
    return max(shard_bytes) if store == "mirror" else sum(shard_bytes)
