"""Stop tokens and sampling defaults, which models spread over several files."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from numadeck.monitor import Monitor
from numadeck.text.marks import turn_ends
from numadeck.text.tokenizer import Tokenizer

# Our name, and the range that makes sense, for each of transformers' options.
_SAMPLING = {
    "temperature": ("temperature", 0, 100),
    "top_k": ("top_k", 0, math.inf),
    "top_p": ("top_p", 0, 1),
    "min_p": ("min_p", 0, 1),
    "repetition_penalty": ("repetition_penalty", 0.01, 100),
    "max_new_tokens": ("max_tokens", 1, math.inf),
}
# Options of transformers, llama.cpp and Ollama that change a reply, with the values that mean off.
_UNAPPLIED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("typical_p", "tfs_z", "num_beams", "num_beam_groups", "guidance_scale"), (1,)),
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "mirostat", "xtc_probability"), (0,)),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha", "token_healing"), (0,)),
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size"), (0,)),
    **dict.fromkeys(("penalty_last_n", "repeat_last_n"), (-1,)),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "force_words_ids"), ()),
    **dict.fromkeys(("begin_suppress_tokens", "sequence_bias", "top_h", "dola_layers"), ()),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config", "sequence"), ()),
    "encoder_repetition_penalty": (1,),
    "encoder_no_repeat_ngram_size": (0,),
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
    """Many models end a turn with a mark, while naming only the end of a document as EOS."""
    return token_ids(map(tokenizer.token_id, turn_ends(template.__contains__)))


def suppressed_ids(options: Mapping[str, Any]) -> frozenset[int]:
    """The tokens that a generation config never lets the model choose."""
    single = (words[0] for words in _bad_words(options) if len(words) == 1)
    return token_ids([*as_list(options.get("suppress_tokens")), *single])


def warn_of_unapplied(options: Mapping[str, Any], label: str, monitor: Monitor) -> None:
    """These are only a maker's defaults, so they are declined by name and the model still runs."""
    names = [key for key, off in _UNAPPLIED.items() if options.get(key) not in (None, [], *off)]
    if any(len(words) > 1 for words in _bad_words(options)):
        names.append("bad_words_ids of several tokens")
    if names:
        monitor.warn(f"{label} asks for {', '.join(names)}, which numadeck does not apply.")


def _bad_words(options: Mapping[str, Any]) -> list[list[Any]]:
    return [as_list(words) for words in as_list(options.get("bad_words_ids"))]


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
