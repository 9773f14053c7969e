"""The settings that Tune varies."""

from collections.abc import Callable
from typing import Any

from numadeck.formats import FORMATS, KV_FORMATS, PLAIN_FORMATS
from numadeck.hardware.abilities import ABILITIES
from numadeck.hardware.machine import Topology
from numadeck.planning.plan import LoadPlan
from numadeck.settings import Settings

Change = dict[str, Any]
# The alternatives to some settings, given the plan that they make.
Dimension = Callable[[Settings, LoadPlan], list[Change]]

_PLAIN: Change = {"head_quant": "auto", "calibrate": False, "weight_budget": None}


class Space:
    """Each method is a dimension. `start` holds what the user chose."""

    def __init__(
        self,
        start: Settings,
        topology: Topology,
        prefill: int,
        users: int = 1,
        drafts: tuple[str, ...] = (),
    ) -> None:
        self._start = start
        self._topology = topology
        self._prefill = prefill
        self._users = users
        self._drafts = drafts

    @property
    def dimensions(self) -> tuple[Dimension, ...]:
        """Those that usually matter most come first."""
        layout = self.placement, self.nodes, self.threads
        rarer = self.rarer_blocks, self.kv, self.batch, self.floats, self.backend
        return self.parallel, self.blocks, self.division, *layout, self.draft, *rarer

    def blocks(self, settings: Settings, plan: LoadPlan) -> list[Change]:
        four, *others = map(self._rounded, ("q4_0", "q8_0", "q5_k", "q4_k"))
        return [four, four | {"head_quant": "q4_0"}, *others]

    def rarer_blocks(self, settings: Settings, plan: LoadPlan) -> list[Change]:
        quants = "q6_k", "q5_0", "iq4_xs", "iq4_nl", "q8align", "mxfp4", "q3_k"
        return list(map(self._rounded, quants))

    def parallel(self, settings: Settings, plan: LoadPlan) -> list[Change]:
        """All the users at once, or ever fewer while the others wait."""
        counts = (self._users >> halvings for halvings in range(self._users.bit_length()))
        return [{"parallel": count} for count in counts] if self._users > 1 else []

    def division(self, settings: Settings, plan: LoadPlan) -> list[Change]:
        """Auto's, all experts on the host, and whole layers there, which cross only once."""
        if not plan.own.parts:
            return []
        ways = (None, None), ("all", None), (0, None)
        return [{"cpu_experts": experts, "device_layers": layers} for experts, layers in ways]

    def draft(self, settings: Settings, plan: LoadPlan) -> list[Change]:
        return [{"draft": source} for source in (None, *self._drafts)] if self._drafts else []

    def _rounded(self, quant: str) -> Change:
        calibrates = self._start.calibrate and FORMATS[quant].error > 0
        return _PLAIN | {"quant": quant, "calibrate": calibrates}

    def floats(self, settings: Settings, plan: LoadPlan) -> list[Change]:
        return [_PLAIN | {"quant": quant} for quant in reversed(PLAIN_FORMATS)]

    def kv(self, settings: Settings, plan: LoadPlan) -> list[Change]:
        """fp32, the least likely to win, comes last."""
        return [{"kv": kv} for kv in sorted(KV_FORMATS, key=lambda kv: kv == "fp32")]

    def batch(self, settings: Settings, plan: LoadPlan) -> list[Change]:
        """A batch beyond the measured prompt would only repeat a measurement."""
        sizes = 64, 128, 256, 512, *((1024, 2048) if plan.device != "cpu" else ())
        return [{"batch": size} for size in sizes if size <= max(64, self._prefill)]

    def threads(self, settings: Settings, plan: LoadPlan) -> list[Change]:
        if (plan := plan.each_part[0]).device != "cpu":
            return []
        limits = self._topology.limits
        nodes = set(settings.nodes or self._topology.cpu_nodes)
        siblings = [
            count
            for node in nodes
            for core in self._topology.node(node).cores
            if (count := len(set(core.cpus).intersection(limits.cpus)))
        ]
        cores, most = len(siblings), int(limits.cpu_quota or len(limits.cpus))
        counts = (cores, sum(siblings), cores * 3 // 4, cores // 2, cores - len(nodes), cores // 4)
        usable = dict.fromkeys(min(count, most) for count in counts)
        wanted = [None, *(count for count in usable if count >= len(plan.shards))]
        return [{"threads": count, "cpus": ()} for count in wanted]

    def nodes(self, settings: Settings, plan: LoadPlan) -> list[Change]:
        """All of them, then ever fewer of those nearest to the roomiest."""
        topology, plan = self._topology, plan.each_part[0]
        if not plan.abilities.places_memory or len(topology.cpu_nodes) == len(plan.shards) == 1:
            return []
        home = max(topology.cpu_nodes, key=lambda node: topology.node(node).memory_bytes)
        nearest = sorted(topology.cpu_nodes, key=lambda node: topology.distance(home, node))
        counts = (len(nearest) >> halvings for halvings in range(len(nearest).bit_length()))
        return [
            {"nodes": tuple(sorted(nearest[:count])), "threads": None, "cpus": ()}
            for count in counts
        ]

    def placement(self, settings: Settings, plan: LoadPlan) -> list[Change]:
        stores = ("split", "mirror", "first") if len(plan.each_part[0].shards) > 1 else ()
        return [{"placement": store} for store in stores]

    def backend(self, settings: Settings, plan: LoadPlan) -> list[Change]:
        return [
            {
                "backend": each.name,
                "device": self._start.device if each.accelerates else "cpu",
                "dtype": self._start.dtype if each.takes("dtype") else "auto",
            }
            for each in ABILITIES.values()
        ]
