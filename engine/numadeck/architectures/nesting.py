"""The decoder inside a multimodal checkpoint."""

from dataclasses import replace
from typing import Any

from numadeck.architectures.config import Config
from numadeck.architectures.family import Wrapper
from numadeck.architectures.ledger import Ledger
from numadeck.architectures.spec import DecoderSpec
from numadeck.checkpoints.stored.layout import OTHER_SENSES

_BASES = (
    "model.language_model.", "language_model.model.", "model.text_model.", "language_model.",
    "text_model.", "model.",
)  # fmt: skip
_HEADS = ("lm_head", "language_model.lm_head", "model.language_model.lm_head")


def text_config(config: Config, wrapper: Wrapper, ledger: Ledger) -> Config:
    """Either config may tie the head, and a stored head overrules both, as in transformers."""
    text = Config(config.required(dict[str, Any], "text_config"))
    outer = config.with_defaults(tie_word_embeddings=wrapper.is_tied)
    is_tied = outer.flag("tie_word_embeddings") or text.flag("tie_word_embeddings")
    has_head = any(f"{head}.weight" in ledger.stored for head in _HEADS)
    return text.with_values(tie_word_embeddings=is_tied and not has_head)


def nested(spec: DecoderSpec, ledger: Ledger) -> DecoderSpec:
    """With the names that the decoder has in there. The towers are set aside."""
    ledger.skipped.update(filter(OTHER_SENSES.match, ledger.stored))
    embedding = f"{spec.names.modules['embedding']}.weight"
    base = next((base for base in _BASES if base + embedding in ledger.stored), _BASES[0])
    names = replace(spec.names, base=base, head="|".join(_HEADS))
    # transformers saves Kimi K2.5 with the renaming of its vision tower undone in the decoder too.
    if any(name.startswith(f"{base}blocks.0.") for name in ledger.stored):
        names = replace(names, layer="blocks.{}.")
    return replace(spec, names=names)
