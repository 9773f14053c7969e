"""Llama, the decoder that most other families build on."""

from collections.abc import Iterable

from numadeck.architectures.config import Config
from numadeck.architectures.family import TRANSPOSED, Family, Wrapper
from numadeck.architectures.gguf.form import INTERLEAVED, Gguf
from numadeck.architectures.names import GATE_UP, QKV, ExpertNames, Packed, TensorNames
from numadeck.architectures.rope import Rope
from numadeck.architectures.rope_config import (
    build_rope,
    partial_rope,
    rope_settings,
    scaled_context,
)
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
        "router": "mlp.gate",
    },
    packed=(
        Packed("self_attn.qkv_proj", QKV, is_usual=False),
        Packed("mlp.gate_up_proj", GATE_UP, is_usual=False),
    ),
    experts=(
        ExpertNames.spelled("mlp.experts.{}.*_proj.weight"),
        ExpertNames.spelled("mlp.experts.*_proj", "gate_up", "gate_up", "down"),
        ExpertNames.spelled("mlp.experts.*_proj"),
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
    config.refuse("per_layer_config", "settings that differ by layer")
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


def llama_with_partial_rope(config: Config) -> DecoderSpec:
    config = with_llama_defaults(config)
    return llama(config, partial_rope(rope_settings(config), head_width(config)))


def layers_of(config: Config, key: str, wanted: str, *others: str) -> list[int] | None:
    """The layers of one type, if the config lists their types under `key`."""
    count = with_llama_defaults(config).size("num_hidden_layers")
    kinds = config.kinds(key, count, wanted, *others)
    return None if kinds is None else [at for at, kind in enumerate(kinds) if kind == wanted]


def sliding_layers(config: Config, otherwise: Iterable[int]) -> list[int]:
    """The layers that `layer_types` gives a window, if the config has that key."""
    stated = layers_of(config, "layer_types", "sliding_attention", "full_attention")
    return list(otherwise) if stated is None else stated


def sparse_layers(config: Config, dense: int) -> list[int]:
    """Those with experts: as `mlp_layer_types` says, or else all after the first `dense`."""
    stated = layers_of(config, "mlp_layer_types", "sparse", "dense")
    return list(range(dense, config.size("num_hidden_layers"))) if stated is None else stated


FAMILY = Family(
    "Llama",
    "llama",
    ("LlamaForCausalLM",),
    llama,
    TRANSPOSED,
    other_stems=("LLaMA",),
    wrappers=(
        Wrapper("Idefics3", "idefics3"),
        Wrapper("SmolVLM", "smolvlm"),
        Wrapper("Llava", "llava"),
    ),
    gguf=(Gguf("llama", habits=INTERLEAVED),),
)
