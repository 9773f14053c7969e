"""Laguna: gated attention whose heads and rope differ by layer, and sigmoid experts."""

from dataclasses import replace

from numadeck.architectures.config import Config
from numadeck.architectures.families.llama import (
    NAMES,
    head_width,
    llama,
    sliding_layers,
    sparse_layers,
)
from numadeck.architectures.family import Family
from numadeck.architectures.gguf.config import rotary_share, window
from numadeck.architectures.gguf.file import GgufFile, Values
from numadeck.architectures.gguf.form import Gguf
from numadeck.architectures.names import GATE_UP
from numadeck.architectures.operations import Routing
from numadeck.architectures.rope_config import layer_rope_settings, partial_rope
from numadeck.architectures.spec import DecoderSpec, ExpertsSpec, GateSpec

_NAMES = NAMES.renamed(
    attention_gate="self_attn.g_proj",
    selection_bias="mlp.experts.e_score_correction_bias|mlp.gate.e_score_correction_bias",
    **{
        f"shared_{part}": f"mlp.shared_expert.{part}_proj|mlp.shared_experts.{part}_proj"
        for part in (*GATE_UP, "down")
    },
)


def _experts(config: Config) -> ExpertsSpec:
    config.refuse("moe_apply_router_weight_on_input", "expert weights on the inputs")
    softcap = config.optional_number("moe_router_logit_softcapping")
    return ExpertsSpec(
        config.size("num_experts"),
        config.size("moe_intermediate_size"),
        config.activation("hidden_act"),
        Routing(config.size("num_experts_per_tok"), "sigmoid", softcap=softcap),
        has_selection_bias=True,
        scale=config.optional_number("moe_routed_scaling_factor") or 1.0,
        shared_width=config.optional_size("shared_expert_intermediate_size"),
    )


def laguna(config: Config) -> DecoderSpec:
    config = config.with_defaults(
        vocab_size=100352,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=40,
        num_attention_heads=48,
        num_key_value_heads=8,
        head_dim=128,
        hidden_act="silu",
        max_position_embeddings=131072,
        sliding_window=512,
        moe_intermediate_size=512,
        shared_expert_intermediate_size=512,
        num_experts=256,
        num_experts_per_tok=8,
    )
    width = head_width(config)
    full = layer_rope_settings(config, "full_attention", rope_theta=5e5, partial_rotary_factor=0.5)
    local = layer_rope_settings(config, "sliding_attention", rope_theta=1e4)
    gate = GateSpec("softplus", is_per_head=config.values.get("gating", True) in (True, "per-head"))
    spec = llama(config, partial_rope(full, width)).with_attention(head_norms=True, gate=gate)
    spec = spec.with_attention(
        sliding_layers(config, ()),
        rope=partial_rope(local, width),
        window=config.optional_size("sliding_window"),
    )
    heads = config.per_layer(int, "num_attention_heads_per_layer", len(spec.layers)) or []
    for count in set(heads):
        layers = [at for at, own in enumerate(heads) if own == count]
        checked = Config({"num_attention_heads": count}).size("num_attention_heads")
        spec = spec.with_attention(layers, heads=checked)
    return replace(spec.with_experts(_experts(config), sparse_layers(config, 1)), names=_NAMES)


def _from_gguf(file: GgufFile, config: Values) -> Values:
    heads, gate = file.each(".attention.head_count"), file.shape("attn_gate")
    local = {
        "rope_theta": file.get(".rope.freq_base_swa", float)
        or config["rope_parameters"]["rope_theta"],
        "partial_rotary_factor": rotary_share(
            file.get(".rope.dimension_count_swa", int), config["head_dim"]
        ),
    }
    return window(file, 4, starts_full=True) | {
        "rope_parameters": {
            "full_attention": config["rope_parameters"],
            "sliding_attention": local,
        },
        "num_attention_heads_per_layer": heads,
        "gating": "per-head" if gate and gate[0] in heads else "per-element",
        "moe_routed_scaling_factor": config.get("routed_scaling_factor"),
    }


FAMILY = Family(
    "Laguna",
    "laguna",
    ("LagunaForCausalLM",),
    laguna,
    ships_code=True,
    gguf=(Gguf("laguna", _from_gguf),),
)
