"""The part of a transformers config that GGUF states alike for all families."""

import math

from numadeck.architectures.gguf.file import GgufFile, Values
from numadeck.architectures.rope_config import STORED_FACTORS

YARN_OPTIONS = {
    "attention_factor": ".rope.scaling.yarn_attn_factor",
    "beta_fast": ".rope.scaling.yarn_beta_fast",
    "beta_slow": ".rope.scaling.yarn_beta_slow",
    "truncate": ".rope.scaling.yarn_truncate",
}
INDEXER_KEYS = {
    "index_n_heads": ".attention.indexer.head_count",
    "index_head_dim": ".attention.indexer.key_length",
}
_EPSILONS = (
    "rms_norm_eps",
    "layer_norm_epsilon",
    "layer_norm_eps",
    "layernorm_epsilon",
    "norm_eps",
)


def common_config(file: GgufFile) -> Values:
    """A setting has every spelling that a family knows it by."""
    width = file.require(".embedding_length", int)
    heads = max(file.each(".attention.head_count"), default=0) or file.require(
        ".attention.head_count", int
    )
    head_width = file.get(".attention.key_length", int) or width // heads
    epsilon = file.get(".attention.layer_norm_rms_epsilon", float)
    rotated = file.get(".rope.dimension_count", int)
    config = {
        "vocab_size": file.rows("token_embd.weight"),
        "hidden_size": width,
        "intermediate_size": min(filter(None, file.each(".feed_forward_length")), default=None),
        "num_hidden_layers": len(file.layers),
        "num_nextn_predict_layers": file.spare_layers,
        "num_attention_heads": heads,
        "num_key_value_heads": max(file.each(".attention.head_count_kv"), default=0) or heads,
        "head_dim": head_width,
        "max_position_embeddings": file.require(".context_length", int),
        **dict.fromkeys(_EPSILONS, epsilon or file.require(".attention.layer_norm_epsilon", float)),
        "hidden_act": file.get(".hidden_activation", str),
        "is_causal": file.get(".attention.causal", bool),
        "rope_parameters": rope(file, rotated, head_width),
        STORED_FACTORS: file.factors("rope_freqs.weight"),
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "attention_bias": file.has("attn_output.bias") or None,
        "mlp_bias": file.has("ffn_down.bias") or None,
    }
    if file.get(".expert_count", int):
        config |= _experts(file)
    return {key: value for key, value in config.items() if value is not None}


def rope(file: GgufFile, rotated: int | None, head_width: int) -> Values:
    factor = file.get(".rope.scaling.factor", float) or file.get(".rope.scale_linear", float)
    kind = file.get(".rope.scaling.type", str) or ("linear" if factor else "none")
    values: Values = {
        "rope_type": "default" if kind == "none" else kind,
        "rope_theta": file.get(".rope.freq_base", float) or 10_000.0,
        "factor": None if kind == "none" else factor,
        "partial_rotary_factor": rotary_share(rotated, head_width),
        "original_max_position_embeddings": file.get(".rope.scaling.original_context_length", int)
        or None,
    }
    options = file.copied(YARN_OPTIONS)
    if kind == "yarn":
        values |= options
        if ratio := file.get(".rope.scaling.attn_factor", float):  # The one that llama.cpp reads.
            values["attention_factor"] = ratio * (1 + 0.1 * math.log(max(factor or 1, 1)))
    return {key: value for key, value in values.items() if value is not None}


def rotary_share(rotated: int | None, head_width: int) -> float | None:
    """A little more, so that multiplying it again and rounding down gives the same."""
    return (rotated + 0.25) / head_width if rotated and head_width > rotated else None


def window(file: GgufFile, period: int = 0, *, starts_full: bool = False) -> Values:
    """Unless the file says otherwise, one layer in each `period` sees everything."""
    size = file.get(".attention.sliding_window", int)
    kinds = ("full_attention", "sliding_attention")
    stated = file.value(".attention.sliding_window_pattern")
    if isinstance(stated, list):
        slides = [bool(each) for each in file.each(".attention.sliding_window_pattern")]
    else:
        period = file.get(".attention.sliding_window_pattern", int) or period
        slides = [not period or bool((at + (not starts_full)) % period) for at in file.layers]
    return {
        "sliding_window": size or None,
        "use_sliding_window": bool(size),
        "layer_types": [kinds[bool(size) and each] for each in slides],
    }


def _experts(file: GgufFile) -> Values:
    count, kinds = file.require(".expert_count", int), file.kinds("ffn_gate_inp", "sparse", "dense")
    routed, shared = file.shape(r"ffn_down(_exps|\.0)"), file.shape("ffn_down_shexp")
    width, shared_width = routed[-1] if routed else None, shared[-1] if shared else 0
    return {
        **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), count),
        "num_experts_per_tok": file.require(".expert_used_count", int),
        "moe_intermediate_size": width,
        "shared_expert_intermediate_size": shared_width,
        "n_shared_experts": shared_width // (width or 1),
        "mlp_layer_types": kinds,
        "mlp_only_layers": [at for at, kind in enumerate(kinds) if kind == "dense"],
        "routed_scaling_factor": file.get(".expert_weights_scale", float) or 1.0,
        "norm_topk_prob": file.get(".expert_weights_norm", bool),
        "n_group": file.get(".expert_group_count", int) or 1,
        "topk_group": file.get(".expert_group_used_count", int) or 1,
    }
