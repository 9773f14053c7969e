"""Mistral: Llama with a sliding window."""

from numadeck.architectures.config import Config
from numadeck.architectures.families.llama import llama, sliding_layers
from numadeck.architectures.family import Family, Wrapper
from numadeck.architectures.spec import DecoderSpec


def mistral(config: Config) -> DecoderSpec:
    config = config.with_defaults(
        intermediate_size=14336,
        num_key_value_heads=8,
        max_position_embeddings=131072,
        sliding_window=4096,
    )
    spec = llama(config)
    layers = sliding_layers(config, range(len(spec.layers)))
    return spec.with_attention(layers, window=config.optional_size("sliding_window"))


FAMILY = Family(
    "Mistral",
    "mistral",
    ("MistralForCausalLM",),
    mistral,
    wrappers=(Wrapper("Mistral3", "mistral3", is_tied=True),),
)
