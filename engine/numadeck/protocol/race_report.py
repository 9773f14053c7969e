"""Recorded replies for the demo's race. Plain data, safe to import in the window."""

import msgspec

from numadeck.protocol.results import ReplyStats
from numadeck.settings import Settings


class Entrant(msgspec.Struct, frozen=True):
    name: str
    settings: Settings


class Moment(msgspec.Struct, frozen=True, array_like=True):
    time_s: float  # Since the prompt was given.
    text: str  # What arrived then.
    tokens: int  # How many tokens had arrived in all.


class Lane(msgspec.Struct, frozen=True):
    """One entrant's reply, recorded while it had the machine to itself."""

    name: str
    model: str  # For display.
    weight_bytes: int
    load_s: float
    stats: ReplyStats
    moments: tuple[Moment, ...]
