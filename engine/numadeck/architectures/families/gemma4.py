"""Gemma 4: wide global heads, shared caches, experts beside the dense network, and an embedding
for each layer."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from numadeck.architectures.config import Config, invalid_config, unsupported
from numadeck.architectures.families.gemma3 import SANDWICH_NAMES, gemma_from_gguf, gemma_window
from numadeck.architectures.families.llama import sliding_layers
from numadeck.architectures.family import Family, Wrapper
from numadeck.architectures.gguf.file import GgufFile, Values
from numadeck.architectures.gguf.form import Gguf
from numadeck.architectures.names import ExpertNames
from numadeck.architectures.operations import Routing
from numadeck.architectures.rope_config import STORED_FACTORS, build_rope, layer_rope_settings
from numadeck.architectures.spec import (
    AttentionSpec,
    DecoderSpec,
    ExpertsSpec,
    FeedForwardSpec,
    LayerInputSpec,
    LayerSpec,
    NormSpec,
)

_NAMES = replace(
    SANDWICH_NAMES.renamed(
        layer_scale="layer_scalar",
        router="router.proj",
        router_scale="router.scale",
        expert_scales="router.per_expert_scale",
        dense_output_norm="post_feedforward_layernorm_1",
        experts_norm="pre_feedforward_layernorm_2",
        experts_output_norm="post_feedforward_layernorm_2",
        layer_inputs="embed_tokens_per_layer",
        layer_input="per_layer_model_projection",
        layer_input_norm="per_layer_projection_norm",
        layer_input_gate="per_layer_input_gate",
        layer_input_output="per_layer_projection",
        layer_input_output_norm="post_per_layer_input_norm",
    ),
    experts=(
        ExpertNames.spelled("experts.*_proj", "gate_up", "gate_up", "down"),
        ExpertNames.spelled("experts.{}.*_proj.weight"),
    ),
)
_LOCAL_ROPE = {"rope_theta": 1e4}
_GLOBAL_ROPE = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}


def _own_settings(config: Config, windowed: Collection[int]) -> dict[int, dict[str, Any]]:
    """What some layers have in place of the model's settings."""
    stated = config.optional(dict[str, dict[str, Any]], "per_layer_config")
    if stated is None:
        own: dict[str, Any] = {"head_dim": config.size("global_head_dim")}
        if config.flag("attention_k_eq_v") and config.optional_size("num_global_key_value_heads"):
            own["num_key_value_heads"] = config.size("num_global_key_value_heads")
        return {at: own for at in range(config.size("num_hidden_layers")) if at not in windowed}
    keys = {key for own in stated.values() for key in own} - {"head_dim", "num_key_value_heads"}
    if keys or not all(map(str.isdecimal, stated)):
        raise unsupported(f"settings that differ by layer ({', '.join(sorted(keys)):.200})")
    return {int(layer): own for layer, own in stated.items()}


def _attention(config: Config, is_windowed: bool) -> AttentionSpec:
    kind, usual = ("sliding", _LOCAL_ROPE) if is_windowed else ("full", _GLOBAL_ROPE)
    width, bias = config.size("head_dim"), config.flag("attention_bias")
    return AttentionSpec(
        config.size("num_attention_heads"),
        config.size("num_key_value_heads"),
        width,
        build_rope(layer_rope_settings(config, f"{kind}_attention", **usual), width),
        scale=1.0,
        window=gemma_window(config) if is_windowed else None,
        qkv_bias=bias,
        output_bias=bias,
        head_norms=True,
        norms_values=True,
        keys_are_values=config.flag("attention_k_eq_v") and not is_windowed,
    )


def _layers(config: Config) -> Iterator[LayerSpec]:
    count, activation = config.size("num_hidden_layers"), config.activation("hidden_activation")
    config.size("sliding_window")  # It is what tells the two kinds of cache apart.
    usual = (at for at in range(count) if (at + 1) % 6)
    windowed = set(sliding_layers(config, usual)) - {count - 1}
    own, experts = _own_settings(config, windowed), None
    if config.flag("enable_moe_block"):
        sizes = config.size("num_experts"), config.size("moe_intermediate_size")
        experts = ExpertsSpec(*sizes, activation, Routing(config.size("top_k_experts")))
    keepers, first_sharing = [], count - (config.optional_size("num_kv_shared_layers") or 0)
    for at in range(count):
        attention = _attention(config.with_values(**own.get(at, {})), at in windowed)
        width = config.size("intermediate_size")
        if at < first_sharing:
            keepers.append(attention)
        elif attention not in keepers:
            raise invalid_config(
                f"layer {at} has no earlier layer of its kind to share a cache with"
            )
        else:
            attention = replace(attention, borrows_cache=True)
            width *= 2 if config.flag("use_double_wide_mlp") else 1
        yield LayerSpec(attention, FeedForwardSpec(width, activation), beside=experts)


def gemma4(config: Config) -> DecoderSpec:
    config = config.with_defaults(
        vocab_size=262144,
        hidden_size=2304,
        intermediate_size=9216,
        num_hidden_layers=30,
        num_attention_heads=8,
        num_key_value_heads=4,
        head_dim=256,
        global_head_dim=512,
        hidden_activation="gelu_pytorch_tanh",
        max_position_embeddings=131072,
        rms_norm_eps=1e-6,
        tie_word_embeddings=True,
        sliding_window=512,
        vocab_size_per_layer_input=262144,
        hidden_size_per_layer_input=256,
    )
    hidden, layer_input = config.size("hidden_size"), None
    if width := config.optional_size("hidden_size_per_layer_input"):
        rows = config.size("vocab_size_per_layer_input")
        if rows < config.size("vocab_size"):
            raise invalid_config("vocab_size_per_layer_input is smaller than vocab_size")
        layer_input = LayerInputSpec(width, rows, config.activation("hidden_activation"))
    return DecoderSpec(
        hidden_size=hidden,
        vocabulary=config.size("vocab_size"),
        max_context=config.size("max_position_embeddings"),
        norm=NormSpec(config.number("rms_norm_eps")),
        layers=tuple(_layers(config)),
        names=_NAMES,
        wiring="sandwich",
        embedding_scale=hidden**0.5,
        layer_input=layer_input,
        scales_layers=True,
        tied_head=config.flag("tie_word_embeddings"),
        logit_softcap=config.optional_number("final_logit_softcapping"),
    )


def gemma4_unified(config: Config) -> DecoderSpec:
    config = config.with_defaults(max_position_embeddings=262144, sliding_window=1024)
    return gemma4(config.with_values(hidden_size_per_layer_input=0, enable_moe_block=False))


def _from_gguf(file: GgufFile, config: Values) -> Values:
    own = gemma_from_gguf(file, config)
    own["rope_parameters"]["full_attention"] |= {STORED_FACTORS: config.get(STORED_FACTORS)}
    full = [at for at, kind in enumerate(own["layer_types"]) if kind == "full_attention"]
    kv_heads = file.each(".attention.head_count_kv") or file.each(".attention.head_count")
    local = file.require(".attention.key_length_swa", int)
    file.get(".rope.dimension_count_swa", int)  # The converter repeats that width.
    return own | {
        STORED_FACTORS: None,
        "head_dim": local,
        "per_layer_config": {
            str(at): {
                "head_dim": config["head_dim"] if at in full else local,
                "num_key_value_heads": count,
            }
            for at, count in enumerate(kv_heads)
        },
        "attention_k_eq_v": bool(full)
        and not any(file.has(each, full[0]) for each in ("attn_v", "attn_qkv")),
        "num_kv_shared_layers": file.get(".attention.shared_kv_layers", int),
        "use_double_wide_mlp": len(set(file.each(".feed_forward_length"))) > 1,
        "hidden_size_per_layer_input": file.get(".embedding_length_per_layer_input", int),
        "vocab_size_per_layer_input": config["vocab_size"],
        "enable_moe_block": "num_experts" in config,
        "top_k_experts": config.get("num_experts_per_tok"),
    }


_GGUF_MODULES = {
    "layer_scale": "layer_output_scale.weight",
    "router_scale": "ffn_gate_inp.scale",
    "expert_scales": "ffn_down_exps.scale",
    "dense_output_norm": "post_ffw_norm_1",
    "experts_norm": "pre_ffw_norm_2",
    "experts_output_norm": "post_ffw_norm_2",
    "layer_inputs": "per_layer_token_embd",
    "layer_input": "per_layer_model_proj",
    "layer_input_norm": "per_layer_proj_norm",
    "layer_input_gate": "inp_gate",
    "layer_input_output": "proj",
    "layer_input_output_norm": "post_norm",
}


FAMILY = Family(
    "Gemma4",
    "gemma4_text",
    ("Gemma4ForCausalLM",),
    gemma4,
    other_stems=("Gemma4Text",),
    wrappers=(Wrapper("Gemma4", "gemma4", is_tied=True),),
    gguf=(Gguf("gemma4", _from_gguf, modules=_GGUF_MODULES),),
)
UNIFIED = Family(
    "Gemma4Unified",
    "gemma4_unified_text",
    ("Gemma4UnifiedForCausalLM",),
    gemma4_unified,
    other_stems=("Gemma4UnifiedText",),
    wrappers=(Wrapper("Gemma4Unified", "gemma4_unified", is_tied=True),),
)
