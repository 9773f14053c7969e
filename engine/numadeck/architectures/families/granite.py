"""Granite: Llama with four multipliers."""

from dataclasses import replace

from numadeck.architectures.config import Config
from numadeck.architectures.families.llama import llama
from numadeck.architectures.family import Family
from numadeck.architectures.gguf.form import INTERLEAVED, Gguf
from numadeck.architectures.spec import DecoderSpec


def granite(config: Config) -> DecoderSpec:
    def multiplier(key: str) -> float:
        return config.optional_number(key) or 1.0

    return replace(
        llama(config).with_attention(scale=multiplier("attention_multiplier")),
        embedding_scale=multiplier("embedding_multiplier"),
        residual_scale=multiplier("residual_multiplier"),
        logit_scale=1 / multiplier("logits_scaling"),
    )


GRANITE_KEYS = {
    "attention_multiplier": ".attention.scale",
    "embedding_multiplier": ".embedding_scale",
    "residual_multiplier": ".residual_scale",
    "logits_scaling": ".logit_scale",
}


FAMILY = Family(
    "Granite",
    "granite",
    ("GraniteForCausalLM",),
    granite,
    gguf=(Gguf("granite", keys=GRANITE_KEYS, habits=INTERLEAVED),),
)
