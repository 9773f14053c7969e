"""Phi-3: Llama with packed projections, a window, and rope on part of each head."""

from dataclasses import replace

from numadeck.architectures.config import Config
from numadeck.architectures.families.llama import head_width, llama, with_llama_defaults
from numadeck.architectures.family import Family
from numadeck.architectures.gguf.config import window
from numadeck.architectures.gguf.file import GgufFile, Values
from numadeck.architectures.gguf.form import Gguf
from numadeck.architectures.names import GATE_UP, QKV, Packed
from numadeck.architectures.rope_config import build_rope, rope_kind, rope_settings
from numadeck.architectures.spec import DecoderSpec

_PACKED = (Packed("self_attn.qkv_proj", QKV), Packed("mlp.gate_up_proj", GATE_UP))


def phi3(config: Config) -> DecoderSpec:
    config = with_llama_defaults(
        config.with_defaults(
            vocab_size=32064,
            hidden_size=3072,
            intermediate_size=8192,
            max_position_embeddings=4096,
            original_max_position_embeddings=4096,
            rms_norm_eps=1e-5,
        )
    )
    settings = rope_settings(config)
    if rope_kind(settings) in ("su", "yarn"):  # Early releases' names for longrope.
        settings = settings.with_values(rope_type="longrope")
    rotated = int(head_width(config) * settings.number("partial_rotary_factor"))
    spec = llama(config, build_rope(settings, rotated))
    spec = replace(spec, names=replace(spec.names, packed=_PACKED))
    return spec.with_attention(window=config.optional_size("sliding_window"))


def _from_gguf(file: GgufFile, config: Values) -> Values:
    rope = config["rope_parameters"]
    if short := file.factors("rope_factors_short.weight"):
        rope = rope | {
            "rope_type": "longrope",
            "short_factor": short,
            "long_factor": file.factors("rope_factors_long.weight"),
            "attention_factor": file.get(".rope.scaling.attn_factor", float),
        }
    trained = rope.get("original_max_position_embeddings")
    return window(file) | {"rope_parameters": rope, "original_max_position_embeddings": trained}


FAMILY = Family(
    "Phi3", "phi3", ("Phi3ForCausalLM",), phi3, ships_code=True, gguf=(Gguf("phi3", _from_gguf),)
)
