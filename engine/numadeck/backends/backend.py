"""What every backend offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from numadeck.architectures.program import Program
from numadeck.arrays import Floats
from numadeck.backends.batch import Output, Span, StopFlag
from numadeck.backends.observing import Observer
from numadeck.checkpoints.checkpoint import Checkpoint
from numadeck.errors import DeviceError, NumadeckError, NumericError
from numadeck.monitor import Monitor
from numadeck.planning.machines import Machine
from numadeck.planning.placement import Placement
from numadeck.planning.plan import LoadPlan
from numadeck.protocol.hosts import HostSample
from numadeck.settings import CompileMode, Settings

Finish = Callable[[StopFlag | None, Monitor | None], list[Output]]


@dataclass(frozen=True)
class LoadRequest:
    """Everything that a backend needs to load. The checkpoint has been fetched."""

    checkpoint: Checkpoint
    program: Program
    plan: LoadPlan
    settings: Settings
    # By weight name, each input's mean square: it weights the search for scales.
    importance: Mapping[str, Floats] = field(default_factory=dict)
    # By weight name, a file with all its rows, rounded to the planned format already.
    rounded: Mapping[str, Path] = field(default_factory=dict)
    machines: Sequence[Machine] = ()  # One for each of the plan's shares.


class Backend(ABC):
    """A loaded program and its page pools. It knows no sequence. Calls must not overlap."""

    isa = ""  # The instruction set of the native kernels, if they run.
    binding_problem: str | None = None  # Why memory is not bound to the plan's nodes.
    pinning_problem: str | None = None  # Why threads are not pinned to the plan's CPUs.
    compile_mode: CompileMode = "off"  # What really runs, after any fallback.
    compile_seconds = 0.0  # So far; no part of the load time or of any throughput.
    overlap = 1  # How many steps it can work on at once.

    def __init__(self, request: LoadRequest) -> None:
        self.program = request.program
        self.plan = request.plan
        self.observers: set[Observer] = set()  # Any thread may add or discard one.

    @property
    def failure(self) -> NumadeckError | None:
        """What has ended it for good, if anything has."""
        return None

    @property
    def fast_paths(self) -> tuple[str, ...]:
        """The names of the optional kernels in use."""
        return ()

    @abstractmethod
    def copy_page(self, pool: int, source: int, target: int) -> None:
        """Copy one page of a pool, in all its layers."""

    @abstractmethod
    def multiply(self, weight: str, inputs: Floats) -> Floats:
        """[n, columns] inputs times a loaded matrix, by name, transposed: [n, rows]."""

    @abstractmethod
    def close(self) -> None:
        """Free the weights and threads. Closing twice is harmless."""

    def sample_hosts(self) -> tuple[HostSample, ...]:
        """What further machines have lately measured. For any thread."""
        return ()

    def adopt_thread(self) -> AbstractContextManager[object]:
        """Prepares the calling thread once, for all the steps that it runs inside."""
        return nullcontext()

    def replan(self, plan: LoadPlan) -> bool:
        """Follow other threads, batch or cache with the same weights, emptying every page.

        False, with nothing changed, if that needs a new load.
        """
        return False

    def prove_placement(self) -> Placement:
        """Ask the kernel where the pages and threads are."""
        raise DeviceError(
            "Only the native backend places its memory on nodes.",
            "Load the model with the backend native.",
        )

    @abstractmethod
    def run(
        self, spans: Sequence[Span], stop: StopFlag | None = None, monitor: Monitor | None = None
    ) -> list[Output]:
        """One step, with an output for each span. A step that failed can be run again.

        A `monitor` is checked inside the step, which takes the GIL but also lets Ctrl-C through.
        """

    def begin(self, spans: Sequence[Span]) -> Finish:
        """`run` in two halves, so that `overlap` steps of different sequences can be under way.

        They finish in the order in which they began. One that is passed over has failed.
        """
        return partial(self.run, spans)

    def require_finite(self, output: Output) -> None:
        if (head := self.program.head) and not np.isfinite(output.logits).all():
            raise _not_finite(f"logits from {head.linear.weight.sources[0].tensor}")
        if output.hidden is not None and not np.isfinite(output.hidden).all():
            raise _not_finite("hidden states")


def _not_finite(what: str) -> NumericError:
    return NumericError(
        f"The {what} are not finite.",
        "The weights may be damaged, or overflow this dtype; try bf16 or fp32.",
    )
