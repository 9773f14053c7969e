"""BERT and XLM-RoBERTa: encoders, which read a whole text at once and norm after each branch."""

import math
from dataclasses import replace

from numadeck.architectures.config import Config, invalid_config, unsupported
from numadeck.architectures.family import Family
from numadeck.architectures.gguf.file import GgufFile, Values
from numadeck.architectures.gguf.form import Gguf
from numadeck.architectures.names import QKV, TensorNames
from numadeck.architectures.spec import (
    AttentionSpec,
    DecoderSpec,
    FeedForwardSpec,
    LayerSpec,
    NormSpec,
)

_NAMES = TensorNames(
    base="bert.",
    layer="encoder.layer.{}.",
    head="cls|lm_head",
    modules={
        "embedding": "embeddings.word_embeddings",
        "positions": "embeddings.position_embeddings",
        "text_kinds": "embeddings.token_type_embeddings",
        "embedding_norm": "embeddings.LayerNorm",
        **{part: f"attention.self.{part}" for part in QKV},
        "output": "attention.output.dense",
        "attention_output_norm": "attention.output.LayerNorm",
        "up": "intermediate.dense",
        "down": "output.dense",
        "feed_forward_output_norm": "output.LayerNorm",
        "pooler": "pooler.dense",
    },
    other_bases=("roberta.",),
    unused=r"pooler\.|embeddings\.token_type_ids",
)


def bert(config: Config) -> DecoderSpec:
    config.refuse("is_decoder", "an encoder's layers as a decoder")
    config.refuse("add_cross_attention", "cross-attention")
    if (kind := config.optional(str, "position_embedding_type")) not in (None, "absolute"):
        raise unsupported(f"the position embedding {kind!r}")
    config = config.with_defaults(
        vocab_size=30522,
        hidden_size=768,
        intermediate_size=3072,
        num_hidden_layers=12,
        num_attention_heads=12,
        hidden_act="gelu",
        max_position_embeddings=512,
        type_vocab_size=2,
        layer_norm_eps=1e-12,
    )
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    activation = config.activation("hidden_act")
    layer = LayerSpec(
        AttentionSpec(
            heads, heads, hidden // heads, qkv_bias=True, output_bias=True, is_causal=False
        ),
        FeedForwardSpec(config.size("intermediate_size"), activation, gated=False, bias=True),
    )
    norm = NormSpec(config.number("layer_norm_eps"), centered=True)
    return DecoderSpec(
        hidden_size=hidden,
        vocabulary=config.size("vocab_size"),
        max_context=config.size("max_position_embeddings"),
        norm=norm,
        layers=(layer,) * config.size("num_hidden_layers"),
        names=_NAMES,
        wiring="post_norm",
        embedding_norm=norm,
        learned_positions=True,
        text_kinds=config.size("type_vocab_size"),
        final_norm=False,
        has_pooler=True,
    )


def xlm_roberta(config: Config) -> DecoderSpec:
    """Its positions count from after the padding token's id."""
    spec = bert(config)
    first = config.with_defaults(pad_token_id=1).required(int, "pad_token_id") + 1
    if not 0 < first < spec.max_context:
        raise invalid_config("pad_token_id leaves no positions")
    names = replace(_NAMES, base="roberta.", other_bases=())
    return replace(spec, first_position=first, max_context=spec.max_context - first, names=names)


def _from_gguf(file: GgufFile, config: Values) -> Values:
    """XLM-RoBERTa comes as a BERT, without the rows before its first position."""
    kinds = file.tensors.get("token_types.weight")
    return {
        "max_position_embeddings": file.rows("position_embd.weight"),
        "type_vocab_size": math.prod(kinds.shape[:-1]) if kinds else None,
    }


_GGUF_MODULES = {
    "attention_output_norm": "attn_output_norm",
    "feed_forward_output_norm": "layer_output_norm",
}


FAMILY = Family(
    "Bert",
    "bert",
    ("BertModel", "BertForMaskedLM", "BertForPreTraining"),
    bert,
    task="embed",
    gguf=(Gguf("bert", _from_gguf, modules=_GGUF_MODULES),),
)
XLM_ROBERTA = Family(
    "XLMRoberta",
    "xlm-roberta",
    ("XLMRobertaModel", "XLMRobertaForMaskedLM", "RobertaModel", "RobertaForMaskedLM"),
    xlm_roberta,
    other_stems=("Roberta",),
    other_types=("roberta",),
    task="embed",
)
