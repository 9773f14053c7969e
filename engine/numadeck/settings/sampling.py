"""What a caller chooses about one reply."""

import math
import numbers
from collections.abc import Iterable, Iterator
from typing import Any, TypedDict

import msgspec

from numadeck.errors import SettingsError

MAX_LOGPROBS = 100


class SamplingKeywords(TypedDict, total=False):
    """`Sampling` as keywords of `Model.chat` and `Model.generate`."""

    max_tokens: int | None
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    seed: int | None
    stop: str | Iterable[str]
    logprobs: int | None


class Sampling(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """How tokens are chosen and when a reply ends. Every filter is off by default."""

    max_tokens: int | None = None  # None runs until the model stops or the context is full.
    temperature: float = 0.7  # 0 is greedy.
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    stop: tuple[str, ...] = ()
    logprobs: int | None = None  # Report each token's log-probability and this many alternatives.

    def __post_init__(self) -> None:
        if problems := list(self._problems()):
            raise SettingsError(
                " ".join(f"{name} cannot be {getattr(self, name)!r}." for name, _ in problems),
                " ".join(f"For {name}, give {wanted}." for name, wanted in problems),
            )

    def _problems(self) -> Iterator[tuple[str, str]]:
        if self.max_tokens is not None and not _is_whole(self.max_tokens, 0):
            yield "max_tokens", "a whole number, 0 or more"
        if not _is_within(self.temperature, 0, 1e6):
            yield "temperature", "0 for the likeliest token, or a positive number such as 0.7"
        if not _is_whole(self.top_k, 0):
            yield "top_k", "a whole number, or 0 for no limit"
        for name in ("top_p", "min_p"):
            if not _is_within(getattr(self, name), 0, 1):
                yield name, "a number from 0 to 1"
        if not _is_within(self.repetition_penalty, 1e-6, 1e6):
            yield "repetition_penalty", "a positive number, or 1 for no penalty"
        if self.seed is not None and not _is_whole(self.seed, -(1 << 63), (1 << 64) - 1):
            yield "seed", "a whole number of at most 64 bits"
        if not all(isinstance(text, str) and text for text in self.stop):
            yield "stop", "one or more strings that are not empty"
        if self.logprobs is not None and not _is_whole(self.logprobs, 0, MAX_LOGPROBS):
            yield "logprobs", f"a whole number from 0 to {MAX_LOGPROBS}"


def parse_sampling(keywords: SamplingKeywords, base: Sampling | None = None) -> Sampling:
    """`base` with keywords applied. None changes nothing, and one stop string needs no list."""
    names = Sampling.__struct_fields__
    if unknown := [name for name in keywords if name not in names]:
        raise SettingsError(
            f"There is no sampling option called {', '.join(unknown)}.",
            f"The options are {', '.join(names)}.",
        )
    values: dict[str, Any] = msgspec.structs.asdict(base or Sampling())
    values |= {name: value for name, value in keywords.items() if value is not None}
    stop = values["stop"]
    is_list = isinstance(stop, Iterable) and not isinstance(stop, str)
    values["stop"] = tuple(stop) if is_list else (stop,)
    return Sampling(**values)


def _is_within(value: object, lowest: float, highest: float) -> bool:
    return isinstance(value, numbers.Real) and lowest <= float(value) <= highest


def _is_whole(value: object, lowest: int, highest: float = math.inf) -> bool:
    return isinstance(value, numbers.Integral) and lowest <= int(value) <= highest
