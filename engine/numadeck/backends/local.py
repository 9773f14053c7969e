"""What backends in this process share: turning spans into one batch, and its results back."""

import time
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numadeck.architectures.program import RopeTable
from numadeck.arrays import Floats
from numadeck.backends.backend import Backend, LoadRequest
from numadeck.backends.batch import Batch, Output, Shortlist, Span, StopFlag, begin_observing
from numadeck.backends.observing import Observer
from numadeck.backends.tables import Table
from numadeck.monitor import Monitor


class LocalBackend(Backend):
    shortlists = False  # Whether it heeds `Span.shortlist`.

    def __init__(self, request: LoadRequest) -> None:
        super().__init__(request)
        self._tables = [Table(request.checkpoint, lookup) for lookup in self.program.lookups]

    @abstractmethod
    def _run(self, batch: Batch, monitor: Monitor | None) -> None:
        """Fill in the batch's results, or raise `CancelledError` once `batch.stop` is set."""

    def run(
        self, spans: Sequence[Span], stop: StopFlag | None = None, monitor: Monitor | None = None
    ) -> list[Output]:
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
        observation = begin_observing(program, spans, observers) if observers else None
        return Batch(
            spans, inputs, angles, wanted, logits, hidden, stop, given, observation, shortlist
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
