"""Qwen3 with routed experts and no shared one."""

from numadeck.architectures.config import Config
from numadeck.architectures.families.qwen2 import qwen_window
from numadeck.architectures.families.qwen2_moe import qwen_with_experts
from numadeck.architectures.family import Family
from numadeck.architectures.gguf.config import window
from numadeck.architectures.gguf.form import Gguf
from numadeck.architectures.spec import DecoderSpec


def qwen3_moe(config: Config) -> DecoderSpec:
    config = config.with_defaults(
        intermediate_size=6144,
        num_key_value_heads=4,
        moe_intermediate_size=768,
        num_experts_per_tok=8,
        num_experts=128,
    )
    return qwen_with_experts(config).with_attention(head_norms=True, window=qwen_window(config))


FAMILY = Family(
    "Qwen3Moe",
    "qwen3_moe",
    ("Qwen3MoeForCausalLM",),
    qwen3_moe,
    gguf=(Gguf("qwen3moe", lambda file, config: window(file) | {"norm_topk_prob": True}),),
)
