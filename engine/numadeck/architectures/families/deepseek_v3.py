"""DeepSeek-V3 and Kimi K2: latent attention, and experts chosen by group from sigmoid scores."""

from dataclasses import replace

from numadeck.architectures.config import Config, unsupported
from numadeck.architectures.families.llama import NAMES, llama, sparse_layers
from numadeck.architectures.family import TRANSPOSED, Family, Wrapper
from numadeck.architectures.gguf.file import GgufFile, Values
from numadeck.architectures.gguf.form import Gguf
from numadeck.architectures.operations import Routing, Scoring
from numadeck.architectures.rope_config import build_rope, rope_kind, rope_settings, yarn_magnitude
from numadeck.architectures.spec import (
    DecoderSpec,
    ExpertsSpec,
    LatentSpec,
    NormSpec,
    PredictionSpec,
)

DEEPSEEK_NAMES = NAMES.renamed(
    query_latent="self_attn.q_a_proj",
    query_latent_norm="self_attn.q_a_layernorm",
    latent="self_attn.kv_a_proj_with_mqa",
    latent_norm="self_attn.kv_a_layernorm",
    expansion="self_attn.kv_b_proj",
    selection_bias="mlp.gate.e_score_correction_bias",
    shared_gate="mlp.shared_experts.gate_proj",
    shared_up="mlp.shared_experts.up_proj",
    shared_down="mlp.shared_experts.down_proj",
    joining="eh_proj",
    token_norm="enorm",
    state_in_norm="hnorm",
    guess_norm="shared_head.norm",
)
_LATENT_NORM = NormSpec(1e-6)  # Fixed, whatever rms_norm_eps says.


def deepseek_experts(config: Config, scoring: Scoring = "sigmoid") -> ExpertsSpec:
    if (stated := config.optional(str, "scoring_func") or scoring) != scoring:
        raise unsupported(f"the expert scoring {stated!r}")
    config = config.with_defaults(n_shared_experts=1, norm_topk_prob=True, hidden_act="silu")
    width = config.size("moe_intermediate_size")
    routing = Routing(
        config.size("num_experts_per_tok"),
        scoring,
        renormalize=config.flag("norm_topk_prob"),
        groups=config.optional_size("n_group") or 1,
        top_groups=config.optional_size("topk_group") or 1,
    )
    return ExpertsSpec(
        config.size("n_routed_experts", "num_local_experts", "num_experts"),
        width,
        config.activation("hidden_act"),
        routing,
        has_selection_bias=True,
        scale=config.optional_number("routed_scaling_factor") or 1.0,
        shared_width=width * (config.optional_size("n_shared_experts") or 0),
    )


def with_trailing_prediction(spec: DecoderSpec, config: Config) -> DecoderSpec:
    """The layers that guess further tokens are stored as further layers, like the last one."""
    config = config.with_defaults(num_nextn_predict_layers=1)
    layer = next((each for each in reversed(spec.layers) if each.attention), spec.layers[-1])
    return replace(
        spec,
        spare_layers=config.optional_size("num_nextn_predict_layers", "num_mtp_layers") or 0,
        prediction=PredictionSpec((layer,)),
    )


def latent_decoder(config: Config, dense: int, latent_norm: NormSpec = _LATENT_NORM) -> DecoderSpec:
    """With experts after the first `dense` layers, unless the config lists them."""
    settings, rotated = rope_settings(config), config.optional_size("qk_rope_head_dim") or 0
    width = config.size("qk_nope_head_dim") + rotated
    scale = width**-0.5
    if rope_kind(settings) != "default":
        scale *= yarn_magnitude(settings, settings.optional_number("mscale_all_dim") or 0) ** 2
    latent = LatentSpec(
        config.optional_size("q_lora_rank"),
        config.size("kv_lora_rank"),
        config.size("v_head_dim"),
        latent_norm,
    )
    rope = build_rope(settings, rotated or 2)
    spec = llama(config.with_values(head_dim=width), rope).with_attention(
        rope=rope if rotated else None,
        latent=latent,
        scale=scale,
        adjacent_pairs=config.with_defaults(rope_interleave=True).flag("rope_interleave"),
    )
    names = DEEPSEEK_NAMES
    return replace(
        spec.with_experts(deepseek_experts(config), sparse_layers(config, dense)),
        names=names.renamed(query="self_attn.q_b_proj") if latent.query_rank else names,
    )


def deepseek_v3(config: Config) -> DecoderSpec:
    config = config.with_defaults(
        vocab_size=129280,
        hidden_size=7168,
        intermediate_size=18432,
        num_hidden_layers=61,
        num_attention_heads=128,
        max_position_embeddings=4096,
        kv_lora_rank=512,
        q_lora_rank=1536,
        qk_rope_head_dim=64,
        qk_nope_head_dim=128,
        v_head_dim=128,
        moe_intermediate_size=2048,
        n_routed_experts=256,
        routed_scaling_factor=2.5,
        n_group=8,
        topk_group=4,
        num_experts_per_tok=8,
        first_k_dense_replace=3,
    )
    spec = latent_decoder(config, config.optional_size("first_k_dense_replace") or 0)
    return with_trailing_prediction(spec, config)


def latent_from_gguf(file: GgufFile, config: Values) -> Values:
    """Older files state the heads' own widths, and newer ones the latent's beside them."""
    rotated, rope = file.get(".rope.dimension_count", int) or 0, config["rope_parameters"]
    width = file.get(".attention.key_length_mla", int) or config["head_dim"]
    if tenth := file.get(".rope.scaling.yarn_log_multiplier", float):
        rope = rope | dict.fromkeys(("mscale", "mscale_all_dim"), 10 * tenth)
    return {
        "num_key_value_heads": config["num_attention_heads"],
        "q_lora_rank": file.get(".attention.q_lora_rank", int),
        "kv_lora_rank": file.require(".attention.kv_lora_rank", int),
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": width - rotated,
        "v_head_dim": file.get(".attention.value_length_mla", int)
        or file.require(".attention.value_length", int),
        "rope_parameters": rope,
        "norm_topk_prob": config.get("norm_topk_prob", False),
        # DeepSeek-V2 has the same architecture here, but no bias on its router.
        "scoring_func": "sigmoid" if file.has("exp_probs_b.bias") else "softmax",
    }


FAMILY = Family(
    "DeepseekV3",
    "deepseek_v3",
    ("DeepseekV3ForCausalLM",),
    deepseek_v3,
    TRANSPOSED,
    ships_code=True,
    other_types=("kimi_k2",),
    wrappers=(Wrapper("KimiK25", "kimi_k25"), Wrapper("Kimi_K25", "kimi_k25")),
    gguf=(Gguf("deepseek2", latent_from_gguf),),
)
