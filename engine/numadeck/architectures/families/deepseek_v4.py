"""DeepSeek V4: four streams, one shared head with pooled keys, and some experts chosen by token."""

from dataclasses import replace
from typing import Any

from numadeck.architectures.config import Config, invalid_config, unsupported
from numadeck.architectures.families.deepseek_v3 import deepseek_experts
from numadeck.architectures.families.llama import NAMES, layers_of
from numadeck.architectures.family import Family
from numadeck.architectures.gguf.config import INDEXER_KEYS
from numadeck.architectures.gguf.file import GgufFile, Values
from numadeck.architectures.gguf.form import Gguf
from numadeck.architectures.names import ExpertNames, TensorNames
from numadeck.architectures.operations import Clamp
from numadeck.architectures.rope import Rope
from numadeck.architectures.rope_config import layer_rope_settings, partial_rope
from numadeck.architectures.spec import (
    AttentionSpec,
    DecoderSpec,
    IndexerSpec,
    LayerSpec,
    NormSpec,
    PoolingSpec,
    PredictionSpec,
    SharedHeadSpec,
    StreamsSpec,
)

# Each name as published, and then as transformers calls it.
STREAM_MODULES = {
    f"{branch}:stream_{part}": f"hc_{short}_{end}|{module}{end}"
    for branch, short, module in (
        ("attention", "attn", "attn_hc."),
        ("feed_forward", "ffn", "ffn_hc."),
        ("final", "head", "hc_head.hc_"),
    )
    for part, end in (("openings", "fn!"), ("scales", "scale"), ("biases", "base"))
}
_POOLING = {
    f"{memory}_{part}": f"{published}.{old}|{renamed}.{new}"
    for memory, published, renamed in (
        ("pooled", "attn.compressor", "self_attn.compressor"),
        ("index", "attn.indexer.compressor", "self_attn.compressor.indexer"),
    )
    for part, old, new in (
        ("key", "wkv", "kv_proj"),
        ("gate", "wgate", "gate_proj"),
        ("key_norm", "norm", "kv_norm"),
        ("places", "ape", "position_bias"),
    )
}
_NAMES = TensorNames(
    base="model.",
    layer="layers.{}.",
    head="head|lm_head",
    modules={
        **STREAM_MODULES,
        **_POOLING,
        "embedding": "embed|embed_tokens",
        "final_norm": "norm",
        "token_norm": "enorm",
        "state_in_norm": "hnorm",
        "token_joining": "e_proj",
        "state_joining": "h_proj",
        "guess_norm": "norm",
        "attention_norm": "attn_norm|input_layernorm",
        "query_latent": "attn.wq_a|self_attn.q_a_proj",
        "query_latent_norm": "attn.q_norm|self_attn.q_a_norm",
        "query": "attn.wq_b|self_attn.q_b_proj",
        "key": "attn.wkv|self_attn.kv_proj",
        "key_norm": "attn.kv_norm|attn.norm|self_attn.kv_norm",
        "sinks": "attn.attn_sink|self_attn.sinks",
        "output_latent": "attn.wo_a|self_attn.o_a_proj",
        "output": "attn.wo_b|self_attn.o_b_proj",
        "index_query": "attn.indexer.wq_b|self_attn.compressor.indexer.q_b_proj",
        "index_weights": "attn.indexer.weights_proj"
        "|self_attn.compressor.indexer.scorer.weights_proj",
        "feed_forward_norm": "ffn_norm|post_attention_layernorm",
        "router": "ffn.gate|mlp.gate",
        "selection_bias": "ffn.gate.bias|mlp.gate.e_score_correction_bias",
        "token_experts": "ffn.gate.tid2eid|mlp.gate.tid2eid",
        "shared_gate": "ffn.shared_experts.w1|mlp.shared_experts.gate_proj",
        "shared_up": "ffn.shared_experts.w3|mlp.shared_experts.up_proj",
        "shared_down": "ffn.shared_experts.w2|mlp.shared_experts.down_proj",
    },
    experts=(ExpertNames.spelled("ffn.experts.{}.w*.weight", "1", "3", "2"), *NAMES.experts),
)
_WINDOWED, _SPARSE, _HEAVY = (
    "sliding_attention",
    "compressed_sparse_attention",
    "heavily_compressed_attention",
)
_KINDS_BY_RATIO = {0: _WINDOWED, 4: _SPARSE, 128: _HEAVY}


def balanced_streams(config: Config) -> StreamsSpec:
    config = config.with_defaults(hc_mult=4, hc_sinkhorn_iters=20, hc_eps=1e-6)
    return StreamsSpec(
        config.size("hc_mult"),
        rounds=config.size("hc_sinkhorn_iters"),
        epsilon=config.number("hc_eps"),
    )


def _kinds(config: Config, count: int) -> list[str]:
    if kinds := config.kinds("layer_types", count, *_KINDS_BY_RATIO.values()):
        return kinds
    ratios = config.per_layer(int, "compress_ratios", count)
    if unknown := set(ratios or ()) - _KINDS_BY_RATIO.keys():
        raise unsupported(f"a compress ratio of {min(unknown)}")
    usual = (4 if at > 2 and at % 2 else 128 for at in range(count))
    return [_KINDS_BY_RATIO[ratio] for ratio in ratios or usual]


def _ropes(config: Config, width: int) -> tuple[Rope, Rope]:
    """For layers with only a window, and for those with pooled keys, which alone are scaled."""
    rotated = config.optional_size("qk_rope_head_dim") or width // 8
    share = config.optional_number("partial_rotary_factor") or rotated / width
    flat = config.optional(dict[str, Any], "rope_scaling", "rope_parameters") or {}
    scaling = {key: value for key, value in flat.items() if not isinstance(value, dict)}
    main = {"rope_theta": config.number("rope_theta"), "partial_rotary_factor": share}
    pooled = {"attention_factor": 1.0, **scaling, **main}
    pooled["rope_theta"] = config.number("compress_rope_theta")
    return (
        partial_rope(layer_rope_settings(config, "main", **main), width),
        partial_rope(layer_rope_settings(config, "compress", **pooled), width),
    )


def _attentions(config: Config) -> dict[str, AttentionSpec]:
    heads, width = config.size("num_attention_heads"), config.size("head_dim")
    shared = SharedHeadSpec(
        config.size("q_lora_rank"), config.size("o_groups"), config.size("o_lora_rank")
    )
    if heads * width % shared.output_groups:
        raise invalid_config(f"the heads cannot form {shared.output_groups} groups")
    main, scaled = _ropes(config, width)
    window = config.size("sliding_window")
    windowed = AttentionSpec(
        heads, 1, width, main, adjacent_pairs=True, window=window, sinks=True, shared_head=shared
    )
    rates = Config(config.optional(dict[str, Any], "compress_rates") or {})
    short = config.optional_size("compress_rate_csa") or rates.optional_size(_SPARSE) or 4
    long = config.optional_size("compress_rate_hca") or rates.optional_size(_HEAVY) or 128
    pooling = PoolingSpec(short, overlaps=True)
    indexer = IndexerSpec(
        config.size("index_n_heads"),
        config.size("index_head_dim"),
        config.size("index_topk"),
        NormSpec(config.number("rms_norm_eps")),
        is_weighted=True,
        pooling=pooling,
    )
    heavy = replace(windowed, rope=scaled, shared_head=replace(shared, pooling=PoolingSpec(long)))
    sparse = replace(heavy, shared_head=replace(shared, pooling=pooling), indexer=indexer)
    return {_WINDOWED: windowed, _SPARSE: sparse, _HEAVY: heavy}


def deepseek_v4(config: Config) -> DecoderSpec:
    config = config.with_defaults(
        vocab_size=129280,
        hidden_size=4096,
        num_hidden_layers=43,
        num_attention_heads=64,
        head_dim=512,
        max_position_embeddings=1048576,
        rms_norm_eps=1e-6,
        rope_theta=1e4,
        compress_rope_theta=1.6e5,
        q_lora_rank=1024,
        o_groups=8,
        o_lora_rank=1024,
        sliding_window=128,
        index_n_heads=64,
        index_head_dim=128,
        index_topk=512,
        moe_intermediate_size=2048,
        n_routed_experts=256,
        num_experts_per_tok=6,
        routed_scaling_factor=1.5,
        swiglu_limit=10.0,
        num_hash_layers=3,
        num_nextn_predict_layers=1,
    )
    # It has one shared expert, no groups, and weights that sum to 1, whatever the config says.
    fixed = config.with_values(n_shared_experts=1, norm_topk_prob=True, n_group=1, topk_group=1)
    experts = replace(
        deepseek_experts(fixed, "sqrtsoftplus"),
        clamp=Clamp(config.number("swiglu_limit")),
        outer_bias=config.flag("mlp_bias"),
    )
    count, attentions = config.size("num_hidden_layers"), _attentions(config)
    spec = DecoderSpec(
        hidden_size=config.size("hidden_size"),
        vocabulary=config.size("vocab_size"),
        max_context=config.size("max_position_embeddings"),
        norm=NormSpec(config.number("rms_norm_eps")),
        layers=tuple(LayerSpec(attentions[kind], experts) for kind in _kinds(config, count)),
        names=_NAMES,
        streams=balanced_streams(config),
        tied_head=config.flag("tie_word_embeddings"),
        spare_layers=config.optional_size("num_nextn_predict_layers") or 0,
        prediction=PredictionSpec(
            (LayerSpec(attentions[_WINDOWED], experts),), "mtp.", "{}.", keeps_streams=True
        ),
    )
    hashed = layers_of(config, "mlp_layer_types", "hash_moe", "moe")
    if hashed is None:
        hashed = list(range(min(count, config.optional_size("num_hash_layers") or 0)))
    return spec.with_experts(replace(experts, is_chosen_by_token=True), hashed)


def _from_gguf(file: GgufFile, config: Values) -> Values:
    return {
        "rope_theta": config["rope_parameters"]["rope_theta"],
        "mlp_layer_types": None,
        "compress_ratios": file.each(".attention.compress_ratios"),
    }


STREAM_KEYS = {
    "hc_mult": ".hyper_connection.count",
    "hc_sinkhorn_iters": ".hyper_connection.sinkhorn_iterations",
    "hc_eps": ".hyper_connection.epsilon",
    "swiglu_limit": ".swiglu_clamp_exp",
    "shared_swiglu_limit": ".swiglu_clamp_shexp",  # Converters write the same twice.
}
_GGUF_KEYS = (
    INDEXER_KEYS
    | STREAM_KEYS
    | {
        "index_topk": ".attention.indexer.top_k",
        "qk_rope_head_dim": ".rope.dimension_count",
        "q_lora_rank": ".attention.q_lora_rank",
        "o_groups": ".attention.output_group_count",
        "o_lora_rank": ".attention.output_lora_rank",
        "sliding_window": ".attention.sliding_window",
        "compress_rope_theta": ".attention.compress_rope_freq_base",
        "num_hash_layers": ".hash_layer_count",
    }
)


FAMILY = Family(
    "DeepseekV4",
    "deepseek_v4",
    ("DeepseekV4ForCausalLM",),
    deepseek_v4,
    gguf=(Gguf("deepseek4", _from_gguf, _GGUF_KEYS),),
)
