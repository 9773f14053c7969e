"""Bloom: ALiBi, layer norms, biases everywhere, and a norm after the embedding."""

from numadeck.architectures.alibi import alibi_slopes
from numadeck.architectures.config import Config
from numadeck.architectures.family import TRANSPOSED_LAYERS, Family
from numadeck.architectures.gguf.form import Gguf
from numadeck.architectures.names import QKV, Packed, TensorNames
from numadeck.architectures.operations import Alibi
from numadeck.architectures.spec import (
    AttentionSpec,
    DecoderSpec,
    FeedForwardSpec,
    LayerSpec,
    NormSpec,
)


def bloom_names(qkv_groups: int) -> TensorNames:
    return TensorNames(
        base="transformer.",
        layer="h.{}.",
        head="lm_head",
        modules={
            "embedding": "word_embeddings",
            "embedding_norm": "word_embeddings_layernorm",
            "final_norm": "ln_f",
            "attention_norm": "input_layernorm",
            "output": "self_attention.dense",
            "feed_forward_norm": "post_attention_layernorm",
            "up": "mlp.dense_h_to_4h",
            "down": "mlp.dense_4h_to_h",
        },
        packed=(Packed("self_attention.query_key_value", QKV, qkv_groups),),
    )


def bloom(config: Config) -> DecoderSpec:
    config = config.with_defaults(
        vocab_size=250880,
        hidden_size=64,
        n_layer=2,
        n_head=8,
        layer_norm_epsilon=1e-5,
        seq_length=2048,
        tie_word_embeddings=True,
    )
    hidden = config.size("n_embed", "hidden_size")
    heads = config.size("num_attention_heads", "n_head")
    alibi = Alibi(alibi_slopes(heads))
    layer = LayerSpec(
        AttentionSpec(heads, heads, hidden // heads, alibi=alibi, qkv_bias=True, output_bias=True),
        FeedForwardSpec(4 * hidden, "gelu_tanh", gated=False, bias=True),
    )
    norm = NormSpec(config.number("layer_norm_epsilon"), centered=True)
    adds_to_norm = config.flag("apply_residual_connection_post_layernorm")
    return DecoderSpec(
        hidden_size=hidden,
        vocabulary=config.size("vocab_size"),
        max_context=config.size("seq_length"),
        norm=norm,
        layers=(layer,) * config.size("num_hidden_layers", "n_layer"),
        names=bloom_names(qkv_groups=heads),
        wiring="normed_residual" if adds_to_norm else "sequential",
        embedding_norm=norm,
        tied_head=config.flag("tie_word_embeddings"),
    )


FAMILY = Family(
    "Bloom",
    "bloom",
    ("BloomForCausalLM",),
    bloom,
    TRANSPOSED_LAYERS,
    gguf=(Gguf("bloom", keys={"seq_length": ".context_length"}),),
)
