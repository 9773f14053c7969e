"""Qwen2 with routed experts, and a shared one behind a sigmoid gate."""

from dataclasses import replace

from numadeck.architectures.config import Config
from numadeck.architectures.families.llama import NAMES, llama, sliding_layers, with_llama_defaults
from numadeck.architectures.families.mistral import gguf_window
from numadeck.architectures.families.qwen2 import qwen_window
from numadeck.architectures.family import TRANSPOSED, Family
from numadeck.architectures.gguf.form import Gguf
from numadeck.architectures.operations import Routing
from numadeck.architectures.rope import Rope
from numadeck.architectures.spec import DecoderSpec, ExpertsSpec

QWEN_MOE_NAMES = NAMES.renamed(
    shared_gate="mlp.shared_expert.gate_proj",
    shared_up="mlp.shared_expert.up_proj",
    shared_down="mlp.shared_expert.down_proj",
    shared_output_gate="mlp.shared_expert_gate",
)


def qwen_with_experts(
    config: Config, shared_width: int | None = None, rope: Rope | None = None
) -> DecoderSpec:
    config = with_llama_defaults(
        config.with_defaults(
            vocab_size=151936,
            hidden_size=2048,
            num_hidden_layers=24,
            max_position_embeddings=32768,
            decoder_sparse_step=1,
        )
    )
    spec = replace(llama(config, rope), names=QWEN_MOE_NAMES)
    count = config.optional_size("num_experts", "num_local_experts")
    if count is None:
        return spec
    experts = ExpertsSpec(
        count,
        config.size("moe_intermediate_size"),
        config.activation("hidden_act"),
        Routing(config.size("num_experts_per_tok"), renormalize=config.flag("norm_topk_prob")),
        shared_width=shared_width,
        shared_is_gated=True,
    )
    step, dense = config.size("decoder_sparse_step"), config.optional(list[int], "mlp_only_layers")
    return spec.with_experts(
        experts, set(range(step - 1, len(spec.layers), step)) - set(dense or ())
    )


def qwen2_moe(config: Config) -> DecoderSpec:
    config = config.with_defaults(
        intermediate_size=5632,
        num_attention_heads=16,
        num_key_value_heads=16,
        moe_intermediate_size=1408,
        shared_expert_intermediate_size=5632,
        num_experts_per_tok=4,
        num_experts=60,
        max_window_layers=28,
        qkv_bias=True,
    )
    spec = qwen_with_experts(config, config.optional_size("shared_expert_intermediate_size"))
    spec = spec.with_attention(qkv_bias=config.flag("qkv_bias"), output_bias=False)
    alternate = range(len(spec.layers))[: config.optional_size("max_window_layers") or 0 : 2]
    return spec.with_attention(sliding_layers(config, alternate), window=qwen_window(config))


FAMILY = Family(
    "Qwen2Moe",
    "qwen2_moe",
    ("Qwen2MoeForCausalLM",),
    qwen2_moe,
    TRANSPOSED,
    gguf=(Gguf("qwen2moe", gguf_window),),
)
