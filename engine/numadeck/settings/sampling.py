"""What a caller chooses about one reply."""

import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, TypedDict

import msgspec

from numadeck.errors import SettingsError
from numadeck.settings.problems import joined, unusable
from numadeck.settings.setting import annotations_of

MAX_LOGPROBS = 100
_TEMPERATURE = 0.7


@dataclass(frozen=True)
class Rule:
    """What an option takes. Its values come typed, so they are checked and not read."""

    kind: Any  # The type that a flag converts to.
    wanted: str  # Completes "Give ...".
    allows: Callable[[Any], bool]


@dataclass(frozen=True)
class SamplingOption:
    title: str  # Its control's caption.
    help: str  # For the flag and the tool tip.
    rule: Rule


def _real(lowest: float, highest: float, wanted: str) -> Rule:
    def allows(value: object) -> bool:
        return isinstance(value, numbers.Real) and lowest <= float(value) <= highest

    return Rule(float, wanted, allows)


def _whole(lowest: int, highest: float, wanted: str) -> Rule:
    def allows(value: object) -> bool:
        return isinstance(value, numbers.Integral) and lowest <= int(value) <= highest

    return Rule(int, wanted, allows)


def _or_none(rule: Rule) -> Rule:
    return Rule(rule.kind, rule.wanted, lambda value: value is None or rule.allows(value))


def _are_texts(values: Iterable[object]) -> bool:
    return all(isinstance(text, str) and text for text in values)


def _are_biases(pairs: Iterable[object]) -> bool:
    return all(
        isinstance(pair, tuple) and pair[0] >= 0 and -100 <= pair[1] <= 100 for pair in pairs
    )


def _as_biases(given: Any) -> tuple[object, ...]:
    """From a mapping, or from the flag's texts. What cannot be read is left to be refused."""
    try:
        pairs = given.items() if isinstance(given, Mapping) else given
        split = (pair.split("=") if isinstance(pair, str) else pair for pair in pairs)
        return tuple((int(token), float(bias)) for token, bias in split)
    except (TypeError, ValueError):
        return (repr(given)[:80],)


class SamplingKeywords(TypedDict, total=False):
    """`Sampling` as keywords of `Model.chat` and `Model.generate`, for type checkers."""

    max_tokens: int | None
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    seed: int | None
    stop: str | Iterable[str]
    logprobs: int | None
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float]


# The formatter would give every argument a line of its own.
# fmt: off
class Sampling(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """How tokens are chosen and when a reply ends. Every filter is off by default."""

    max_tokens: Annotated[int | None, SamplingOption(
        "Max tokens", "The longest reply. By default it may fill the context.",
        _or_none(_whole(0, math.inf, "a whole number, 0 or more")),
    )] = None
    temperature: Annotated[float, SamplingOption(
        "Temperature", "0 always takes the likeliest token. By default the model's own, or "
        f"{_TEMPERATURE}.",
        _real(0, 1e6, "0 for the likeliest token, or a positive number such as 0.7"),
    )] = _TEMPERATURE
    top_k: Annotated[int, SamplingOption(
        "Top-k", "Keeps this many of the likeliest tokens; 0 keeps all.",
        _whole(0, math.inf, "a whole number, or 0 for no limit"),
    )] = 0
    top_p: Annotated[float, SamplingOption(
        "Top-p", "Keeps the likeliest tokens that reach this probability.",
        _real(0, 1, "a number from 0 to 1"),
    )] = 1.0
    min_p: Annotated[float, SamplingOption(
        "Min-p", "Keeps tokens with this share of the best one's probability.",
        _real(0, 1, "a number from 0 to 1"),
    )] = 0.0
    repetition_penalty: Annotated[float, SamplingOption(
        "Repeat penalty", "Above 1, discourages tokens that were already seen.",
        _real(1e-6, 1e6, "a positive number, or 1 for no penalty"),
    )] = 1.0
    seed: Annotated[int | None, SamplingOption(
        "Seed", "The same seed repeats a reply.",
        _or_none(_whole(-(1 << 63), (1 << 64) - 1, "a whole number of at most 64 bits")),
    )] = None
    stop: Annotated[tuple[str, ...], SamplingOption(
        "Stop at", "Ends the reply at this text. There may be several.",
        Rule(list[str], "one or more strings that are not empty", _are_texts),
    )] = ()
    logprobs: Annotated[int | None, SamplingOption(
        "Log-probabilities", "With --json: log-probabilities, with this many alternatives.",
        _or_none(_whole(0, MAX_LOGPROBS, f"a whole number from 0 to {MAX_LOGPROBS}")),
    )] = None
    presence_penalty: Annotated[float, SamplingOption(
        "Presence penalty", "Taken from the logit of each token that the reply has used.",
        _real(-2, 2, "a number from -2 to 2"),
    )] = 0.0
    frequency_penalty: Annotated[float, SamplingOption(
        "Frequency penalty", "Taken from a token's logit for each time that the reply has used it.",
        _real(-2, 2, "a number from -2 to 2"),
    )] = 0.0
    logit_bias: Annotated[tuple[tuple[int, float], ...], SamplingOption(
        "Logit bias", "ID=BIAS adds to a token's logit. There may be several.",
        Rule(list[str], "token ids, each with a number from -100 to 100", _are_biases),
    )] = ()

    def __post_init__(self) -> None:
        problems = [
            unusable(name, value, option.rule.wanted)
            for name, option in SAMPLING_OPTIONS.items()
            if not option.rule.allows(value := getattr(self, name))
        ]
        if problems:
            raise joined(problems)
# fmt: on


SAMPLING_OPTIONS: dict[str, SamplingOption] = annotations_of(Sampling)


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
    values["logit_bias"] = _as_biases(values["logit_bias"])
    return Sampling(**values)
