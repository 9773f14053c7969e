"""DeepSeek-V3: latent attention, and experts chosen by group from sigmoid scores."""

from dataclasses import replace

from numadeck.architectures.config import Config, unsupported
from numadeck.architectures.families.llama import NAMES, llama
from numadeck.architectures.family import TRANSPOSED, Family
from numadeck.architectures.operations import Routing
from numadeck.architectures.rope_config import build_rope, rope_kind, rope_settings, yarn_magnitude
from numadeck.architectures.spec import DecoderSpec, ExpertsSpec, LatentSpec, NormSpec

_NAMES = NAMES.renamed(
    query_latent="self_attn.q_a_proj",
    query_latent_norm="self_attn.q_a_layernorm",
    latent="self_attn.kv_a_proj_with_mqa",
    latent_norm="self_attn.kv_a_layernorm",
    expansion="self_attn.kv_b_proj",
    selection_bias="mlp.gate.e_score_correction_bias",
    shared_gate="mlp.shared_experts.gate_proj",
    shared_up="mlp.shared_experts.up_proj",
    shared_down="mlp.shared_experts.down_proj",
)
_LATENT_NORM = NormSpec(1e-6)  # Fixed, whatever rms_norm_eps says.


def _experts(config: Config) -> ExpertsSpec:
    if (scoring := config.required(str, "scoring_func")) != "sigmoid":
        raise unsupported(f"the expert scoring {scoring!r}")
    width = config.size("moe_intermediate_size")
    routing = Routing(
        config.size("num_experts_per_tok"),
        "sigmoid",
        renormalize=config.flag("norm_topk_prob"),
        groups=config.optional_size("n_group") or 1,
        top_groups=config.optional_size("topk_group") or 1,
    )
    return ExpertsSpec(
        config.size("n_routed_experts", "num_local_experts"),
        width,
        config.activation("hidden_act"),
        routing,
        has_selection_bias=True,
        scale=config.number("routed_scaling_factor"),
        shared_width=width * (config.optional_size("n_shared_experts") or 0),
    )


def deepseek_v3(config: Config) -> DecoderSpec:
    config = config.with_defaults(
        vocab_size=129280,
        hidden_size=7168,
        intermediate_size=18432,
        num_hidden_layers=61,
        num_attention_heads=128,
        max_position_embeddings=4096,
        hidden_act="silu",
        kv_lora_rank=512,
        q_lora_rank=1536,
        qk_rope_head_dim=64,
        qk_nope_head_dim=128,
        v_head_dim=128,
        rope_interleave=True,
        moe_intermediate_size=2048,
        n_shared_experts=1,
        n_routed_experts=256,
        routed_scaling_factor=2.5,
        scoring_func="sigmoid",
        n_group=8,
        topk_group=4,
        num_experts_per_tok=8,
        first_k_dense_replace=3,
        norm_topk_prob=True,
        num_nextn_predict_layers=1,
    )
    settings, rotated = rope_settings(config), config.size("qk_rope_head_dim")
    width = config.size("qk_nope_head_dim") + rotated
    scale = width**-0.5
    if rope_kind(settings) != "default":
        scale *= yarn_magnitude(settings, settings.optional_number("mscale_all_dim") or 0) ** 2
    latent = LatentSpec(
        config.optional_size("q_lora_rank"),
        config.size("kv_lora_rank"),
        config.size("v_head_dim"),
        _LATENT_NORM,
    )
    spec = llama(config.with_values(head_dim=width), build_rope(settings, rotated))
    spec = spec.with_attention(
        latent=latent, scale=scale, adjacent_pairs=config.flag("rope_interleave")
    )
    sparse = range(config.optional_size("first_k_dense_replace") or 0, len(spec.layers))
    return replace(
        spec.with_experts(_experts(config), sparse),
        names=_NAMES.renamed(query="self_attn.q_b_proj") if latent.query_rank else _NAMES,
        spare_layers=config.optional_size("num_nextn_predict_layers", "num_mtp_layers") or 0,
    )


FAMILY = Family(
    "DeepseekV3",
    "deepseek_v3",
    ("DeepseekV3ForCausalLM",),
    deepseek_v3,
    TRANSPOSED,
    ships_code=True,
)
