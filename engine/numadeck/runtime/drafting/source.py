"""What every source of guesses offers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from numadeck.arrays import Floats
from numadeck.monitor import Monitor


class DraftSource(ABC):
    """Guesses are graded by level, and acceptance is measured for each level apart.

    A draft's first token has the level that `level` gives, and each later one the next.
    """

    needs_hidden = False  # The state that predicted the last token.
    needs_states = False  # Those of all tokens.
    longest = 8  # The most tokens in one draft.
    # By level, the chance of being right when all before were, until measurements replace it.
    expected_acceptance: tuple[float, ...] = (0.7,) * 4

    def for_reply(self) -> "DraftSource":
        """A source that follows one reply. It is not closed."""
        return self

    def follow(self, tokens: Sequence[int], position: int, states: Floats) -> None:
        """The target's hidden states from `position` on, if `needs_states`."""
        return

    def level(self, tokens: Sequence[int]) -> int | None:
        """None when there is nothing to propose. Called before every `guess`."""
        return 0

    @abstractmethod
    def guess(
        self, tokens: Sequence[int], hidden: Floats | None, count: int, monitor: Monitor
    ) -> list[int]:
        """Up to `count` tokens to follow `tokens`."""

    @abstractmethod
    def close(self) -> None: ...
