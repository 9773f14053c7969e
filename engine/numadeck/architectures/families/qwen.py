"""The first Qwen: packed attention, and rope that adapts to a long prompt."""

from numadeck.architectures.config import Config
from numadeck.architectures.family import TRANSPOSED, Family
from numadeck.architectures.gguf.file import GgufFile, Values
from numadeck.architectures.gguf.form import Gguf
from numadeck.architectures.names import QKV, Packed, TensorNames
from numadeck.architectures.rope import PromptScaledRope
from numadeck.architectures.spec import (
    AttentionSpec,
    DecoderSpec,
    FeedForwardSpec,
    LayerSpec,
    NormSpec,
)

_NAMES = TensorNames(
    base="transformer.",
    layer="h.{}.",
    head="lm_head",
    modules={
        "embedding": "wte",
        "final_norm": "ln_f",
        "attention_norm": "ln_1",
        "output": "attn.c_proj",
        "feed_forward_norm": "ln_2",
        "gate": "mlp.w2",
        "up": "mlp.w1",
        "down": "mlp.c_proj",
    },
    packed=(Packed("attn.c_attn", QKV),),
)


def qwen(config: Config) -> DecoderSpec:
    config = config.with_defaults(
        vocab_size=151936,
        hidden_size=4096,
        num_hidden_layers=32,
        num_attention_heads=32,
        intermediate_size=22016,
        layer_norm_epsilon=1e-6,
        max_position_embeddings=8192,
        seq_length=8192,
        rotary_emb_base=10000,
        rotary_pct=1.0,
        use_dynamic_ntk=True,
        use_logn_attn=True,
        no_bias=True,
    )
    hidden = config.size("hidden_size", "n_embd")
    heads = config.size("num_attention_heads", "n_head")
    width = config.optional_size("kv_channels") or hidden // heads
    rope = PromptScaledRope(
        int(width * config.number("rotary_pct")),
        config.number("rotary_emb_base"),
        trained_length=config.size("seq_length"),
        scales_base=config.flag("use_dynamic_ntk"),
        scales_queries=config.flag("use_logn_attn"),
    )
    bias = not config.flag("no_bias")
    # The stated width counts the gate and the up rows together.
    inner = config.size("intermediate_size", "ffn_hidden_size") // 2
    layer = LayerSpec(
        AttentionSpec(heads, heads, width, rope, qkv_bias=True, output_bias=bias),
        FeedForwardSpec(inner, "silu", bias=bias),
    )
    return DecoderSpec(
        hidden_size=hidden,
        vocabulary=config.size("vocab_size"),
        max_context=max(rope.trained_length, config.size("max_position_embeddings", "n_positions")),
        norm=NormSpec(config.number("layer_norm_epsilon")),
        layers=(layer,) * config.size("num_hidden_layers", "n_layer"),
        names=_NAMES,
        tied_head=config.flag("tie_word_embeddings"),
    )


def _from_gguf(file: GgufFile, config: Values) -> Values:
    """The file does not state the trained length, past which rope would adapt."""
    return {
        "rotary_emb_base": config["rope_parameters"]["rope_theta"],
        "seq_length": config["max_position_embeddings"],
    }


FAMILY = Family(
    "QWen",
    "qwen",
    ("QWenLMHeadModel",),
    qwen,
    TRANSPOSED,
    ships_code=True,
    gguf=(Gguf("qwen", _from_gguf),),
)
