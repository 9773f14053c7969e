"""ChatGLM2, ChatGLM3 and GLM-4: rope on half of each head, in adjacent pairs."""

from dataclasses import replace

from numadeck.architectures.config import Config, unsupported
from numadeck.architectures.family import TRANSPOSED, Family
from numadeck.architectures.gguf.file import GgufFile, Values
from numadeck.architectures.gguf.form import Gguf
from numadeck.architectures.names import GATE_UP, QKV, Packed, TensorNames
from numadeck.architectures.rope import Rope
from numadeck.architectures.spec import (
    AttentionSpec,
    DecoderSpec,
    FeedForwardSpec,
    LayerSpec,
    NormSpec,
)

_NAMES = TensorNames(
    base="transformer.",
    layer="encoder.layers.{}.",
    head="transformer.output_layer",
    modules={
        "embedding": "embedding.word_embeddings",
        "final_norm": "encoder.final_layernorm",
        "attention_norm": "input_layernorm",
        "output": "self_attention.dense",
        "feed_forward_norm": "post_attention_layernorm",
        "down": "mlp.dense_4h_to_h",
    },
)


def _rope(config: Config, width: int) -> Rope:
    ratio = config.number("rope_ratio")
    # The same key stretches positions in ChatGLM2 and the base later; only the name tells which.
    if "chatglm2" in (config.optional(str, "_name_or_path") or "").lower():
        return Rope(width, 10_000.0, divisors=(ratio,) * (width // 2))
    return Rope(width, 10_000.0 * ratio)


def chatglm(config: Config) -> DecoderSpec:
    if "position_encoding_2d" in config.values:
        raise unsupported("the network of ChatGLM-1 (position_encoding_2d)")
    config.refuse("quantization_bit", "ChatGLM's private quantization")
    config.refuse("pre_seq_len", "prefix tuning")
    config = config.with_defaults(
        num_layers=28,
        padded_vocab_size=65024,
        hidden_size=4096,
        ffn_hidden_size=13696,
        kv_channels=128,
        num_attention_heads=32,
        multi_query_group_num=1,
        seq_length=2048,
        layernorm_epsilon=1e-5,
        rmsnorm=True,
        post_layer_norm=True,
        original_rope=True,
        rope_ratio=1,
    )
    heads, width = config.size("num_attention_heads"), config.size("kv_channels")
    is_grouped, bias = config.flag("multi_query_attention"), config.flag("add_bias_linear")
    attention = AttentionSpec(
        heads,
        config.size("multi_query_group_num") if is_grouped else heads,
        width,
        _rope(config, width // 2),
        adjacent_pairs=config.flag("original_rope"),
        qkv_bias=bias or config.flag("add_qkv_bias"),
        output_bias=bias,
    )
    feed_forward = FeedForwardSpec(config.size("ffn_hidden_size"), "silu", bias=bias)
    packed = (
        Packed("self_attention.query_key_value", QKV, groups=1 if is_grouped else heads),
        Packed("mlp.dense_h_to_4h", GATE_UP),
    )
    adds_to_norm = config.flag("apply_residual_connection_post_layernorm")
    return DecoderSpec(
        hidden_size=config.size("hidden_size"),
        vocabulary=config.size("padded_vocab_size"),
        max_context=config.size("seq_length"),
        norm=NormSpec(config.number("layernorm_epsilon"), centered=not config.flag("rmsnorm")),
        layers=(LayerSpec(attention, feed_forward),) * config.size("num_layers"),
        names=replace(_NAMES, packed=packed),
        wiring="normed_residual" if adds_to_norm else "sequential",
        final_norm=config.flag("post_layer_norm"),
        tied_head=config.flag("tie_word_embeddings"),
    )


def _from_gguf(file: GgufFile, config: Values) -> Values:
    return {
        "num_layers": config["num_hidden_layers"],
        "padded_vocab_size": config["vocab_size"],
        "ffn_hidden_size": config.get("intermediate_size"),
        "kv_channels": config["head_dim"],
        "multi_query_attention": True,
        "multi_query_group_num": config["num_key_value_heads"],
        "seq_length": config["max_position_embeddings"],
        "rope_ratio": config["rope_parameters"]["rope_theta"] / 10_000,
    }


FAMILY = Family(
    "ChatGLM",
    "chatglm",
    ("ChatGLMModel", "ChatGLMForConditionalGeneration"),
    chatglm,
    TRANSPOSED,
    ships_code=True,
    gguf=(Gguf("chatglm", _from_gguf),),
)
