"""One step of an executor: spans of any sequences, whose caches lie in shared pages."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from numadeck.architectures.program import Program
from numadeck.arrays import Floats, TokenIds
from numadeck.backends.observing import Delay, Observation, Observer

NO_PAGE = -1
NO_SLOT = -1


class SpanError(ValueError):
    """A span does not have the pages or slots that it needs."""


class StopFlag:
    """Any thread may set it. A running step sees it within milliseconds, without the GIL."""

    def __init__(self) -> None:
        self.cell: NDArray[np.int32] = np.zeros(1, np.int32)

    def set(self) -> None:
        self.cell[0] = 1

    @property
    def is_set(self) -> bool:
        return bool(self.cell[0])


@dataclass(slots=True)
class Span:
    """Consecutive positions of one sequence."""

    inputs: Sequence[int] | TokenIds | Floats  # Hidden states, if the program has no prologue.
    position: int  # Of the first input.
    # For each pool, the page of every `PAGE` positions from 0 to the span's end. Those that no
    # input of the span sees through its window may be `NO_PAGE`. Pages that the span writes are
    # in no other span of the batch. They may hold anything from `position` on, even NaN.
    pages: Sequence[Sequence[int]]
    logit_rows: Sequence[int]  # Ascending indices into `inputs`.
    # Some ropes depend on the length that the sequence is being extended to, or on its prompt's.
    length: int
    prompt_length: int
    wants_hidden: bool = False
    # Recurrent state is read from one slot and written to another, so a step can be repeated.
    read_slot: int = NO_SLOT  # There is none to read at position 0.
    write_slot: int = NO_SLOT
    # For lookups: the ids up to the span's end, from as far back as `Program.reach`.
    tokens: Sequence[int] | TokenIds = ()
    second_text: int | None = None  # The position where the second text of a pair begins.
    # If the best few logits of each row will do: how many, and among how many first tokens.
    shortlist: tuple[int, int] | None = None


@dataclass(frozen=True, slots=True)
class Shortlist:
    """An accelerator picks the best logits itself, so that the rest need not come to the host."""

    count: int
    vocabulary: int
    tokens: TokenIds  # To fill: [logit rows, count], ascending. `Batch.logits` has their logits.


@dataclass(frozen=True, slots=True)
class Batch:
    """The spans' inputs end to end, in at most `plan.batch` rows, and room for the results."""

    spans: Sequence[Span]
    inputs: TokenIds | Floats
    rope_angles: list[Floats]  # One for each of `Program.ropes`, with a row for each input.
    logit_rows: TokenIds  # Ascending indices into `inputs`.
    logits: Floats  # To fill: [len(logit_rows), head outputs], scaled but not soft-capped.
    hidden: Floats | None  # To fill: `Program.outputs`, side by side.
    stop: StopFlag
    given: Floats | None = None  # `Program.given`, side by side.
    observation: Observation | None = None  # To fill: its choices, and its marks if it is timed.
    shortlist: Shortlist | None = None


@dataclass(frozen=True, slots=True)
class Output:
    logits: Floats  # [logit rows, head outputs]
    hidden: Floats | None  # `Program.outputs`, after the program's last operation.
    tokens: TokenIds | None = None  # Whose logits those are, if only a shortlist's.


def begin_observing(
    program: Program, spans: Sequence[Span], observers: Sequence[Observer]
) -> Observation:
    tokens = sum(len(span.inputs) for span in spans)
    return Observation(
        tokens,
        tuple(span.position + len(span.inputs) for span in spans),
        np.zeros(tokens * sum(op.routing.top_k for op in program.routings), np.int32),
        any(each.wants_times() for each in observers),
        next((each.delay for each in observers if each.delay.nanoseconds), Delay()),
        time.perf_counter_ns(),
    )
