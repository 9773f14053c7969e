"""The tiny model of each family and variant, as changes to the transformers config."""

from dataclasses import dataclass, field

# More rows than the tiny tokenizer has tokens, and no size that is a multiple of a block.
VOCABULARY = 267
CONTEXT = 512
TRAINED_LENGTH = 16  # Where rope scalings engage.
_BASE = {"vocab_size": VOCABULARY, "hidden_size": 72, "num_hidden_layers": 2}
_BASE |= {"num_attention_heads": 6, "bos_token_id": None, "eos_token_id": 258, "pad_token_id": None}
_LLAMA = _BASE | {"intermediate_size": 100, "num_key_value_heads": 2}
_LLAMA |= {"max_position_embeddings": CONTEXT, "rms_norm_eps": 1e-3}
_UNGROUPED = _LLAMA | {"num_key_value_heads": 6}


@dataclass(frozen=True)
class Case:
    model_type: str  # Of the transformers model that serves as the oracle.
    config: dict
    # For families outside transformers: a function of `foreign_layouts`, and its options.
    layout: str | None = None
    options: dict = field(default_factory=dict)


def _llama(model_type="llama", **changes):
    return Case(model_type, _LLAMA | changes)


def _scaled(kind, **parameters):
    if kind in ("llama3", "yarn"):
        parameters["original_max_position_embeddings"] = TRAINED_LENGTH
    return {"rope_type": kind, "rope_theta": 500.0, **parameters}


def _falcon(**changes):
    return Case("falcon", _BASE | {"ffn_hidden_size": 100} | changes)


def _deepseek(**changes):
    attention = {"q_lora_rank": 22, "kv_lora_rank": 26, "num_key_value_heads": 6}
    attention |= {"qk_nope_head_dim": 10, "qk_rope_head_dim": 8, "v_head_dim": 14}
    experts = {"n_routed_experts": 12, "n_group": 3, "topk_group": 2, "num_experts_per_tok": 3}
    experts |= {"moe_intermediate_size": 36, "n_shared_experts": 2, "first_k_dense_replace": 1}
    return _llama("deepseek_v3", **attention | experts | changes)


def _glm(options, **changes):
    config = _LLAMA | {"head_dim": 12, "attention_bias": True} | changes
    return Case("glm", config, "chatglm", options)


_WINDOW = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 44}
_LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0, 1.1, 1.3, 1.7],
    "long_factor": [1.5, 2.0, 4.0, 8.0],
    "partial_rotary_factor": 0.5,
}

FAMILY_CASES = {
    "llama": _llama(),
    "mistral": _llama("mistral", sliding_window=7, head_dim=20),
    "qwen2": _llama("qwen2"),
    "qwen3": _llama("qwen3", head_dim=20, tie_word_embeddings=True),
    "qwen": Case("qwen2", _UNGROUPED, "qwen"),
    "chatglm": _glm({"rope_ratio": 5}, rope_theta=50_000.0),
    "baichuan": Case("llama", _UNGROUPED, "baichuan"),
    "bloom": Case("bloom", _BASE),
    "falcon": _falcon(),
    "phi3": _llama("phi3", sliding_window=9),
    "gemma3": _llama(
        "gemma3_text",
        head_dim=20,
        query_pre_attn_scalar=15,
        sliding_window=6,
        sliding_window_pattern=2,
        final_logit_softcapping=4.0,
        rope_scaling={"rope_type": "linear", "factor": 8.0},
    ),
    "gpt2": Case("gpt2", _BASE | {"n_inner": 100, "n_positions": CONTEXT}),
    "mixtral": _llama("mixtral", num_local_experts=5),
    "qwen2_moe": _llama("qwen2_moe", **_EXPERTS, shared_expert_intermediate_size=52),
    "qwen3_moe": _llama("qwen3_moe", **_EXPERTS, head_dim=20, norm_topk_prob=True),
    "granitemoe": _llama(
        "granitemoe",
        num_local_experts=5,
        embedding_multiplier=3.0,
        attention_multiplier=0.2,
        residual_multiplier=0.6,
        logits_scaling=2.0,
        tie_word_embeddings=True,
    ),
    "deepseek_v3": _deepseek(
        rope_parameters=_scaled("yarn", factor=32.0, mscale=0.7, mscale_all_dim=1.0)
    ),
}

VARIANT_CASES = {
    "llama-tied": _llama(tie_word_embeddings=True),
    "llama-biased": _llama(attention_bias=True, mlp_bias=True, head_dim=18, hidden_act="relu"),
    "llama-linear": _llama(rope_parameters=_scaled("linear", factor=3.0)),
    "llama-llama3": _llama(
        rope_parameters=_scaled("llama3", factor=8.0, low_freq_factor=0.5, high_freq_factor=2.0)
    ),
    "llama-yarn": _llama(rope_parameters=_scaled("yarn", factor=32.0, beta_fast=2, beta_slow=0.2)),
    "llama-dynamic": _llama(
        rope_parameters=_scaled("dynamic", factor=32.0), max_position_embeddings=TRAINED_LENGTH
    ),
    "phi3-longrope": _llama(
        "phi3",
        head_dim=16,
        hidden_size=96,
        rope_parameters=_LONGROPE,
        original_max_position_embeddings=TRAINED_LENGTH,
    ),
    "qwen2-window": _llama("qwen2", **_WINDOW),
    "qwen-long": Case("qwen2", _UNGROUPED, "qwen", {"seq_length": TRAINED_LENGTH}),
    "chatglm-ungrouped": _glm({"multi_query_attention": False}, num_key_value_heads=6),
    "chatglm2-32k": _glm(
        {"rope_ratio": 4, "_name_or_path": "THUDM/chatglm2-6b-32k"},
        rope_parameters={"rope_type": "linear", "factor": 4.0},
    ),
    "baichuan-alibi": Case("llama", _UNGROUPED, "baichuan", {"alibi": True}),
    "baichuan2": Case(
        "llama", _UNGROUPED | {"vocab_size": 125696, "hidden_size": 12}, "baichuan", {"alibi": True}
    ),
    "bloom-normed-residual": Case(
        "bloom", _BASE | {"apply_residual_connection_post_layernorm": True}
    ),
    "falcon-grouped": _falcon(new_decoder_architecture=True, num_kv_heads=2),
    "falcon-one-norm": _falcon(
        new_decoder_architecture=True, num_kv_heads=3, num_ln_in_parallel_attn=1
    ),
    "falcon-alibi": _falcon(
        multi_query=False, parallel_attn=False, alibi=True, bias=True, num_attention_heads=12
    ),
    "gpt2-layer-scaled": Case("gpt2", _BASE | {"scale_attn_by_inverse_layer_idx": True}),
    "qwen2_moe-mixed": _llama(
        "qwen2_moe",
        **_EXPERTS | _WINDOW,
        shared_expert_intermediate_size=52,
        num_hidden_layers=4,
        decoder_sparse_step=2,
        mlp_only_layers=[3],
    ),
    "deepseek_v3-plain": _deepseek(
        q_lora_rank=None, rope_interleave=False, norm_topk_prob=False, n_group=1, topk_group=1
    ),
}

CASES = FAMILY_CASES | VARIANT_CASES
# Their rope depends on the sequence's length, so a prompt fed in pieces gives other logits.
LENGTH_DEPENDENT = ("llama-dynamic", "phi3-longrope", "qwen-long")
