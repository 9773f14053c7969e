"""Work for the scheduler, and the notices that it sends back to whoever asked."""

import itertools
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from queue import SimpleQueue
from typing import Generic, NamedTuple, TypeVar

from numadeck.backends.batch import Output
from numadeck.monitor import Monitor
from numadeck.runtime.meter import Meter
from numadeck.runtime.sequences import CachedSequence, Extent

Item = TypeVar("Item")

_MOST_UNREAD = 32
_PATIENCE_S = 0.5
_numbers = itertools.count(1)


class Delivery(NamedTuple, Generic[Item]):
    item: Item
    is_last: bool


class PromptProgress(NamedTuple):
    done: int
    total: int


class Paused:
    """The request has left the scheduler. Its reader brings it back on reaching this."""


class Request(ABC, Generic[Item]):
    """Known tokens, with which the computed ones are to catch up.

    From its submission until it is done or paused, all but `note_taken` and `is_abandoned`
    belong to the scheduler's thread.
    """

    is_reply = False  # It grows by its own tokens, and what it computed is worth keeping.
    wants_hidden = False
    branch_at = 0  # Where a later prompt is expected to part from this one.
    second_text: int | None = None  # Where the second text of a pair begins.
    shortlist: tuple[int, int] | None = None  # As a span's.

    def __init__(self, tokens: Sequence[int]) -> None:
        self.tokens = list(tokens)
        self.prompt_length = len(tokens)
        self.number = next(_numbers)
        self.meter = Meter()
        self.sequence: CachedSequence | None = None  # Open only while the request runs.
        self.cached_tokens = 0
        self.started_at: float | None = None
        self.is_done = False
        self.is_abandoned = False
        # Requests of one call share an inbox.
        self.inbox: SimpleQueue[tuple[Request[Item], Notice[Item]]] = SimpleQueue()
        self.caller: Monitor | None = None
        self._delivered = self._taken = 0
        self._taken_at = time.monotonic()

    @property
    def extent(self) -> Extent:
        return Extent(len(self.tokens), self.prompt_length)

    @property
    @abstractmethod
    def skippable(self) -> int:
        """How many of the first tokens have no outputs that are still wanted."""

    @abstractmethod
    def logit_rows(self, position: int, count: int) -> Sequence[int]:
        """Which of a span's `count` inputs need logits."""

    @abstractmethod
    def absorb(self, position: int, inputs: list[int], output: Output) -> int:
        """Take a span's results, and say how many of its inputs stand."""

    @abstractmethod
    def deliver(self) -> None:
        """Send what is ready."""

    @property
    def is_unread(self) -> bool:
        """The reader is slow or gone, so further tokens would only take others' time."""
        unread = self._delivered - self._taken
        return unread >= _MOST_UNREAD or (
            unread > 2 and time.monotonic() - self._taken_at > _PATIENCE_S
        )

    def note_taken(self) -> None:
        self._taken += 1
        self._taken_at = time.monotonic()

    def notify(self, notice: "Notice[Item]") -> None:
        self.inbox.put((self, notice))

    def _send(self, item: Item) -> None:
        self._delivered += 1
        self.notify(Delivery(item, self.is_done))


Notice = Delivery[Item] | PromptProgress | Paused | Exception
