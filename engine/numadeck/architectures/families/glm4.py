"""GLM-4-0414: norms around each branch, and rope on half of each head, in adjacent pairs."""

from dataclasses import replace

from numadeck.architectures.config import Config
from numadeck.architectures.families.llama import NAMES, llama_with_partial_rope
from numadeck.architectures.family import Family
from numadeck.architectures.gguf.form import Gguf
from numadeck.architectures.names import GATE_UP, Packed
from numadeck.architectures.spec import DecoderSpec

_NAMES = NAMES.packing(Packed("mlp.gate_up_proj", GATE_UP)).renamed(
    attention_output_norm="post_self_attn_layernorm", feed_forward_output_norm="post_mlp_layernorm"
)


def glm4(config: Config) -> DecoderSpec:
    config = config.with_defaults(
        vocab_size=151552,
        intermediate_size=13696,
        num_hidden_layers=40,
        num_key_value_heads=2,
        head_dim=128,
        max_position_embeddings=131072,
        rms_norm_eps=1.5625e-7,
        attention_bias=True,
        partial_rotary_factor=0.5,
    )
    spec = llama_with_partial_rope(config).with_attention(adjacent_pairs=True, output_bias=False)
    return replace(spec, names=_NAMES, wiring="sandwich")


FAMILY = Family("Glm4", "glm4", ("Glm4ForCausalLM",), glm4, gguf=(Gguf("glm4"),))
