"""Falcon: Bloom's tensors, in parallel blocks, with three layouts of packed attention."""

import math

from numadeck.architectures.alibi import alibi_slopes
from numadeck.architectures.config import Config
from numadeck.architectures.families.bloom import bloom_names
from numadeck.architectures.family import TRANSPOSED_LAYERS, Family
from numadeck.architectures.gguf.file import GgufFile, Values
from numadeck.architectures.gguf.form import Gguf
from numadeck.architectures.operations import Alibi
from numadeck.architectures.rope_config import build_rope, rope_settings, scaled_context
from numadeck.architectures.spec import (
    AttentionSpec,
    DecoderSpec,
    FeedForwardSpec,
    LayerSpec,
    NormSpec,
    Wiring,
)


def _kv_heads(config: Config, heads: int) -> int:
    if config.flag("new_decoder_architecture"):
        return config.optional_size("num_kv_heads") or heads
    return 1 if config.flag("multi_query") else heads


def _wiring(config: Config) -> Wiring:
    if not config.flag("parallel_attn"):
        return "sequential"
    has_two_norms = config.optional(int, "num_ln_in_parallel_attn") != 1
    is_new = config.flag("new_decoder_architecture")
    return "parallel" if is_new and has_two_norms else "parallel_one_norm"


def _alibi(heads: int, width: int) -> Alibi:
    """Falcon was trained with slopes and biases in bfloat16, added before the scores' scale."""
    parts = map(math.frexp, alibi_slopes(heads))
    slopes = tuple(math.ldexp(round(fraction * 256), power - 8) for fraction, power in parts)
    return Alibi(slopes, scale=width**-0.5, round_to_bf16=True)


def falcon(config: Config) -> DecoderSpec:
    config = config.with_defaults(
        vocab_size=65024,
        hidden_size=4544,
        num_hidden_layers=32,
        num_attention_heads=71,
        layer_norm_epsilon=1e-5,
        multi_query=True,
        parallel_attn=True,
        max_position_embeddings=2048,
        activation="gelu",
        tie_word_embeddings=True,
    )
    hidden = config.size("n_embed", "hidden_size")
    heads = config.size("num_attention_heads")
    width, bias, settings = hidden // heads, config.flag("bias"), rope_settings(config)
    attention = AttentionSpec(
        heads,
        _kv_heads(config, heads),
        width,
        rope=None if config.flag("alibi") else build_rope(settings, width),
        alibi=_alibi(heads, width) if config.flag("alibi") else None,
        qkv_bias=bias,
        output_bias=bias,
    )
    inner = config.optional_size("ffn_hidden_size") or 4 * hidden
    feed_forward = FeedForwardSpec(inner, config.activation("activation"), gated=False, bias=bias)
    # In all three layouts, each KV head is stored after the queries that share it.
    names, wiring = bloom_names(qkv_groups=attention.kv_heads), _wiring(config)
    if wiring == "parallel":
        names = names.renamed(attention_norm="ln_attn", feed_forward_norm="ln_mlp")
    return DecoderSpec(
        hidden_size=hidden,
        vocabulary=config.size("vocab_size"),
        max_context=scaled_context(settings),
        norm=NormSpec(config.number("layer_norm_epsilon"), centered=True),
        layers=(LayerSpec(attention, feed_forward),) * config.size("num_hidden_layers"),
        names=names,
        wiring=wiring,
        tied_head=config.flag("tie_word_embeddings"),
    )


def _from_gguf(file: GgufFile, config: Values) -> Values:
    return {
        "new_decoder_architecture": True,
        "num_kv_heads": config["num_key_value_heads"],
        "num_ln_in_parallel_attn": 1 + file.has("attn_norm_2"),
        "ffn_hidden_size": config.get("intermediate_size"),
    }


_GGUF_NORMS = {"attention_norm": "attn_norm_2|attn_norm", "feed_forward_norm": "attn_norm"}


FAMILY = Family(
    "Falcon",
    "falcon",
    ("FalconForCausalLM",),
    falcon,
    TRANSPOSED_LAYERS,
    ships_code=True,
    gguf=(Gguf("falcon", _from_gguf, modules=_GGUF_NORMS),),
)
