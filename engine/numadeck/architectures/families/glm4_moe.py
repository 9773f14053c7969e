"""GLM-4.5 to 4.7: DeepSeek's experts, with plain attention and rope on half of each head."""

from dataclasses import replace

from numadeck.architectures.config import Config
from numadeck.architectures.families.deepseek_v3 import (
    DEEPSEEK_NAMES,
    deepseek_experts,
    with_trailing_prediction,
)
from numadeck.architectures.families.llama import llama_with_partial_rope, sparse_layers
from numadeck.architectures.family import Family
from numadeck.architectures.gguf.form import Gguf
from numadeck.architectures.spec import DecoderSpec


def glm4_moe(config: Config) -> DecoderSpec:
    config = config.with_defaults(
        vocab_size=151552,
        intermediate_size=10944,
        num_hidden_layers=46,
        num_attention_heads=96,
        num_key_value_heads=8,
        max_position_embeddings=131072,
        rms_norm_eps=1e-5,
        partial_rotary_factor=0.5,
        moe_intermediate_size=1408,
        num_experts_per_tok=8,
        n_routed_experts=128,
        first_k_dense_replace=1,
    )
    spec = llama_with_partial_rope(config)
    spec = spec.with_attention(output_bias=False, head_norms=config.flag("use_qk_norm"))
    sparse = sparse_layers(config, config.optional_size("first_k_dense_replace") or 0)
    spec = replace(spec.with_experts(deepseek_experts(config), sparse), names=DEEPSEEK_NAMES)
    return with_trailing_prediction(spec, config)


FAMILY = Family(
    "Glm4Moe",
    "glm4_moe",
    ("Glm4MoeForCausalLM",),
    glm4_moe,
    gguf=(Gguf("glm4moe", lambda file, config: {"use_qk_norm": file.has("attn_q_norm")}),),
)
