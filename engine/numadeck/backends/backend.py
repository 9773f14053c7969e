"""What both executors of a program offer."""

import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numadeck.architectures.program import Program, RopeTable
from numadeck.arrays import Floats
from numadeck.backends.batch import Batch, Output, Shortlist, Span, StopFlag
from numadeck.backends.observing import Delay, Observation, Observer
from numadeck.backends.tables import Table
from numadeck.checkpoints.checkpoint import Checkpoint
from numadeck.errors import DeviceError, NumericError
from numadeck.monitor import Monitor
from numadeck.planning.placement import Placement
from numadeck.planning.plan import LoadPlan
from numadeck.settings import CompileMode, Settings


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


class Backend(ABC):
    """A loaded program and its page pools. It knows no sequence. Calls must not overlap."""

    isa = ""  # The instruction set of the native kernels, if they run.
    binding_problem: str | None = None  # Why memory is not bound to the plan's nodes.
    pinning_problem: str | None = None  # Why threads are not pinned to the plan's CPUs.
    compile_mode: CompileMode = "off"  # What really runs, after any fallback.
    compile_seconds = 0.0  # So far; no part of the load time or of any throughput.
    shortlists = False  # Whether it heeds `Span.shortlist`.

    def __init__(self, request: LoadRequest) -> None:
        self.program = request.program
        self.plan = request.plan
        self.observers: set[Observer] = set()  # Any thread may add or discard one.
        self._tables = [Table(request.checkpoint, lookup) for lookup in self.program.lookups]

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

    @abstractmethod
    def _run(self, batch: Batch, monitor: Monitor | None) -> None:
        """Fill in the batch's results, or raise `CancelledError` once `batch.stop` is set."""

    def check_open(self) -> None:
        """Raise `EngineError` if this process can no longer run the model."""
        return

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

    def run(
        self, spans: Sequence[Span], stop: StopFlag | None = None, monitor: Monitor | None = None
    ) -> list[Output]:
        """One step, with an output for each span. A step that failed can be run again.

        A `monitor` is checked inside the step, which takes the GIL but also lets Ctrl-C through.
        """
        observers = tuple(self.observers)
        batch = self._assemble(spans, stop or StopFlag(), observers)
        self._run(batch, monitor)
        if observation := batch.observation:
            observation.ended_ns = time.perf_counter_ns()
            for observer in observers:
                observer.stepped(observation)
        head, logits, hidden = self.program.head, batch.logits, batch.hidden
        if head and head.softcap:
            cap = np.float32(head.softcap)
            # An overflow must stay visible to `require_finite`.
            logits = np.where(np.isfinite(logits), np.tanh(logits / cap) * cap, logits)
        outputs, row, logit_row = [], 0, 0
        for span in spans:
            end, logit_end = row + len(span.inputs), logit_row + len(span.logit_rows)
            states = hidden[row:end] if hidden is not None and span.wants_hidden else None
            tokens = batch.shortlist.tokens[logit_row:logit_end] if batch.shortlist else None
            outputs.append(Output(logits[logit_row:logit_end], states, tokens))
            row, logit_row = end, logit_end
        return outputs

    def require_finite(self, output: Output) -> None:
        if (head := self.program.head) and not np.isfinite(output.logits).all():
            raise _not_finite(f"logits from {head.linear.weight.sources[0].tensor}")
        if output.hidden is not None and not np.isfinite(output.hidden).all():
            raise _not_finite("hidden states")

    def _assemble(
        self, spans: Sequence[Span], stop: StopFlag, observers: Sequence[Observer]
    ) -> Batch:
        program, rows, count = self.program, [], 0
        for span in spans:
            rows += [count + row for row in span.logit_rows]
            count += len(span.inputs)
        kind = np.float32 if program.vocabulary is None else np.int32
        inputs = _joined([np.ascontiguousarray(span.inputs, kind) for span in spans])
        angles = [_joined([_angles(rope, span) for span in spans]) for rope in program.ropes]
        width = program.head.linear.weight.rows if program.head else 0
        shortlist = _shortlist(spans, len(rows), width) if self.shortlists else None
        logits = np.empty((len(rows), shortlist.count if shortlist else width), np.float32)
        hidden = None
        if any(span.wants_hidden for span in spans):
            hidden = np.empty((count, program.width(program.outputs)), np.float32)
        parts = [inputs] if program.vocabulary is None else []
        parts += [_joined([table.rows_for(span) for span in spans]) for table in self._tables]
        given = np.hstack(parts) if parts else None
        wanted = np.array(rows, np.int32)
        observation = self._observe(spans, count, observers) if observers else None
        return Batch(
            spans, inputs, angles, wanted, logits, hidden, stop, given, observation, shortlist
        )

    def _observe(
        self, spans: Sequence[Span], tokens: int, observers: Sequence[Observer]
    ) -> Observation:
        visits = tokens * sum(op.routing.top_k for op in self.program.routings)
        return Observation(
            tokens,
            tuple(span.position + len(span.inputs) for span in spans),
            np.zeros(visits, np.int32),
            any(each.wants_times() for each in observers),
            next((each.delay for each in observers if each.delay.nanoseconds), Delay()),
            time.perf_counter_ns(),
        )


def _shortlist(spans: Sequence[Span], rows: int, width: int) -> Shortlist | None:
    """If one serves every span that has logits."""
    asked = {span.shortlist or (width, 0) for span in spans if len(span.logit_rows)}
    if len({vocabulary for _, vocabulary in asked}) != 1:
        return None
    count, vocabulary = max(asked)
    if count >= min(vocabulary, width):
        return None
    return Shortlist(count, vocabulary, np.empty((rows, count), np.int32))


def _angles(rope: RopeTable, span: Span) -> Floats:
    stop = span.position + len(span.inputs)
    return rope.angles(span.position, stop, span.length, span.prompt_length)


def _joined(parts: Sequence[NDArray[Any]]) -> NDArray[Any]:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _not_finite(what: str) -> NumericError:
    return NumericError(
        f"The {what} are not finite.",
        "The weights may be damaged, or overflow this dtype; try bf16 or fp32.",
    )
