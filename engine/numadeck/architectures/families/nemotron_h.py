"""Nemotron-H and Nemotron 3: each layer is one of Mamba-2, attention without rope, a plain
network, or ungated experts."""

import math
from dataclasses import replace

from numadeck.architectures.config import Config, unsupported
from numadeck.architectures.families.deepseek_v3 import deepseek_experts
from numadeck.architectures.families.llama import head_width
from numadeck.architectures.family import Family
from numadeck.architectures.gguf.file import GgufFile, Values
from numadeck.architectures.gguf.form import Gguf
from numadeck.architectures.names import MAMBA, MAMBA_TAPS, QKV, ExpertNames, Packed, TensorNames
from numadeck.architectures.spec import (
    AttentionSpec,
    DecoderSpec,
    FeedForwardSpec,
    LayerSpec,
    NormSpec,
    PredictionSpec,
    RecurrenceSpec,
)
from numadeck.checkpoints.text.options import as_list

_NAMES = TensorNames(
    base="backbone.",
    layer="layers.{}.",
    head="lm_head",
    modules={
        "embedding": "embeddings|embedding",
        "final_norm": "norm_f",
        "attention_norm": "norm",
        "feed_forward_norm": "norm",
        **{part: f"mixer.{part[0]}_proj" for part in (*QKV, "output")},
        "state_step_bias": "mixer.dt_bias",
        "state_rate": "mixer.A_log",
        "state_skip": "mixer.D",
        "state_norm": "mixer.norm",
        "state_output": "mixer.out_proj",
        "up": "mixer.up_proj",
        "down": "mixer.down_proj",
        "router": "mixer.gate",
        "selection_bias": "mixer.gate.e_score_correction_bias",
        "experts_input": "mixer.fc1_latent_proj",
        "experts_output": "mixer.fc2_latent_proj",
        "shared_up": "mixer.shared_experts.up_proj",
        "shared_down": "mixer.shared_experts.down_proj",
        "joining": "eh_proj",
        "token_norm": "enorm",
        "state_in_norm": "hnorm",
        "guess_norm": "final_layernorm",
    },
    packed=(Packed("mixer.in_proj", MAMBA), Packed("mixer.conv1d", MAMBA_TAPS)),
    experts=(
        ExpertNames.spelled("mixer.experts.{}.*_proj.weight"),
        ExpertNames.spelled("mixer.experts.*_proj"),
    ),
    other_bases=("model.",),
)
_MARKS = {
    "linear_attention": "M", "mamba": "M", "full_attention": "*", "attention": "*", "moe": "E",
    "mlp": "-",
}  # fmt: skip


def _mamba(config: Config) -> RecurrenceSpec:
    limits = config.values.get("mamba_dt_limit", config.values.get("time_step_limit"))
    # transformers writes infinity as an object, which JSON can hold.
    plain = [each.get("__float__") if isinstance(each, dict) else each for each in as_list(limits)]
    steps = Config({"time_step_limit": plain or None}).optional(
        tuple[float, float], "time_step_limit"
    )
    return RecurrenceSpec(
        config.size("mamba_num_heads"),
        config.size("mamba_n_groups", "n_groups"),
        config.size("ssm_state_size"),
        config.size("mamba_head_dim"),
        config.size("mamba_d_conv", "conv_kernel"),
        config.activation("mamba_hidden_act"),
        is_mamba=True,
        bias=config.flag("use_bias"),
        convolution_bias=config.flag("mamba_conv_bias", "use_conv_bias"),
        step_range=steps or (0.0, math.inf),
    )


def _layer(config: Config, mark: str) -> LayerSpec:
    activation, bias = config.activation("mlp_hidden_act"), config.flag("mlp_bias")
    if mark == "M":
        return LayerSpec(None, None, _mamba(config))
    if mark == "*":
        heads = config.size("num_attention_heads")
        kv_heads = config.optional_size("num_key_value_heads") or heads
        return LayerSpec(AttentionSpec(heads, kv_heads, head_width(config)), None)
    if mark == "-":
        width = config.size("intermediate_size")
        return LayerSpec(None, FeedForwardSpec(width, activation, gated=False, bias=bias))
    experts = replace(
        deepseek_experts(config),
        activation=activation,
        gated=False,
        outer_bias=bias,
        shared_width=config.optional_size("moe_shared_expert_intermediate_size"),
        narrow_width=config.optional_size("moe_latent_size"),
    )
    return LayerSpec(None, experts)


def _layers(config: Config, prefix: str, usual: str) -> tuple[LayerSpec, ...]:
    kinds = config.optional(list[str], f"{prefix}layers_block_type", f"{prefix}layer_types")
    pattern = config.optional(str, f"{prefix}hybrid_override_pattern") or usual
    marks = [_MARKS.get(kind, kind) for kind in kinds or pattern]
    Config({"num_hidden_layers": len(marks)}).size("num_hidden_layers")
    if unknown := set(marks) - set(_MARKS.values()):
        raise unsupported(f"layers of type {', '.join(sorted(unknown)):.200}")
    return tuple(_layer(config, mark) for mark in marks)


def nemotron_h(config: Config) -> DecoderSpec:
    config = config.with_defaults(
        vocab_size=131072,
        hidden_size=4096,
        intermediate_size=21504,
        num_attention_heads=32,
        num_key_value_heads=8,
        head_dim=128,
        max_position_embeddings=4096,
        layer_norm_epsilon=1e-5,
        mlp_hidden_act="relu2",
        ssm_state_size=128,
        mamba_num_heads=128,
        mamba_head_dim=64,
        mamba_hidden_act="silu",
        n_groups=8,
        conv_kernel=4,
        use_conv_bias=True,
        n_routed_experts=8,
        num_experts_per_tok=2,
        moe_intermediate_size=7688,
        moe_shared_expert_intermediate_size=7688,
    )
    prediction = None
    if spare := config.optional_size("num_nextn_predict_layers"):
        prediction = PredictionSpec(_layers(config, "mtp_", "*E"), "mtp.")
    return DecoderSpec(
        hidden_size=config.size("hidden_size"),
        vocabulary=config.size("vocab_size"),
        max_context=config.size("max_position_embeddings"),
        norm=NormSpec(config.number("layer_norm_epsilon")),
        layers=_layers(config, "", "ME*-"),
        names=_NAMES,
        tied_head=config.flag("tie_word_embeddings"),
        spare_layers=spare or 0,
        prediction=prediction,
    )


def _from_gguf(file: GgufFile, config: Values) -> Values:
    marks = {"ssm_a": "M", "attn_output": "*", "ffn_gate_inp": "E"}
    pattern = (
        next((marks[stem] for stem in marks if file.has(stem, at)), "-") for at in file.layers
    )
    heads, dense = file.require(".ssm.time_step_rank", int), file.shape("ffn_down")
    return {
        "hybrid_override_pattern": "".join(pattern),
        "intermediate_size": dense and dense[-1],
        "mamba_num_heads": heads,
        "mamba_head_dim": file.require(".ssm.inner_size", int) // heads,
        "moe_shared_expert_intermediate_size": config.get("shared_expert_intermediate_size"),
    }


def _packed(spec: DecoderSpec, file: GgufFile) -> DecoderSpec:
    """The two layers that guess a further token are stored as one."""
    names = spec.names.packing(Packed("ssm_in", MAMBA), Packed("ssm_conv1d", MAMBA_TAPS))
    if prediction := spec.prediction:
        attending, routing = prediction.layers
        prediction = replace(
            prediction, layers=(replace(attending, feed_forward=routing.feed_forward),)
        )
    return replace(spec, names=names, prediction=prediction)


_GGUF_KEYS = {
    "conv_kernel": ".ssm.conv_kernel",
    "ssm_state_size": ".ssm.state_size",
    "n_groups": ".ssm.group_count",
    "moe_latent_size": ".moe_latent_size",
}
_GGUF_MODULES = {"feed_forward_norm": "post_attention_norm|attn_norm"}


FAMILY = Family(
    "NemotronH",
    "nemotron_h",
    ("NemotronHForCausalLM",),
    nemotron_h,
    ships_code=True,
    gguf=tuple(
        Gguf(name, _from_gguf, _GGUF_KEYS, modules=_GGUF_MODULES, adapt=_packed)
        for name in ("nemotron_h", "nemotron_h_moe")
    ),
)
