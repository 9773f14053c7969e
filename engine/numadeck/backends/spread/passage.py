"""What goes round the ring with a step's activations: plain numbers, never pickles."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import msgspec
import numpy as np

from numadeck.arrays import Floats
from numadeck.backends.batch import Span
from numadeck.backends.observing import Delay


class RingError(Exception):
    """A link between two machines has failed."""


class Arrival(NamedTuple):
    note: bytes  # A `Passage`.
    rows: Floats  # Flat. The first host gets none, since it has the embedding.
    arrived_ns: int


class SpanNote(msgspec.Struct, array_like=True):
    """A `Span` of token ids."""

    inputs: list[int]
    position: int
    pages: list[list[int]]
    logit_rows: list[int]
    length: int
    prompt_length: int
    read_slot: int
    write_slot: int
    tokens: list[int]
    second_text: int | None

    @classmethod
    def of(cls, span: Span) -> Self:
        values = (getattr(span, name) for name in cls.__struct_fields__)
        return cls(*map(_plain, values))


class Stay(msgspec.Struct, array_like=True):
    """What one host saw of a step. Its clock starts as the step arrives."""

    nanoseconds: int
    choices: bytes = b""  # As in an `Observation`, if the step is watched.
    marks: list[tuple[int, int, int]] = []  # Likewise, of its mean worker.


class Passage(msgspec.Struct, array_like=True):
    number: int
    copies: list[tuple[int, int, int]]  # For `Backend.copy_page`, before the step.
    spans: list[SpanNote]
    is_watched: bool = False
    is_timed: bool = False
    delay: Delay = Delay()
    stays: list[Stay] = []

    @classmethod
    def read(cls, note: bytes) -> Self:
        try:
            return msgspec.msgpack.decode(note, type=cls)
        except msgspec.DecodeError as error:
            raise RingError(f"a message cannot be read ({error})") from None

    def write(self) -> bytes:
        return msgspec.msgpack.encode(self)


def _plain(value: object) -> Any:
    if isinstance(value, np.ndarray | np.integer):
        return value.tolist()
    if isinstance(value, Sequence):
        return list(value) if not value or type(value[0]) is int else list(map(_plain, value))
    return value
