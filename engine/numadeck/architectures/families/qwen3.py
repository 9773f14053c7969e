"""Qwen3: Qwen2 with norms on each query and key head instead of biases."""

from numadeck.architectures.config import Config
from numadeck.architectures.families.mistral import gguf_window
from numadeck.architectures.families.qwen2 import qwen2
from numadeck.architectures.family import Family
from numadeck.architectures.gguf.form import Gguf
from numadeck.architectures.spec import DecoderSpec


def qwen3(config: Config) -> DecoderSpec:
    bias = config.flag("attention_bias")
    spec = qwen2(config.with_defaults(head_dim=128))
    return spec.with_attention(head_norms=True, qkv_bias=bias, output_bias=bias)


FAMILY = Family("Qwen3", "qwen3", ("Qwen3ForCausalLM",), qwen3, gguf=(Gguf("qwen3", gguf_window),))
