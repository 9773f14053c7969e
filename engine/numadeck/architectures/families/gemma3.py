"""Gemma 3: norms around each branch, and windowed layers with a rope of their own."""

from dataclasses import replace
from typing import Any

from numadeck.architectures.config import Config
from numadeck.architectures.families.llama import NAMES, head_width, llama, sliding_layers
from numadeck.architectures.family import Family, Wrapper
from numadeck.architectures.gguf.config import window
from numadeck.architectures.gguf.file import GgufFile, Values
from numadeck.architectures.gguf.form import Gguf
from numadeck.architectures.rope import Rope
from numadeck.architectures.rope_config import build_rope, rope_settings
from numadeck.architectures.spec import DecoderSpec

SANDWICH_NAMES = NAMES.renamed(
    attention_output_norm="post_attention_layernorm",
    feed_forward_norm="pre_feedforward_layernorm",
    feed_forward_output_norm="post_feedforward_layernorm",
)


def _ropes(config: Config) -> tuple[Rope, Rope]:
    """For the full layers and for the windowed ones."""
    nested = Config(config.optional(dict[str, Any], "rope_parameters") or {})
    full, local = (
        nested.optional(dict[str, Any], kind) or {}
        for kind in ("full_attention", "sliding_attention")
    )
    full |= config.optional(dict[str, Any], "rope_scaling") or {}
    local = {"rope_theta": config.number("rope_local_base_freq"), **local}

    def rope(values: dict[str, Any]) -> Rope:
        own = config.with_values(rope_scaling=None, rope_parameters=values)
        return build_rope(rope_settings(own), head_width(config))

    return rope(full), rope(local)


def gemma_window(config: Config) -> int | None:
    """In both directions, the stated window covers the two sides together."""
    window = config.optional_size("sliding_window")
    is_halved = config.values.get("use_bidirectional_attention") in (True, "all")
    return window // 2 + 1 if window and is_halved else window


def gemma3(config: Config) -> DecoderSpec:
    config.refuse("attn_logit_softcapping", "soft-capped attention scores")
    config = config.with_defaults(
        vocab_size=262208,
        hidden_size=2304,
        intermediate_size=9216,
        num_hidden_layers=26,
        num_attention_heads=8,
        num_key_value_heads=4,
        head_dim=256,
        hidden_activation="gelu_pytorch_tanh",
        max_position_embeddings=131072,
        tie_word_embeddings=True,
        query_pre_attn_scalar=256,
        sliding_window=4096,
        sliding_window_pattern=6,
        rope_theta=1e6,
        rope_local_base_freq=1e4,
    )
    full, local = _ropes(config)
    spec = llama(config.with_values(hidden_act=config.required(str, "hidden_activation")), full)
    pattern = config.size("sliding_window_pattern", "_sliding_window_pattern")
    windowed = sliding_layers(config, [at for at in range(len(spec.layers)) if (at + 1) % pattern])
    spec = spec.with_attention(
        head_norms=True, scale=config.number("query_pre_attn_scalar") ** -0.5
    )
    return replace(
        spec.with_attention(windowed, rope=local, window=gemma_window(config)),
        max_context=config.size("max_position_embeddings"),
        norm=replace(spec.norm, stored_minus_one=True),
        names=SANDWICH_NAMES,
        wiring="sandwich",
        embedding_scale=spec.hidden_size**0.5,
        logit_softcap=config.optional_number("final_logit_softcapping"),
    )


def gemma_from_gguf(file: GgufFile, config: Values) -> Values:
    local = {"rope_theta": file.get(".rope.freq_base_swa", float) or 1e4}
    return window(file, 6) | {
        "rope_parameters": {
            "full_attention": config["rope_parameters"],
            "sliding_attention": local,
        },
        "final_logit_softcapping": file.get(".final_logit_softcapping", float),
    }


def _from_gguf(file: GgufFile, config: Values) -> Values:
    """No key has the scale of the scores. Only the 27B model's is not its heads' width."""
    is_27b = len(file.layers) == 62
    width = config["hidden_size"] / config["num_attention_heads"] if is_27b else config["head_dim"]
    return gemma_from_gguf(file, config) | {"query_pre_attn_scalar": width}


FAMILY = Family(
    "Gemma3",
    "gemma3_text",
    ("Gemma3ForCausalLM",),
    gemma3,
    other_stems=("Gemma3Text",),
    wrappers=(Wrapper("Gemma3", "gemma3", is_tied=True),),
    gguf=(Gguf("gemma3", _from_gguf),),
)
