"""Qwen2: Llama with biases on q, k and v, and an optional window on the later layers."""

from numadeck.architectures.config import Config
from numadeck.architectures.families.llama import llama, sliding_layers
from numadeck.architectures.families.mistral import gguf_window
from numadeck.architectures.family import TRANSPOSED, Family
from numadeck.architectures.gguf.form import Gguf
from numadeck.architectures.spec import DecoderSpec


def qwen_window(config: Config) -> int | None:
    config = config.with_defaults(sliding_window=4096)
    return config.optional_size("sliding_window") if config.flag("use_sliding_window") else None


def qwen2(config: Config) -> DecoderSpec:
    config = config.with_defaults(
        vocab_size=151936,
        intermediate_size=22016,
        num_key_value_heads=32,
        max_position_embeddings=32768,
        max_window_layers=28,
    )
    spec = llama(config).with_attention(qkv_bias=True, output_bias=False)
    later = range(len(spec.layers))[config.optional_size("max_window_layers") :]
    return spec.with_attention(sliding_layers(config, later), window=qwen_window(config))


FAMILY = Family(
    "Qwen2", "qwen2", ("Qwen2ForCausalLM",), qwen2, TRANSPOSED, gguf=(Gguf("qwen2", gguf_window),)
)
