"""Mixtral: Mistral with routed experts in every layer."""

from dataclasses import replace

from numadeck.architectures.config import Config
from numadeck.architectures.families.llama import NAMES, with_llama_defaults
from numadeck.architectures.families.mistral import gguf_window, mistral
from numadeck.architectures.family import TRANSPOSED, Family
from numadeck.architectures.gguf.form import INTERLEAVED, Gguf
from numadeck.architectures.names import ExpertNames
from numadeck.architectures.operations import Routing
from numadeck.architectures.spec import DecoderSpec, ExpertsSpec

MIXTRAL_NAMES = replace(
    NAMES.renamed(router="block_sparse_moe.gate|mlp.gate"),
    experts=(
        ExpertNames.spelled("block_sparse_moe.experts.{}.w*.weight", "1", "3", "2"),
        *NAMES.experts,
    ),
)


def mixtral_experts(config: Config) -> ExpertsSpec:
    config = with_llama_defaults(config).with_defaults(num_local_experts=8, num_experts_per_tok=2)
    return ExpertsSpec(
        config.size("num_local_experts", "num_experts"),
        config.size("intermediate_size"),
        config.activation("hidden_act"),
        Routing(config.size("num_experts_per_tok")),
    )


def mixtral(config: Config) -> DecoderSpec:
    config = config.with_defaults(
        intermediate_size=14336, rms_norm_eps=1e-5, rope_theta=1e6, sliding_window=None
    )
    spec = mistral(config.with_values(layer_types=None))  # Its window covers every layer.
    return replace(spec, names=MIXTRAL_NAMES).with_experts(mixtral_experts(config))


FAMILY = Family(
    "Mixtral",
    "mixtral",
    ("MixtralForCausalLM",),
    mixtral,
    TRANSPOSED,
    gguf=(
        Gguf(
            "llama",
            gguf_window,
            habits=INTERLEAVED,
            matches=lambda file: file.get(".expert_count", int),
        ),
    ),
)
