"""Readers turn what people type, or a typed value, into a setting's one clean value."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

SWITCH_WORDS = {
    **dict.fromkeys(("on", "true", "yes", "1"), "on"),
    **dict.fromkeys(("off", "false", "no", "0"), "off"),
}


class Unreadable(Exception):
    """The value is not what the reader wants."""


class Reader(ABC):
    wanted: str  # Completes "Give ...".

    @abstractmethod
    def read(self, value: object) -> object:
        """Raises `Unreadable`."""

    def spell(self, value: Any) -> object:
        """A clean value as a profile holds it, which `read` takes back."""
        return msgspec.to_builtins(value)


def word(value: object) -> str:
    return str(value).strip().lower().replace("-", "_")


def is_unset(value: object) -> bool:
    return value is None or (isinstance(value, str) and word(value) in ("", "auto"))


def whole(value: object, lowest: int, highest: int) -> int:
    text = str(value).strip()
    if not re.fullmatch(r"[0-9]{1,12}", text) or not lowest <= int(text) <= highest:
        raise Unreadable
    return int(text)


class OneOf(Reader):
    def __init__(self, choices: Iterable[str], aliases: Mapping[str, str] | None = None) -> None:
        self.choices = tuple(choices)
        self.wanted = f"one of {', '.join(self.choices)}"
        own = {alias: name for alias, name in (aliases or {}).items() if name in self.choices}
        self._spellings = own | {choice: choice for choice in self.choices}

    def read(self, value: object) -> str:
        spelling = word(value).removeprefix("torch.")
        if spelling not in self._spellings:
            raise Unreadable
        return self._spellings[spelling]


class Count(Reader):
    def __init__(self, highest: int) -> None:
        self.highest = highest
        self.wanted = f"a whole number from 1 to {highest:,}"

    def read(self, value: object) -> int:
        return whole(value, 1, self.highest)


class LayerCount(Reader):
    wanted = "all, or a number of layers from 0"

    def read(self, value: object) -> int | str:
        return "all" if word(value) == "all" else whole(value, 0, 1 << 16)


class Switch(Reader):
    wanted = "on or off"

    def read(self, value: object) -> bool:
        if word(value) not in SWITCH_WORDS:
            raise Unreadable
        return SWITCH_WORDS[word(value)] == "on"


class Share(Reader):
    wanted = "a share above 0 and at most 1, such as 0.8 or 80%"

    def read(self, value: object) -> float:
        text = str(value).strip().replace(",", ".")
        try:
            share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
        except ValueError:
            share = math.nan
        if not 0 < share <= 1:
            raise Unreadable
        return share
