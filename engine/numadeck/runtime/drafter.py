"""What the decoding loop asks of a source of draft tokens."""

from collections.abc import Sequence
from typing import Protocol

from numadeck.arrays import Floats
from numadeck.monitor import Monitor


class Drafter(Protocol):
    """Guesses the next tokens. A wrong guess costs time, and never changes the reply."""

    @property
    def needs_hidden(self) -> bool:
        """Whether `propose` reads the target's final hidden state."""
        ...

    def propose(
        self, tokens: Sequence[int], hidden: Floats | None, limit: int, monitor: Monitor
    ) -> list[int]:
        """At most `limit` tokens to follow `tokens`. `hidden` is what predicted the last one."""
        ...

    def record(self, proposed: int, accepted: int, seconds: float) -> None:
        """Learn how one step went, and how long proposing and verifying took together."""
        ...

    def close(self) -> None: ...
