"""The tiny model of each family and variant, as changes to the transformers config."""

from dataclasses import dataclass, field, replace

import pytest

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
    # For a decoder inside a multimodal model: that one's type, and the rest of its config.
    wrapper: tuple[str, dict] | None = None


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


def _wrapped(case, model_type, vision, **config):
    return replace(case, wrapper=(model_type, {"vision_config": vision, **config}))


def _case(base, model_type, **changes):
    return Case(model_type, base.config | changes)


def _rope(share, **parameters):
    return {
        "rope_type": "default",
        "rope_theta": 500.0,
        "partial_rotary_factor": share,
    } | parameters


_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
_TOWER |= {"num_attention_heads": 2}
_SMALL_IMAGES = _TOWER | {"image_size": 28, "patch_size": 14}
_QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
_QWEN_TOWER |= {"out_hidden_size": 72, "patch_size": 2, "num_position_embeddings": 4}
_ROUTED = {"n_routed_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 36}
_ROUTED |= {"routed_scaling_factor": 1.5}
_LATENT = _deepseek(n_group=1, topk_group=1, **_ROUTED)
# With few heads, many scores would be exactly 0, and ties are anyone's to break.
_INDEXER = {"index_n_heads": 18, "index_head_dim": 12, "index_topk": 12}
_DELTA = {"linear_num_key_heads": 3, "linear_num_value_heads": 6, "linear_key_head_dim": 10}
_DELTA |= {"linear_value_head_dim": 14, "head_dim": 20, "rope_parameters": _rope(0.4)}
_DELTA |= {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
_DELTA |= {"num_hidden_layers": 3}
_DELTA_EXPERTS = _DELTA | _EXPERTS | {"shared_expert_intermediate_size": 52}
_ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6}
_GEMMA4 = _ALTERNATING | {"head_dim": 12, "global_head_dim": 24, "final_logit_softcapping": 4.0}
_CONVOLVING = {"layer_types": ["conv", "full_attention", "conv"], "num_hidden_layers": 3}
_CONVOLVING |= {"norm_eps": 1e-3}
_MAMBA = {"mamba_num_heads": 6, "mamba_head_dim": 14, "n_groups": 3, "ssm_state_size": 10}
_MAMBA |= {"head_dim": 20, "layer_norm_epsilon": 1e-3, "chunk_size": 16, "use_mamba_kernels": False}
_MAMBA |= _ROUTED | {"moe_shared_expert_intermediate_size": 52, "hybrid_override_pattern": "ME*-M"}
_YARN = _scaled("yarn", factor=32.0)

FAMILY_CASES |= {
    "smollm3": _llama(
        "smollm3", no_rope_layer_interval=2, use_sliding_window=True, sliding_window=7
    ),
    "granite": Case(
        "granite",
        {
            key: value
            for key, value in FAMILY_CASES["granitemoe"].config.items()
            if "experts" not in key
        },
    ),
    "ministral3": _wrapped(
        _llama("ministral3", head_dim=20, rope_parameters=_YARN | {"llama_4_scaling_beta": 0.3}),
        "mistral3",
        _SMALL_IMAGES | {"model_type": "pixtral", "head_dim": 8},
        tie_word_embeddings=False,
    ),
    "glm4": _llama("glm4", head_dim=20),
    "glm4_moe": _llama("glm4_moe", **_ROUTED, head_dim=20, use_qk_norm=True, attention_bias=True),
    "glm4_moe_lite": _case(_LATENT, "glm4_moe_lite"),
    "qwen3_next": _llama("qwen3_next", **_DELTA_EXPERTS),
    "qwen3_5": _wrapped(_llama("qwen3_5_text", **_DELTA), "qwen3_5", _QWEN_TOWER),
    "qwen3_5_moe": _wrapped(
        _llama("qwen3_5_moe_text", **_DELTA_EXPERTS), "qwen3_5_moe", _QWEN_TOWER
    ),
    "gemma4": _wrapped(
        _llama(
            "gemma4_text",
            **_GEMMA4 | {"layer_types": _ALTERNATING["layer_types"] * 2, "num_hidden_layers": 4},
            num_kv_shared_layers=2,
            use_double_wide_mlp=True,
            pad_token_id=1,
            hidden_size_per_layer_input=10,
            vocab_size_per_layer_input=VOCABULARY,
        ),
        "gemma4",
        _TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4},
    ),
    "gemma4_unified": _llama(
        "gemma4_unified_text", **_GEMMA4, attention_k_eq_v=True, num_global_key_value_heads=1
    ),
    "gpt_oss": _llama(
        "gpt_oss",
        **_ALTERNATING,
        head_dim=20,
        num_local_experts=5,
        num_experts_per_tok=2,
        swiglu_limit=1.0,
        rope_parameters=_YARN | {"truncate": False},
    ),
    "minimax_m2": _llama(
        "minimax_m2", head_dim=20, rotary_dim=10, num_local_experts=5, num_experts_per_tok=2
    ),
    "minimax_m3": _wrapped(
        _llama(
            "minimax_m3_vl_text",
            head_dim=20,
            rope_parameters=_rope(0.5),
            num_local_experts=5,
            num_experts_per_tok=2,
            dense_intermediate_size=60,
            shared_intermediate_size=52,
            swiglu_limit=1.0,
            mlp_layer_types=["dense", "sparse"],
            layer_types=["full_attention", "indexed_attention"],
            index_n_heads=2,
            index_head_dim=12,
            index_block_size=4,
            index_topk_blocks=3,
        ),
        "minimax_m3_vl",
        _TOWER,
        projector_hidden_size=16,
    ),
    "laguna": _llama(
        "laguna",
        **_ALTERNATING | _EXPERTS,
        head_dim=20,
        shared_expert_intermediate_size=52,
        num_attention_heads_per_layer=[8, 6],
        moe_routed_scaling_factor=1.5,
        moe_router_logit_softcapping=1.5,
        rope_parameters={"full_attention": _rope(0.5, **_YARN), "sliding_attention": _rope(1.0)},
    ),
    "muse_glimmer": _wrapped(
        _llama(
            "muse_glimmer_text",
            head_dim=20,
            sliding_window=6,
            final_logit_softcapping=2.0,
            output_multiplier=0.8,
            qk_scale_factor=1.7,
        ),
        "muse_glimmer",
        _TOWER,
        out_hidden_size=64,
        projector_hidden_size=16,
    ),
    "lfm2": _llama("lfm2", **_CONVOLVING, block_multiple_of=12, conv_bias=True),
    "lfm2_moe": _llama("lfm2_moe", **_CONVOLVING | _EXPERTS, num_dense_layers=1),
    "nemotron_h": _llama("nemotron_h", **_MAMBA),
    "glm5": _case(
        _LATENT,
        "glm_moe_dsa",
        **_INDEXER,
        num_hidden_layers=3,
        indexer_types=["full", "shared", "full"],
    ),
    "glm5_next": _wrapped(
        _case(
            _LATENT,
            "glm5_next_text",
            **_INDEXER,
            num_hidden_layers=3,
            layer_types=["linear_attention", "indexed_attention", "indexed_attention"],
            indexer_types=["full", "full", "shared"],
            mlp_layer_types=["dense", "sparse", "sparse"],
            qk_rope_head_dim=0,
            index_kpool=4,
            linear_num_heads=3,
            linear_head_dim=14,
            swiglu_limit=1.0,
        ),
        "glm5_next",
        _QWEN_TOWER | {"projection_intermediate_size": 16},
    ),
    "qwen4_exp": _wrapped(
        _llama(
            "qwen4_exp_text",
            **_DELTA_EXPERTS,
            hc_lowrank=11,
            output_gate_type="sigmoid",
            indexer_n_heads=18,
            indexer_kv_heads=1,
            indexer_head_dim=12,
            indexer_budget=12,
            indexer_compress_ratio=4,
            ple_layer_ids=[3],
            ple_embed_dim=30,
            heads_per_ngram=3,
            ngram_vocab_size_base=50,
            split_ngram_parts=4,
            eos_token_id=82,  # Among the tokens of the tests, where it cuts the n-grams.
        ),
        "qwen4_exp",
        _QWEN_TOWER,
    ),
    "deepseek_v4": Case(
        "deepseek_v4",
        _BASE
        | _ROUTED
        | _INDEXER
        | {
            "num_hidden_layers": 3,
            "layer_types": [
                "sliding_attention",
                "compressed_sparse_attention",
                "heavily_compressed_attention",
            ],
            "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8},
            "num_hash_layers": 1,
            "head_dim": 20,
            "qk_rope_head_dim": 10,
            "q_lora_rank": 22,
            "o_groups": 3,
            "o_lora_rank": 14,
            "sliding_window": 6,
            "index_topk": 5,
            "swiglu_limit": 1.0,
            "rms_norm_eps": 1e-3,
            "max_position_embeddings": CONTEXT,
            "rope_parameters": _YARN,
        },
    ),
}

VARIANT_CASES |= {
    "smolvlm": _wrapped(_llama(), "idefics3", _SMALL_IMAGES, pad_token_id=0),
    "gemma3-vision": _wrapped(
        _case(FAMILY_CASES["gemma3"], "gemma3_text", final_logit_softcapping=None),
        "gemma3",
        _SMALL_IMAGES,
        mm_tokens_per_image=4,
    ),
    "kimi_k25": _wrapped(
        FAMILY_CASES["deepseek_v3"],
        "kimi_k25",
        _TOWER,
        projection_hidden_size=16,
        tie_word_embeddings=False,
    ),
    "gemma4-experts": _llama(
        "gemma4_text",
        **_GEMMA4,
        hidden_size_per_layer_input=0,
        attention_k_eq_v=True,
        num_global_key_value_heads=1,
        enable_moe_block=True,
        num_experts=5,
        top_k_experts=2,
        moe_intermediate_size=44,
    ),
    "laguna-by-value": _case(FAMILY_CASES["laguna"], "laguna", gating="per-element"),
    "nemotron_h-latent": _llama(
        "nemotron_h", **_MAMBA, moe_latent_size=28, use_bias=True, mlp_bias=True
    ),
    # Heads of whole blocks, which hand their results straight to the next product.
    "qwen3_5-aligned": _llama(
        "qwen3_5_text", **_DELTA | {"linear_key_head_dim": 32, "linear_value_head_dim": 64}
    ),
}

_ENCODER = _BASE | {"intermediate_size": 100, "max_position_embeddings": CONTEXT}
ENCODER_CASES = {
    "bert": Case("bert", _ENCODER),
    "xlm-roberta": Case("xlm-roberta", _ENCODER | {"pad_token_id": 1, "type_vocab_size": 1}),
    "llama-both-ways": _llama(is_causal=False),
    "gemma3-both-ways": _case(
        FAMILY_CASES["gemma3"], "gemma3_text", use_bidirectional_attention=True
    ),
}

CASES = FAMILY_CASES | VARIANT_CASES
# Their rope depends on the sequence's length, so a prompt fed in pieces gives other logits.
LENGTH_DEPENDENT = ("llama-dynamic", "phi3-longrope", "qwen-long")
# Between them they have every operation.
_SAMPLE = (
    "llama", "gemma3", "gpt2", "bloom", "mixtral", "deepseek_v3", "gpt_oss", "qwen3_5_moe",
    "nemotron_h", "deepseek_v4", "qwen4_exp",
)  # fmt: skip


def sampled(names):
    """For a sweep that takes long: `make test` runs a sample, and `make test-slow` the rest."""
    return [pytest.param(name, marks=() if name in _SAMPLE else pytest.mark.slow) for name in names]
