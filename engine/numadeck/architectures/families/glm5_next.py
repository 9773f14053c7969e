"""GLM-5.3-Flash: four streams, delta nets that decay by channel, and GLM-5's attention with
pooled indexer keys and no rope."""

from dataclasses import replace
from typing import Any

from numadeck.architectures.config import Config
from numadeck.architectures.families.deepseek_v3 import latent_decoder
from numadeck.architectures.families.deepseek_v4 import (
    STREAM_KEYS,
    STREAM_MODULES,
    balanced_streams,
)
from numadeck.architectures.families.glm5 import (
    GLM_INDEXER_KEYS,
    INDEXER_MODULES,
    glm_indexer,
    indexed_from_gguf,
    with_glm5_defaults,
    with_indexer,
)
from numadeck.architectures.families.qwen3_next import recurrent_layers
from numadeck.architectures.families.qwen4_exp import pooled_count
from numadeck.architectures.family import Family, Wrapper
from numadeck.architectures.gguf.file import GgufFile, Values
from numadeck.architectures.gguf.form import Gguf
from numadeck.architectures.names import QKV, STATE_QKV, TAPS, Packed
from numadeck.architectures.operations import Clamp
from numadeck.architectures.spec import DecoderSpec, NormSpec, PoolingSpec, RecurrenceSpec

_MODULES = {
    **INDEXER_MODULES,
    **STREAM_MODULES,
    "index_gate": "self_attn.indexer.index_kpool_compress_gate!",
    "index_places": "self_attn.indexer.index_kpool_compress_ape",
    **{f"state_{part}": f"self_attn.{part[0]}_proj" for part in QKV},
    **{f"{part}_taps": f"self_attn.{part[0]}_conv1d" for part in QKV},
    "state_strength": "self_attn.b_proj",
    "state_step_latent": "self_attn.f_a_proj|self_attn.forget_gate.f_a_proj",
    "state_step": "self_attn.f_b_proj|self_attn.forget_gate.f_b_proj",
    "state_step_bias": "self_attn.dt_bias|self_attn.forget_gate.dt_bias",
    "state_rate": "self_attn.A_log|self_attn.forget_gate.A_log",
    "state_gate_latent": "self_attn.g_a_proj",
    "state_gate": "self_attn.g_b_proj",
    "state_norm": "self_attn.o_norm",
    "state_output": "self_attn.o_proj",
}


def _delta_net(config: Config) -> RecurrenceSpec:
    older = Config(config.optional(dict[str, Any], "linear_attn_config") or {})
    heads = older.optional_size("num_heads") or config.size("linear_num_heads")
    width = older.optional_size("head_dim") or config.size("linear_head_dim")
    older = older.with_defaults(
        gate_lower_bound=config.optional(float, "linear_lower_bound"), safe_gate=bool(older.values)
    )
    floor = older.optional(float, "gate_lower_bound")
    return RecurrenceSpec(
        heads,
        heads,
        width,
        width,
        older.optional_size("short_conv_kernel_size") or config.size("linear_conv_kernel_dim"),
        config.activation("hidden_act"),
        gate_activation="sigmoid",
        rank=width,
        floor=-5.0 if floor is None and older.flag("safe_gate") else floor,
    )


def glm5_next(config: Config) -> DecoderSpec:
    config = config.with_defaults(
        hidden_size=4096,
        num_hidden_layers=45,
        max_position_embeddings=1048576,
        hidden_act="silu",
        q_lora_rank=1536,
        qk_rope_head_dim=0,
        qk_nope_head_dim=256,
        n_routed_experts=288,
        swiglu_limit=10.0,
        linear_head_dim=128,
        linear_num_heads=64,
        linear_conv_kernel_dim=4,
        linear_lower_bound=-5.0,
        index_kpool=16,
        index_kpool_always_select_tail=True,
    )
    config = with_glm5_defaults(config)
    config.refuse("qk_rope_head_dim", "rope in GLM-5.3-Flash")
    spec = latent_decoder(config, 3, NormSpec(config.number("rms_norm_eps")))
    spec = spec.with_clamp(Clamp(config.number("swiglu_limit")))
    spec = spec.with_layers(recurrent_layers(config), attention=None, recurrence=_delta_net(config))
    names = spec.names.renamed(**_MODULES).packing(Packed("self_attn.conv1d", TAPS, is_usual=False))
    spec = replace(
        spec, names=names, streams=replace(balanced_streams(config), ends_with_mean=True)
    )
    pooling = PoolingSpec(config.size("index_kpool"), norms_first=True)
    indexer = replace(
        glm_indexer(config),
        count=pooled_count(config, "index_topk", pooling),
        pooling=pooling,
        adds_tail=config.flag("index_kpool_always_select_tail"),
    )
    return with_indexer(spec, config, indexer)


def _from_gguf(file: GgufFile, config: Values) -> Values:
    return indexed_from_gguf(file, config) | {
        "layer_types": file.kinds("ssm_a", "linear_attention", "indexed_attention"),
        "linear_num_heads": config["num_attention_heads"],
        "linear_lower_bound": file.value(".kda.gate_lower_bound"),
    }


_GGUF_KEYS = (
    GLM_INDEXER_KEYS
    | STREAM_KEYS
    | {
        "linear_conv_kernel_dim": ".ssm.conv_kernel",
        "linear_head_dim": ".kda.head_dim",
        "index_kpool": ".attention.indexer.kpool",
        "index_kpool_always_select_tail": ".attention.indexer.kpool_select_tail",
    }
)
_GGUF_MODULES = {
    **{f"state_{part}": f"attn_{part[0]}" for part in QKV},
    **{f"{part}_taps": f"ssm_conv1d_{part[0]}" for part in QKV},
    "state_step_latent": "ssm_f_a",
    "state_step": "ssm_f_b",
    "state_gate_latent": "ssm_g_a",
    "state_gate": "ssm_g_b",
    "state_output": "attn_output",
}


def _packed(spec: DecoderSpec, file: GgufFile) -> DecoderSpec:
    return replace(spec, names=spec.names.packing(Packed("attn_qkv", STATE_QKV, is_usual=False)))


FAMILY = Family(
    "Glm5Next",
    "glm5_next_text",
    ("Glm5NextForCausalLM",),
    glm5_next,
    other_stems=("Glm5NextText",),
    wrappers=(Wrapper("Glm5Next", "glm5_next"),),
    gguf=tuple(
        Gguf(name, _from_gguf, _GGUF_KEYS, modules=_GGUF_MODULES, adapt=_packed)
        for name in ("glm5-next", "glm5next")
    ),
)
