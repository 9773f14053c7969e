"""A chat as plain data: a tree of turns, in which siblings are versions of one another."""

import time
import uuid
from collections import defaultdict
from typing import Literal

import msgspec

from numadeck.protocol.results import ReplyStats
from numadeck.settings.sampling import Sampling

# An unfinished reply is still being written, or its window was killed.
Ending = Literal["unfinished", "stop", "length", "stopped", "failed"]
_TITLE_CHARACTERS = 80


def new_id() -> str:
    return uuid.uuid4().hex


class Attachment(msgspec.Struct, frozen=True, eq=False, omit_defaults=True):
    name: str
    text: str
    remark: str = ""  # What the user should know of how it was read.
    tokens: int | None = None


class Reply(msgspec.Struct):
    model: str
    formats: str
    setup: dict[str, str]  # What the settings resolved to.
    sampling: Sampling
    system_prompt: str = ""
    text: str = ""
    reasoning: str = ""
    reasoning_s: float = 0.0
    ending: Ending = "unfinished"
    failure: str = ""
    stats: ReplyStats | None = None


class Turn(msgspec.Struct, eq=False):
    prompt: str
    reply: Reply
    attachments: tuple[Attachment, ...] = ()
    parent: str = ""  # The id of the turn before it.
    rival: str = ""  # The id of the version that another model gave at the same time.
    id: str = msgspec.field(default_factory=new_id)
    time_s: float = msgspec.field(default_factory=time.time)
    chosen_s: float = msgspec.field(default_factory=time.time)  # The latest version is on show.


class Conversation(msgspec.Struct, eq=False):
    id: str = msgspec.field(default_factory=new_id)
    title: str = ""
    system_prompt: str = ""
    left_out: int = 0  # The model does not read so many of the oldest turns.
    time_s: float = 0.0  # Of its latest change.
    turns: list[Turn] = []  # Every version of every turn, oldest first.

    def path(self) -> list[Turn]:
        """The turns that are on show."""
        children = defaultdict[str, list[Turn]](list)
        for turn in self.turns:
            children[turn.parent].append(turn)
        path: list[Turn] = []
        while versions := children.pop(path[-1].id if path else "", None):
            path.append(max(versions, key=lambda each: each.chosen_s))
        return path

    def versions(self, turn: Turn) -> list[Turn]:
        return [each for each in self.turns if each.parent == turn.parent]

    def choose(self, turn: Turn) -> None:
        """Also if the clock was set back."""
        latest = max(each.chosen_s for each in self.versions(turn))
        turn.chosen_s = max(time.time(), latest + 1e-3)


def title_for(turn: Turn) -> str:
    start = turn.prompt[: 4 * _TITLE_CHARACTERS]
    words = " ".join(start.split()) or ", ".join(each.name for each in turn.attachments)
    return words if len(words) <= _TITLE_CHARACTERS else words[: _TITLE_CHARACTERS - 1] + "…"


def as_read(prompt: str, attachments: tuple[Attachment, ...]) -> str:
    """What the model reads as the user's message."""
    files = (f'<file name="{each.name}">\n{each.text}\n</file>' for each in attachments)
    return "\n\n".join(filter(None, (*files, prompt)))
