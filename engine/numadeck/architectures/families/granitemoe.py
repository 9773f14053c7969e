"""Granite with experts: Mixtral's routing, stacked experts, and four multipliers."""

from dataclasses import replace

from numadeck.architectures.config import Config
from numadeck.architectures.families.llama import NAMES, llama
from numadeck.architectures.families.mixtral import mixtral_experts
from numadeck.architectures.family import Family
from numadeck.architectures.names import ExpertNames
from numadeck.architectures.spec import DecoderSpec

_BLOCK = "block_sparse_moe"
_NAMES = replace(
    NAMES,
    routers=(f"{_BLOCK}.router.layer.weight", f"{_BLOCK}.router.weight", *NAMES.routers),
    experts=(
        ExpertNames(*(f"{_BLOCK}.{end}_linear.weight" for end in ("input", "input", "output"))),
        ExpertNames(*(f"{_BLOCK}.experts.{part}_proj" for part in ("gate_up", "gate_up", "down"))),
        *NAMES.experts,
    ),
)


def granitemoe(config: Config) -> DecoderSpec:
    def multiplier(key: str) -> float:
        return config.optional_number(key) or 1.0

    spec = llama(config).with_attention(scale=multiplier("attention_multiplier"))
    return replace(
        spec.with_experts(mixtral_experts(config)),
        names=_NAMES,
        embedding_scale=multiplier("embedding_multiplier"),
        residual_scale=multiplier("residual_multiplier"),
        logit_scale=1 / multiplier("logits_scaling"),
    )


FAMILY = Family("GraniteMoe", "granitemoe", ("GraniteMoeForCausalLM",), granitemoe)
