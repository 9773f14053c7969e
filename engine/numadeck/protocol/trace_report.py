"""Where the time of a decoded token goes. Plain data, safe to import in the window."""

from collections.abc import Iterator
from typing import Literal, NamedTuple, get_args

import msgspec

from numadeck.protocol.activity import Activity

PartName = Literal[
    "attention", "feed-forward", "experts", "head", "waiting", "sampling", "host", "links"
]
PART_NAMES: tuple[PartName, ...] = get_args(PartName)
DEFAULT_TOKENS = 32
MOST_TOKENS = 512


class Part(msgspec.Struct, frozen=True):
    """The mean over tokens and workers."""

    name: PartName
    seconds: float
    read_gbps: float | None = None  # While it works.


class TimedOperation(msgspec.Struct, frozen=True):
    name: str  # Such as "feed-forward in layer 7".
    part: PartName
    seconds: float  # From the barrier before it to its last; the median over tokens.
    read_bytes: int
    place: str = ""  # Which part of a divided model runs it.


class Finding(msgspec.Struct, frozen=True):
    cause: str
    remedy: str
    operation: int | None = None  # The one to blame, by its place in `TraceReport.operations`.
    worker: int | None = None


class Stretch(NamedTuple):
    name: str
    part: PartName
    start_ns: int
    end_ns: int


class Lane(msgspec.Struct, frozen=True):
    """One worker during the token whose time was the median."""

    node: int
    name: str
    marks: tuple[tuple[int, int, int], ...]  # Operation, and when it reached and left a barrier.
    is_device: bool = False  # A torch part of a divided model, or a host: it is no node here.


class TraceReport(msgspec.Struct, frozen=True):
    model: str  # For display.
    depth: int
    tokens: int
    token_s: float  # The mean, by the clock around the whole reply.
    parts: tuple[Part, ...]
    limit_gbps: float | None  # What memory allows this plan.
    findings: tuple[Finding, ...]  # The weightiest first.
    # The history keeps none of the following.
    operations: tuple[TimedOperation, ...] = ()
    lanes: tuple[Lane, ...] = ()
    host: tuple[Stretch, ...] = ()  # Outside the workers, in the lanes' token.
    activity: Activity | None = None

    def stretches(self, lane: Lane) -> Iterator[Stretch]:
        since = self.host[0].end_ns
        for operation, arrived, left in lane.marks:
            own = self.operations[operation]
            if arrived > since:
                yield Stretch(own.name, own.part, since, arrived)
            if left > (arrived := max(arrived, since)):
                yield Stretch(f"waiting in {own.name}", "waiting", arrived, left)
            since = max(left, since)
