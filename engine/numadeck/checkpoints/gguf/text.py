"""The tokenizer, chat template and generation options inside a GGUF file."""

from dataclasses import replace

import numpy as np

from numadeck.checkpoints.gguf.metadata import Metadata
from numadeck.checkpoints.gguf.tokenizer_kinds import KEY, MODELS
from numadeck.checkpoints.gguf.vocabulary import build_tokenizer, library_for, named_id
from numadeck.checkpoints.text.options import sampling_defaults, token_ids, warn_of_unapplied
from numadeck.errors import CheckpointError
from numadeck.monitor import Monitor
from numadeck.text.chat_formats import Transcript
from numadeck.text.marks import ending_marks
from numadeck.text.model_text import ChatFormat, ModelText
from numadeck.text.samples import require_tokenizing
from numadeck.text.template import TemplateChat

NAMED_TOKENS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
SAMPLING_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
_SAMPLING = "general.sampling."
_ENDS = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")


def load_text(metadata: Metadata, monitor: Monitor) -> ModelText:
    suppressed = metadata.get(KEY + "suppress_tokens", np.ndarray)
    text = ModelText(
        stop_ids=frozenset(token for name in _ENDS for token in named_id(metadata, name)),
        sampling_defaults=_sampling(metadata, monitor),
        suppressed_ids=token_ids(() if suppressed is None else suppressed.tolist()),
    )
    if metadata.get(KEY + "model", str) not in MODELS:
        return replace(text, tokenizer_problem=f"{metadata.label} has no tokenizer.")
    try:
        tokenizer = build_tokenizer(metadata)
    except MemoryError:
        raise
    except Exception as error:  # The libraries raise plain exceptions for a bad vocabulary.
        require_tokenizing(library_for(metadata))
        reason = error.cause if isinstance(error, CheckpointError) else str(error).rstrip(".") + "."
        problem = f"The tokenizer in {metadata.label} is unusable: {reason}"
        monitor.warn(problem)
        return replace(text, tokenizer_problem=problem)

    chat: ChatFormat = Transcript(tokenizer)
    if isinstance(template := metadata.values.get("tokenizer.chat_template"), str) and template:
        spellings = {
            f"{short}_token": tokenizer.decode(named_id(metadata, name), skip_special=False)
            for short, name in NAMED_TOKENS.items()
        }
        chat = TemplateChat(template, tokenizer, spellings)
    marks = ending_marks(lambda mark: tokenizer.token_id(mark) is not None)
    stop_ids = text.stop_ids | token_ids(map(tokenizer.token_id, marks))
    return replace(text, tokenizer=tokenizer, chat_format=chat, stop_ids=stop_ids)


def _sampling(metadata: Metadata, monitor: Monitor) -> dict[str, float]:
    stated = {
        # Stored as fp32, in which 0.7 is 0.699999988.
        key.removeprefix(_SAMPLING): round(value, 6) if isinstance(value, float) else value
        for key, value in metadata.values.items()
        if key.startswith(_SAMPLING) and isinstance(value, int | float | str)
    }
    given = {key: stated.get(name) for key, name in SAMPLING_KEYS.items()}
    warn_of_unapplied(stated, metadata.label, monitor)
    return sampling_defaults(given, monitor)
