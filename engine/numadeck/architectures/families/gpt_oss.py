"""gpt-oss: attention sinks, clamped experts with biases, and a window in every other layer."""

from dataclasses import replace

from numadeck.architectures.config import Config
from numadeck.architectures.families.llama import NAMES, llama, sliding_layers
from numadeck.architectures.families.mixtral import mixtral_experts
from numadeck.architectures.family import Family
from numadeck.architectures.gguf.config import window
from numadeck.architectures.gguf.file import GgufFile, Values
from numadeck.architectures.gguf.form import Gguf
from numadeck.architectures.names import ExpertNames
from numadeck.architectures.operations import Clamp
from numadeck.architectures.spec import DecoderSpec

_FUSED = ("gate_up", "gate_up", "down")
_NAMES = replace(
    NAMES.renamed(router="mlp.router", sinks="self_attn.sinks"),
    experts=(
        replace(
            ExpertNames.spelled("mlp.experts.*_proj", *_FUSED), alternate=True, transposed=True
        ),
        replace(ExpertNames.spelled("mlp.experts.*_proj_blocks", *_FUSED), alternate=True),
    ),
)
_ROPE = {
    "rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096
}  # fmt: skip


def shifted_clamp(config: Config) -> Clamp:
    config = config.with_defaults(swiglu_limit=7.0, swiglu_alpha=1.702)
    return Clamp(config.number("swiglu_limit"), config.number("swiglu_alpha"), offset=1.0)


def gpt_oss(config: Config) -> DecoderSpec:
    config = config.with_defaults(
        vocab_size=201088,
        hidden_size=2880,
        intermediate_size=2880,
        num_hidden_layers=36,
        num_attention_heads=64,
        num_key_value_heads=8,
        head_dim=64,
        max_position_embeddings=131072,
        rms_norm_eps=1e-5,
        attention_bias=True,
        sliding_window=128,
        rope_theta=150000.0,
        rope_parameters=_ROPE,
        num_local_experts=128,
        num_experts_per_tok=4,
    ).with_values(hidden_act="silu")
    experts = replace(mixtral_experts(config), bias=True, clamp=shifted_clamp(config))
    spec = llama(config).with_experts(experts).with_attention(sinks=True)
    windowed = sliding_layers(config, range(0, len(spec.layers), 2))
    spec = spec.with_attention(windowed, window=config.optional_size("sliding_window"))
    return replace(spec, names=_NAMES)


def _from_gguf(file: GgufFile, config: Values) -> Values:
    return window(file, 2) | {
        "intermediate_size": config.get("moe_intermediate_size"),
        "rope_parameters": {"truncate": False} | config["rope_parameters"],
    }


FAMILY = Family(
    "GptOss", "gpt_oss", ("GptOssForCausalLM",), gpt_oss, gguf=(Gguf("gpt-oss", _from_gguf),)
)
