"""Mistral: Llama with a sliding window."""

from numadeck.architectures.config import Config
from numadeck.architectures.families.llama import llama, sliding_layers
from numadeck.architectures.family import Family, Wrapper
from numadeck.architectures.gguf.config import window
from numadeck.architectures.gguf.file import GgufFile, Values
from numadeck.architectures.gguf.form import INTERLEAVED, Gguf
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


def gguf_window(file: GgufFile, config: Values) -> Values:
    return window(file)


FAMILY = Family(
    "Mistral",
    "mistral",
    ("MistralForCausalLM",),
    mistral,
    wrappers=(Wrapper("Mistral3", "mistral3", is_tied=True),),
    gguf=(
        Gguf(
            "llama",
            gguf_window,
            habits=INTERLEAVED,
            matches=lambda file: (
                file.get(".attention.sliding_window", int) and not file.get(".expert_count", int)
            ),
        ),
    ),
)
