"""One entry of the history. Plain data, safe to import in the window."""

from typing import Literal

import msgspec

from numadeck.hardware.machine import Topology
from numadeck.protocol.sweep_report import SweepReport
from numadeck.protocol.trace_report import TraceReport
from numadeck.protocol.tune_report import TuneReport
from numadeck.settings import Settings

RunKind = Literal["bench", "quality", "tune", "generate", "serve", "sweep", "trace"]


class NodeFacts(msgspec.Struct, frozen=True):
    id: int
    cores: int
    memory_bytes: int
    distances: dict[int, int]  # By node; 10 is local.


class Proof(msgspec.Struct, frozen=True):
    """The kernel's account of the weights, right after a measurement."""

    proven: bool
    summary: str
    planned: dict[int, int]  # Bytes by node.
    resident: dict[int, int]


class Run(msgspec.Struct, frozen=True):
    """Numbers and settings only: never a prompt, a reply or an evaluated text."""

    id: str
    kind: RunKind
    time_s: float  # Unix time.
    model: str  # For display; says so when the weights are random.
    random_weights: bool
    settings: Settings
    setup: dict[str, str]  # What the settings resolved to.
    machine: str
    version: str
    metrics: dict[str, float]
    samples: dict[str, tuple[float, ...]]  # Series, such as "decode_tps" or "kl".
    tune: TuneReport | None = None
    sweep: SweepReport | None = None
    trace: TraceReport | None = None
    nodes: tuple[NodeFacts, ...] = ()
    proof: Proof | None = None


def describe_machine(topology: Topology) -> str:
    """Such as "Xeon Gold 6248, 40 cores, 2 nodes, 376 GiB"."""
    cores, nodes = sum(len(node.cores) for node in topology.nodes), len(topology.nodes)
    return (
        f"{topology.cpu_model}, {cores} core{'s' * (cores != 1)}, "
        f"{nodes} node{'s' * (nodes != 1)}, {topology.memory_bytes / 2**30:.0f} GiB"
    )
