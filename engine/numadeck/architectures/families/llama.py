"""Llama, the decoder that most other families build on."""

from collections.abc import Iterable

from numadeck.architectures.config import Config, invalid_config, unsupported
from numadeck.architectures.family import TRANSPOSED, Family
from numadeck.architectures.names import GATE_UP, QKV, ExpertNames, Packed, PackedMap, TensorNames
from numadeck.architectures.rope import Rope
from numadeck.architectures.rope_config import build_rope, rope_settings, scaled_context
from numadeck.architectures.spec import (
    AttentionSpec,
    DecoderSpec,
    FeedForwardSpec,
    LayerSpec,
    NormSpec,
)

NAMES = TensorNames(
    base="model.",
    layer="layers.{}.",
    head="lm_head",
    modules={
        "embedding": "embed_tokens",
        "final_norm": "norm",
        "attention_norm": "input_layernorm",
        "query": "self_attn.q_proj",
        "key": "self_attn.k_proj",
        "value": "self_attn.v_proj",
        "query_norm": "self_attn.q_norm",
        "key_norm": "self_attn.k_norm",
        "output": "self_attn.o_proj",
        "feed_forward_norm": "post_attention_layernorm",
        "gate": "mlp.gate_proj",
        "up": "mlp.up_proj",
        "down": "mlp.down_proj",
    },
    packed=PackedMap(
        Packed("self_attn.qkv_proj", QKV, is_usual=False),
        Packed("mlp.gate_up_proj", GATE_UP, is_usual=False),
    ),
    routers=("mlp.gate.weight",),
    experts=(
        ExpertNames(*(f"mlp.experts.{{}}.{part}_proj.weight" for part in ("gate", "up", "down"))),
        ExpertNames(*(f"mlp.experts.{part}_proj" for part in ("gate_up", "gate_up", "down"))),
        ExpertNames(*(f"mlp.experts.{part}_proj" for part in ("gate", "up", "down"))),
    ),
)


def with_llama_defaults(config: Config) -> Config:
    return config.with_defaults(
        vocab_size=32000,
        hidden_size=4096,
        intermediate_size=11008,
        num_hidden_layers=32,
        num_attention_heads=32,
        hidden_act="silu",
        max_position_embeddings=2048,
        rms_norm_eps=1e-6,
    )


def head_width(config: Config) -> int:
    return config.optional_size("head_dim") or (
        config.size("hidden_size") // config.size("num_attention_heads")
    )


def llama(config: Config, rope: Rope | None = None) -> DecoderSpec:
    """A family that reads its rope settings differently passes its own `rope`."""
    config = with_llama_defaults(config)
    heads, settings = config.size("num_attention_heads"), rope_settings(config)
    attention = AttentionSpec(
        heads,
        config.optional_size("num_key_value_heads") or heads,
        head_width(config),
        rope or build_rope(settings, head_width(config)),
        qkv_bias=config.flag("attention_bias"),
        output_bias=config.flag("attention_bias"),
    )
    feed_forward = FeedForwardSpec(
        config.size("intermediate_size"),
        config.activation("hidden_act"),
        bias=config.flag("mlp_bias"),
    )
    return DecoderSpec(
        hidden_size=config.size("hidden_size"),
        vocabulary=config.size("vocab_size"),
        max_context=scaled_context(settings),
        norm=NormSpec(config.number("rms_norm_eps")),
        layers=(LayerSpec(attention, feed_forward),) * config.size("num_hidden_layers"),
        names=NAMES,
        tied_head=config.flag("tie_word_embeddings"),
    )


def sliding_layers(config: Config, otherwise: Iterable[int]) -> Iterable[int]:
    """The layers that `layer_types` gives a window, if the config has that key."""
    kinds = config.optional(list[str], "layer_types")
    if kinds is None:
        return otherwise
    if unknown := set(kinds) - {"full_attention", "sliding_attention"}:
        raise unsupported(f"layers of type {', '.join(sorted(unknown))}")
    if len(kinds) != with_llama_defaults(config).size("num_hidden_layers"):
        raise invalid_config("layer_types does not have one entry for each layer")
    return [index for index, kind in enumerate(kinds) if kind == "sliding_attention"]


FAMILY = Family("Llama", "llama", ("LlamaForCausalLM",), llama, TRANSPOSED, other_stems=("LLaMA",))
