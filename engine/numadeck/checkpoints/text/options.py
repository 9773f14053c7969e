"""Stop tokens and sampling defaults, which models spread over several files."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from numadeck.checkpoints.text.tokenizer import Tokenizer
from numadeck.monitor import Monitor

# Many models end a turn with one of these while naming only the end of a document as EOS.
_TURN_ENDS = ("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<end_of_turn>", "<|end|>")
# Our name, and the range that makes sense, for each of transformers' options.
_SAMPLING = {
    "temperature": ("temperature", 0, 100),
    "top_k": ("top_k", 0, math.inf),
    "top_p": ("top_p", 0, 1),
    "min_p": ("min_p", 0, 1),
    "repetition_penalty": ("repetition_penalty", 0.01, 100),
    "max_new_tokens": ("max_tokens", 1, math.inf),
}


def as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def token_ids(values: Iterable[object]) -> frozenset[int]:
    return frozenset(value for value in values if type(value) is int and value >= 0)


def stated_eos_ids(options: Mapping[str, Any], monitor: Monitor) -> frozenset[int]:
    """`eos_token_id`: one id or several, perhaps re-saved as 2.0 or "2"."""
    stated = as_list(options.get("eos_token_id"))
    try:
        return token_ids(msgspec.convert(stated, list[int], strict=False))
    except msgspec.ValidationError:
        monitor.warn(f"The model's eos_token_id of {stated!r:.40} is unusable, and is ignored.")
        return token_ids(stated)


def turn_end_ids(tokenizer: Tokenizer, template: str) -> frozenset[int]:
    return token_ids(tokenizer.token_id(mark) for mark in _TURN_ENDS if mark in template)


def sampling_defaults(options: Mapping[str, Any], monitor: Monitor) -> dict[str, float]:
    defaults: dict[str, float] = {}
    for key, (name, least, most) in _SAMPLING.items():
        if (value := options.get(key)) is None:
            continue
        if type(value) in {int, float} and least <= value <= most and value < 2**31:
            defaults[name] = int(value) if most == math.inf else float(value)
        else:
            monitor.warn(f"The model's default {key} of {value!r:.40} is unusable, and is ignored.")
    if options.get("do_sample") is False:
        defaults["temperature"] = 0.0
    return defaults
