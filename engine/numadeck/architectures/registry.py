"""The supported families, and how a config picks one."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from numadeck.architectures.config import Config
from numadeck.architectures.draft_heads.medusa import medusa
from numadeck.architectures.draft_heads.mlp_speculator import mlp_speculator
from numadeck.architectures.families import (
    baichuan,
    bert,
    bloom,
    chatglm,
    deepseek_v3,
    deepseek_v4,
    falcon,
    gemma3,
    gemma4,
    glm4,
    glm4_moe,
    glm4_moe_lite,
    glm5,
    glm5_next,
    gpt2,
    gpt_oss,
    granite,
    granitemoe,
    laguna,
    lfm2,
    llama,
    minimax_m2,
    minimax_m3,
    ministral3,
    mistral,
    mixtral,
    muse_glimmer,
    nemotron_h,
    phi3,
    qwen,
    qwen2,
    qwen2_moe,
    qwen3,
    qwen3_5,
    qwen3_moe,
    qwen3_next,
    qwen4_exp,
    smollm3,
)
from numadeck.architectures.family import DraftFamily, Family, Wrapper
from numadeck.architectures.gguf.file import GgufFile
from numadeck.architectures.gguf.form import Gguf
from numadeck.architectures.tasks import TASK_SUFFIXES, task_named_by
from numadeck.checkpoints.gguf.checkpoint import RANKING
from numadeck.errors import UnsupportedModelError
from numadeck.settings import Task

FAMILIES = (
    llama.FAMILY,
    mistral.FAMILY,
    ministral3.FAMILY,
    smollm3.FAMILY,
    granite.FAMILY,
    qwen.FAMILY,
    qwen2.FAMILY,
    qwen3.FAMILY,
    chatglm.FAMILY,
    glm4.FAMILY,
    baichuan.FAMILY,
    bloom.FAMILY,
    falcon.FAMILY,
    phi3.FAMILY,
    gemma3.FAMILY,
    gemma4.FAMILY,
    gemma4.UNIFIED,
    muse_glimmer.FAMILY,
    gpt2.FAMILY,
    mixtral.FAMILY,
    qwen2_moe.FAMILY,
    qwen3_moe.FAMILY,
    granitemoe.FAMILY,
    gpt_oss.FAMILY,
    laguna.FAMILY,
    minimax_m2.FAMILY,
    minimax_m3.FAMILY,
    glm4_moe.FAMILY,
    deepseek_v3.FAMILY,
    glm4_moe_lite.FAMILY,
    glm5.FAMILY,
    deepseek_v4.FAMILY,
    qwen3_next.FAMILY,
    qwen3_5.FAMILY,
    qwen3_5.EXPERTS,
    qwen4_exp.FAMILY,
    glm5_next.FAMILY,
    lfm2.FAMILY,
    lfm2.EXPERTS,
    nemotron_h.FAMILY,
    bert.FAMILY,
    bert.XLM_ROBERTA,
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
    wrapper: Wrapper | None = None


_BY_ARCHITECTURE = {
    stem + suffix: Resolution(family, stem + suffix, task)
    for family in FAMILIES
    for stem in (family.name, *family.other_stems)
    for suffix, task in TASK_SUFFIXES.items()
} | {
    name: Resolution(family, name, family.task)
    for family in FAMILIES
    for name in family.architectures
}
_BY_TYPE = {
    kind: family for family in FAMILIES for kind in (family.model_type, *family.other_types)
}
_ENDING = re.compile(r"(For[A-Z]\w+|LMHeadModel|Model)$")
_WRAPPED = "ForConditionalGeneration"
_WRAPPERS = [(wrapper, family) for family in FAMILIES for wrapper in family.wrappers]


def supported_architectures() -> list[str]:
    own = [name for family in FAMILIES for name in family.architectures]
    return own + [wrapper.stem + _WRAPPED for wrapper, _ in _WRAPPERS]


def unknown_architecture(subject: str, name: str, known: Iterable[str]) -> UnsupportedModelError:
    """Endings that most names share would make them all look alike."""
    stems = {_ENDING.sub("", each).lower(): each for each in known}
    stem = _ENDING.sub("", name[:80]).lower()
    nearest = ", ".join(stems[each] for each in get_close_matches(stem, stems, cutoff=0.5))
    listing = "The manual's page on families lists them all."
    return UnsupportedModelError(
        f"{subject} is not supported.",
        f"The nearest that are: {nearest}."
        if nearest
        else f"No supported one is like it. {listing}",
    )


def gguf_forms(architecture: str) -> list[tuple[Family, Gguf]]:
    """Those that ask for more than the name come last."""
    forms = [(family, form) for family in FAMILIES for form in family.gguf]
    found = [each for each in forms if each[1].architecture == architecture]
    if not found:
        known = (form.architecture for _, form in forms)
        subject = f"A GGUF of the {architecture:.80} architecture"
        raise unknown_architecture(subject, architecture, known)
    return sorted(found, key=lambda each: each[1].matches is not None)


def resolve_gguf(file: GgufFile) -> tuple[Resolution, Gguf]:
    forms = gguf_forms(file.metadata.architecture)
    family, form = next(
        each for each in forms[::-1] if not each[1].matches or each[1].matches(file)
    )
    pooling = file.get(".pooling_type", int)
    if not pooling:
        return Resolution(family, family.architectures[0], family.task), form
    ending = "ForSequenceClassification" if pooling == RANKING else "Model"
    return Resolution(family, family.name + ending, TASK_SUFFIXES[ending]), form


def resolve(config: Config) -> Resolution:
    """The first supported entry of `architectures`, else the family of `model_type`."""
    names = config.optional(list[str], "architectures") or []
    model_type = config.optional(str, "model_type")
    if wrapped := _resolve_wrapper(config, names, model_type):
        return wrapped
    found = next((_BY_ARCHITECTURE[name] for name in names if name in _BY_ARCHITECTURE), None)
    if found is None:
        family = _BY_TYPE.get(model_type or "")
        if family is None and (head := resolve_draft_head(config)):
            raise UnsupportedModelError(
                f"A {head.architecture} only drafts tokens for another model.",
                "Load the model that it was trained for, and give this one as the draft.",
            )
        if family is None:
            stated = ", ".join(names) or model_type or "A config that names no architecture"
            raise unknown_architecture(stated, (*names, stated)[0], supported_architectures())
        task = task_named_by(names[0]) if names else family.task
        found = Resolution(family, family.architectures[0], task)
    if any(config.values.get(key) is not None for key in ("visual", "vision_config")):
        raise UnsupportedModelError(
            f"This {found.architecture} is a vision variant of {found.family.name} "
            "whose decoder numadeck cannot run apart.",
            "Choose the text-only checkpoint.",
        )
    return found


def _resolve_wrapper(config: Config, names: list[str], model_type: str | None) -> Resolution | None:
    text = config.optional(dict[str, Any], "text_config")
    by_name = sorted(_WRAPPERS, key=lambda each: each[0].stem + _WRAPPED not in names)
    for wrapper, usual in by_name if text is not None else ():
        own = [wrapper.stem + suffix for suffix in (_WRAPPED, *TASK_SUFFIXES)]
        name = next((name for name in names if name in own), None)
        if name or wrapper.model_type == model_type:
            inner = Config(text or {}).optional(str, "model_type") or usual.model_type
            if inner not in _BY_TYPE and inner != wrapper.model_type:
                subject = f"The {inner:.80} decoder inside this {wrapper.stem}"
                raise unknown_architecture(subject, inner, _BY_TYPE)
            task = task_named_by(name or "")
            return Resolution(_BY_TYPE.get(inner, usual), name or own[0], task, wrapper)
    return None


def resolve_draft_head(config: Config) -> DraftFamily | None:
    names = config.optional(list[str], "architectures") or []
    for family in DRAFT_FAMILIES:
        is_named = (
            family.architecture in names or config.values.get("model_type") == family.model_type
        )
        if is_named or family.own_key in config.values:
            return family
    return None
