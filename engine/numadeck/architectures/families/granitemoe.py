"""Granite with experts: Mixtral's routing, and stacked experts."""

from dataclasses import replace

from numadeck.architectures.config import Config
from numadeck.architectures.families.granite import GRANITE_KEYS, granite
from numadeck.architectures.families.llama import NAMES
from numadeck.architectures.families.mixtral import mixtral_experts
from numadeck.architectures.family import Family
from numadeck.architectures.gguf.form import INTERLEAVED, Gguf
from numadeck.architectures.names import ExpertNames
from numadeck.architectures.spec import DecoderSpec

_BLOCK = "block_sparse_moe"
_NAMES = replace(
    NAMES.renamed(router=f"{_BLOCK}.router.layer|{_BLOCK}.router|mlp.gate"),
    experts=(
        ExpertNames.spelled(f"{_BLOCK}.*_linear.weight", "input", "input", "output"),
        ExpertNames.spelled(f"{_BLOCK}.experts.*_proj", "gate_up", "gate_up", "down"),
        *NAMES.experts,
    ),
)


def granitemoe(config: Config) -> DecoderSpec:
    return replace(granite(config).with_experts(mixtral_experts(config)), names=_NAMES)


FAMILY = Family(
    "GraniteMoe",
    "granitemoe",
    ("GraniteMoeForCausalLM",),
    granitemoe,
    gguf=(Gguf("granitemoe", keys=GRANITE_KEYS, habits=INTERLEAVED),),
)
