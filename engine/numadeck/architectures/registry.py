"""The supported families, and how a config picks one."""

from dataclasses import dataclass

from numadeck.architectures.config import Config
from numadeck.architectures.draft_heads.medusa import medusa
from numadeck.architectures.draft_heads.mlp_speculator import mlp_speculator
from numadeck.architectures.families import (
    baichuan,
    bloom,
    chatglm,
    deepseek_v3,
    falcon,
    gemma3,
    gpt2,
    granitemoe,
    llama,
    mistral,
    mixtral,
    phi3,
    qwen,
    qwen2,
    qwen2_moe,
    qwen3,
    qwen3_moe,
)
from numadeck.architectures.family import DraftFamily, Family
from numadeck.architectures.tasks import TASK_SUFFIXES, task_named_by
from numadeck.errors import UnsupportedModelError
from numadeck.settings import Task

FAMILIES = (
    llama.FAMILY,
    mistral.FAMILY,
    qwen.FAMILY,
    qwen2.FAMILY,
    qwen3.FAMILY,
    chatglm.FAMILY,
    baichuan.FAMILY,
    bloom.FAMILY,
    falcon.FAMILY,
    phi3.FAMILY,
    gemma3.FAMILY,
    gpt2.FAMILY,
    mixtral.FAMILY,
    qwen2_moe.FAMILY,
    qwen3_moe.FAMILY,
    granitemoe.FAMILY,
    deepseek_v3.FAMILY,
)
DRAFT_FAMILIES = (
    DraftFamily("MedusaModel", "medusa", "medusa_num_heads", medusa),
    DraftFamily("MLPSpeculatorPreTrainedModel", "mlp_speculator", "n_predict", mlp_speculator),
)


@dataclass(frozen=True, slots=True)
class Resolution:
    family: Family
    architecture: str
    task: Task  # The one that the name implies.


_BY_ARCHITECTURE = {
    stem + suffix: Resolution(family, stem + suffix, task)
    for family in FAMILIES
    for stem in (family.name, *family.other_stems)
    for suffix, task in TASK_SUFFIXES.items()
} | {
    name: Resolution(family, name, "generate")
    for family in FAMILIES
    for name in family.architectures
}


def supported_architectures() -> list[str]:
    return [name for family in FAMILIES for name in family.architectures]


def resolve(config: Config) -> Resolution:
    """The first supported entry of `architectures`, else the family of `model_type`."""
    names = config.optional(list[str], "architectures") or []
    model_type = config.optional(str, "model_type")
    found = next((_BY_ARCHITECTURE[name] for name in names if name in _BY_ARCHITECTURE), None)
    if found is None:
        family = next((family for family in FAMILIES if family.model_type == model_type), None)
        if family is None and (head := resolve_draft_head(config)):
            raise UnsupportedModelError(
                f"A {head.architecture} only drafts tokens for another model.",
                "Load the model that it was trained for, and give this one as the draft.",
            )
        if family is None:
            stated = ", ".join(names) or model_type or "A config that names no architecture"
            raise UnsupportedModelError(
                f"{stated} is not supported.",
                f"The supported architectures are {', '.join(supported_architectures())}.",
            )
        task = task_named_by(names[0]) if names else "generate"
        found = Resolution(family, family.architectures[0], task)
    if any(config.values.get(key) is not None for key in ("visual", "vision_config")):
        raise UnsupportedModelError(
            f"This {found.architecture} is the vision variant of {found.family.name}.",
            "numadeck runs text models: choose the text-only checkpoint.",
        )
    return found


def resolve_draft_head(config: Config) -> DraftFamily | None:
    names = config.optional(list[str], "architectures") or []
    for family in DRAFT_FAMILIES:
        is_named = (
            family.architecture in names or config.values.get("model_type") == family.model_type
        )
        if is_named or family.own_key in config.values:
            return family
    return None
