"""Qwen3-Next: gated delta nets in three layers of four, and a gate on the attention between."""

from dataclasses import replace

from numadeck.architectures.config import Config
from numadeck.architectures.families.llama import head_width, layers_of
from numadeck.architectures.families.qwen2_moe import qwen_with_experts
from numadeck.architectures.family import Family
from numadeck.architectures.gguf.file import GgufFile, Values
from numadeck.architectures.gguf.form import Gguf
from numadeck.architectures.names import STATE_QKV, TAPS, Packed
from numadeck.architectures.operations import Activation
from numadeck.architectures.rope_config import partial_rope, rope_settings
from numadeck.architectures.spec import DecoderSpec, GateSpec, PredictionSpec, RecurrenceSpec

_MODULES = {
    "state_gate": "linear_attn.in_proj_z",
    "state_strength": "linear_attn.in_proj_b",
    "state_step": "linear_attn.in_proj_a",
    "state_step_bias": "linear_attn.dt_bias",
    "state_rate": "linear_attn.A_log",
    "state_norm": "linear_attn.norm",
    "state_output": "linear_attn.out_proj",
    "joining": "fc",
    "token_norm": "pre_fc_norm_embedding",
    "state_in_norm": "pre_fc_norm_hidden",
    "guess_norm": "norm",
}


def recurrent_layers(config: Config) -> list[int]:
    others = ("full_attention", "indexed_attention")
    stated = layers_of(config, "layer_types", "linear_attention", *others)
    interval = config.optional_size("full_attention_interval") or 4
    usual = (at for at in range(config.size("num_hidden_layers")) if (at + 1) % interval)
    return list(usual) if stated is None else stated


def delta_net_decoder(config: Config, *packed: Packed, gate: Activation = "silu") -> DecoderSpec:
    config = config.with_defaults(
        hidden_size=2048,
        num_attention_heads=16,
        num_key_value_heads=2,
        head_dim=256,
        hidden_act="silu",
        max_position_embeddings=32768,
        partial_rotary_factor=0.25,
        linear_conv_kernel_dim=4,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
        linear_num_key_heads=16,
        linear_num_value_heads=32,
        moe_intermediate_size=512,
        shared_expert_intermediate_size=512,
        norm_topk_prob=True,
    )
    rope = partial_rope(rope_settings(config), head_width(config))
    spec = qwen_with_experts(config, config.optional_size("shared_expert_intermediate_size"), rope)
    spec = spec.with_attention(head_norms=True, gate=GateSpec())
    names = spec.names.renamed(**_MODULES).packing(
        Packed("self_attn.q_proj", ("query", "attention_gate"), config.size("num_attention_heads")),
        Packed("linear_attn.conv1d", TAPS),
        *packed,
    )
    delta_net = RecurrenceSpec(
        config.size("linear_num_value_heads"),
        config.size("linear_num_key_heads"),
        config.size("linear_key_head_dim"),
        config.size("linear_value_head_dim"),
        config.size("linear_conv_kernel_dim"),
        config.activation("hidden_act"),
        gate,
    )
    return replace(
        spec.with_layers(recurrent_layers(config), attention=None, recurrence=delta_net),
        norm=replace(spec.norm, stored_minus_one=True),
        names=names,
        prediction=PredictionSpec(spec.layers[-1:], "mtp."),
    )


def qwen3_next(config: Config) -> DecoderSpec:
    config = config.with_defaults(
        num_hidden_layers=48,
        intermediate_size=5632,
        num_experts=512,
        num_experts_per_tok=10,
        linear_num_key_heads=16,
    )
    groups = config.size("linear_num_key_heads")
    return delta_net_decoder(
        config,
        Packed("linear_attn.in_proj_qkvz", (*STATE_QKV, "state_gate"), groups),
        Packed("linear_attn.in_proj_ba", ("state_strength", "state_step"), groups),
    )


def delta_net_from_gguf(file: GgufFile, config: Values) -> Values:
    # The tensors show which layers are recurrent, and text turns all of rope's sections alike.
    for key in (
        ".attention.recurrent_layers",
        ".full_attention_interval",
        ".rope.dimension_sections",
    ):
        file.value(key)
    heads = file.require(".ssm.time_step_rank", int)
    return {
        "layer_types": file.kinds("ssm_a", "linear_attention", "full_attention"),
        "partial_rotary_factor": 1.0,
        "linear_conv_kernel_dim": file.require(".ssm.conv_kernel", int),
        "linear_key_head_dim": file.require(".ssm.state_size", int),
        "linear_num_key_heads": file.require(".ssm.group_count", int),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": file.require(".ssm.inner_size", int) // heads,
    }


def delta_net_packing(spec: DecoderSpec, file: GgufFile) -> DecoderSpec:
    """Files differ in how many of the projections they join."""
    heads = file.require(".attention.head_count", int)
    groups = file.require(".ssm.group_count", int)
    gated, steps = ("query", "attention_gate"), ("state_strength", "state_step")
    names = spec.names.packing(
        Packed("attn_qkv", (*gated, "key", "value"), is_usual=False, turns=heads),
        Packed("attn_q", gated, heads),
        Packed("attn_qkv_gate", (*STATE_QKV, "state_gate"), is_usual=False),
        Packed("ssm_in", (*STATE_QKV, "state_gate"), groups, is_usual=False),
        Packed("attn_qkv", STATE_QKV),
        Packed("ssm_beta_alpha", steps, is_usual=False),
        Packed("ssm_ba", steps, groups, is_usual=False),
        Packed("ssm_conv1d", TAPS),
    )
    return replace(spec, names=names)


FAMILY = Family(
    "Qwen3Next",
    "qwen3_next",
    ("Qwen3NextForCausalLM",),
    qwen3_next,
    gguf=(Gguf("qwen3next", delta_net_from_gguf, adapt=delta_net_packing),),
)
