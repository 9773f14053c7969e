"""What a step asks of a source of draft tokens."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from numadeck.arrays import Floats
from numadeck.monitor import Monitor
from numadeck.runtime.decoding import Decoding


class Drafter(Protocol):
    """Guesses the next tokens. A wrong guess costs time, and never changes a reply."""

    @property
    def needs_hidden(self) -> bool:
        """Whether `propose` reads the replies' final hidden states."""
        ...

    @property
    def needs_states(self) -> bool:
        """Whether it has to `follow` every position of a reply, its prompt included."""
        ...

    def follow(self, reply: Decoding, position: int, states: Floats) -> None: ...

    def propose(self, replies: Sequence[Decoding], rows: int, monitor: Monitor) -> list[list[int]]:
        """A draft for each reply of a step, at most `rows` tokens in all."""
        ...

    def record(self, accepted: Mapping[int, int], seconds: float) -> None:
        """Learn how many tokens each reply kept, by its number, and how long the step took."""
        ...

    def close(self) -> None: ...
