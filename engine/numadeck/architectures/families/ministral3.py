"""Ministral 3 and Devstral 2: Mistral with queries that grow past the trained length."""

from dataclasses import replace

from numadeck.architectures.config import Config
from numadeck.architectures.families.llama import head_width, with_llama_defaults
from numadeck.architectures.families.mistral import mistral
from numadeck.architectures.family import Family
from numadeck.architectures.gguf.config import window
from numadeck.architectures.gguf.file import GgufFile, Values
from numadeck.architectures.gguf.form import INTERLEAVED, Gguf
from numadeck.architectures.rope_config import build_rope, rope_settings
from numadeck.architectures.spec import DecoderSpec

_ROPE = {
    "rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "mscale": 1.0, "mscale_all_dim": 1.0,
    "original_max_position_embeddings": 16384, "llama_4_scaling_beta": 0.1,
}  # fmt: skip


def ministral3(config: Config) -> DecoderSpec:
    config = config.with_defaults(
        vocab_size=131072,
        num_hidden_layers=34,
        head_dim=128,
        max_position_embeddings=262144,
        rms_norm_eps=1e-5,
        sliding_window=None,
        rope_parameters=_ROPE,
    )
    settings = rope_settings(config)
    rope = replace(
        build_rope(settings, head_width(with_llama_defaults(config))),
        query_growth=settings.optional_number("llama_4_scaling_beta") or 0.0,
        query_period=settings.size("original_max_position_embeddings"),
    )
    return mistral(config.with_values(layer_types=None)).with_attention(rope=rope)


def _from_gguf(file: GgufFile, config: Values) -> Values:
    own = file.copied(
        {
            "mscale_all_dim": ".rope.scaling.yarn_log_multiplier",
            "llama_4_scaling_beta": ".attention.temperature_scale",
        }
    )
    return window(file) | {"rope_parameters": config["rope_parameters"] | {"mscale": 1.0} | own}


FAMILY = Family(
    "Ministral3",
    "ministral3",
    ("Ministral3ForCausalLM",),
    ministral3,
    gguf=(Gguf("mistral3", _from_gguf, habits=INTERLEAVED),),
)
