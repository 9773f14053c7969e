"""Qwen3.5 to 3.8, dense or with experts: Qwen3-Next, packed another way."""

from numadeck.architectures.config import Config
from numadeck.architectures.families.qwen3_next import (
    delta_net_decoder,
    delta_net_from_gguf,
    delta_net_packing,
)
from numadeck.architectures.family import Family, Wrapper
from numadeck.architectures.gguf.form import Gguf
from numadeck.architectures.names import STATE_QKV, GgufHabits, Packed
from numadeck.architectures.operations import Activation
from numadeck.architectures.spec import DecoderSpec


def _decoder(config: Config, gate: Activation = "silu") -> DecoderSpec:
    config = config.with_defaults(vocab_size=248320)
    return delta_net_decoder(config, Packed("linear_attn.in_proj_qkv", STATE_QKV), gate=gate)


def qwen3_5(config: Config) -> DecoderSpec:
    config = config.with_defaults(
        hidden_size=4096, intermediate_size=12288, num_hidden_layers=32, num_key_value_heads=4
    )
    return _decoder(config)


def qwen3_5_moe(config: Config, gate: Activation = "silu") -> DecoderSpec:
    config = config.with_defaults(num_hidden_layers=40, num_experts=256, num_experts_per_tok=8)
    return _decoder(config.with_values(mlp_only_layers=None, decoder_sparse_step=1), gate)


TILED = GgufHabits(tiles_value_heads=True)


FAMILY = Family(
    "Qwen3_5",
    "qwen3_5_text",
    ("Qwen3_5ForCausalLM",),
    qwen3_5,
    other_stems=("Qwen3_5Text",),
    wrappers=(Wrapper("Qwen3_5", "qwen3_5"),),
    gguf=(Gguf("qwen35", delta_net_from_gguf, habits=TILED, adapt=delta_net_packing),),
)
EXPERTS = Family(
    "Qwen3_5Moe",
    "qwen3_5_moe_text",
    ("Qwen3_5MoeForCausalLM",),
    qwen3_5_moe,
    other_stems=("Qwen3_5MoeText",),
    wrappers=(Wrapper("Qwen3_5Moe", "qwen3_5_moe"),),
    gguf=(Gguf("qwen35moe", delta_net_from_gguf, habits=TILED, adapt=delta_net_packing),),
)
