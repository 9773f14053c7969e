"""GPT-2: learned positions, layer norms, and matrices stored transposed."""

from dataclasses import replace

from numadeck.architectures.config import Config
from numadeck.architectures.family import Family
from numadeck.architectures.gguf.form import Gguf
from numadeck.architectures.names import QKV, Packed, TensorNames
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
        "positions": "wpe",
        "final_norm": "ln_f",
        "attention_norm": "ln_1",
        "output": "attn.c_proj",
        "feed_forward_norm": "ln_2",
        "up": "mlp.c_fc",
        "down": "mlp.c_proj",
    },
    packed=(Packed("attn.c_attn", QKV),),
    transposed=True,
)


def gpt2(config: Config) -> DecoderSpec:
    config.refuse("add_cross_attention", "cross-attention")
    config = config.with_defaults(
        vocab_size=50257,
        n_positions=1024,
        n_embd=768,
        n_layer=12,
        n_head=12,
        activation_function="gelu_new",
        layer_norm_epsilon=1e-5,
        scale_attn_weights=True,
        tie_word_embeddings=True,
    )
    hidden = config.size("hidden_size", "n_embd")
    heads = config.size("num_attention_heads", "n_head")
    attention = AttentionSpec(heads, heads, hidden // heads, qkv_bias=True, output_bias=True)
    scale = attention.head_width**-0.5 if config.flag("scale_attn_weights") else 1.0
    shrinks = config.flag("scale_attn_by_inverse_layer_idx")
    inner = config.optional_size("n_inner") or 4 * hidden
    activation = config.activation("activation_function")
    feed_forward = FeedForwardSpec(inner, activation, gated=False, bias=True)
    return DecoderSpec(
        hidden_size=hidden,
        vocabulary=config.size("vocab_size"),
        max_context=config.size("max_position_embeddings", "n_positions"),
        norm=NormSpec(config.number("layer_norm_epsilon"), centered=True),
        layers=tuple(
            LayerSpec(replace(attention, scale=scale / (depth if shrinks else 1)), feed_forward)
            for depth in range(1, config.size("num_hidden_layers", "n_layer") + 1)
        ),
        names=_NAMES,
        learned_positions=True,
        tied_head=config.flag("tie_word_embeddings"),
    )


FAMILY = Family(
    "GPT2",
    "gpt2",
    ("GPT2LMHeadModel",),
    gpt2,
    gguf=(Gguf("gpt2", keys={"n_inner": ".feed_forward_length"}),),
)
