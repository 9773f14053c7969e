"""What the settings of a plan resolved to and why, and the warnings that it deserves."""

from typing import Literal

import msgspec

from numadeck.architectures.program import Program
from numadeck.hardware.machine import Topology
from numadeck.planning.division_review import DivisionReview
from numadeck.planning.fit import Fit
from numadeck.planning.format_rules import FormatRules
from numadeck.planning.mixing import calibratable, raisable
from numadeck.planning.plan import LoadPlan
from numadeck.planning.shards import choose_shards, describe_shards
from numadeck.planning.spread_review import UNTRUSTED_NETWORK, describe_shares
from numadeck.settings import Settings

Chosen = Literal[
    "nodes", "threads", "quant", "head_quant", "kv", "context", "cache_tokens", "parallel",
    "device_layers", "cpu_experts", "host_layers",
]  # fmt: skip


class Choice(msgspec.Struct, frozen=True):
    value: str
    reason: str


def list_choices(
    plan: LoadPlan,
    program: Program,
    settings: Settings,
    topology: Topology,
    rules: FormatRules,
    division: DivisionReview | None,
) -> dict[Chosen, Choice]:
    def formats_of(*, ends: bool) -> str:
        found = (
            planned.format
            for weight, planned in zip(program.weights, plan.weights, strict=True)
            if not weight.is_vector and weight.role != "router"
            if (weight.role in ("embedding", "head")) == ends
        )
        return " + ".join(sorted(set(found)))

    shards = choose_shards(settings, topology)
    if settings.context is not None:
        context_reason = "chosen explicitly"
    elif plan.cache.context == program.max_context:
        context_reason = "the model's own limit"
    else:
        context_reason = f"a modest default; the model allows {program.max_context:,}"
    tokens_reason = (
        "chosen explicitly" if settings.cache_tokens else "one context, which all replies share"
    )
    if plan.cache.parallel < settings.parallel:
        parallel_reason = f"lowered from {settings.parallel}: a step has no more tokens"
    elif settings.parallel == Settings().parallel:
        parallel_reason = "the default; replies in one step share each read of the weights"
    else:
        parallel_reason = "chosen explicitly"
    choices: dict[Chosen, Choice] = {
        "nodes": Choice(describe_shards(plan.each_part[0].shards), shards.nodes_reason),
        "threads": Choice(
            str(sum(len(each.cpus) for each in shards.shards)), shards.threads_reason
        ),
        "quant": Choice(formats_of(ends=False), rules.quant_reason),
        "head_quant": Choice(formats_of(ends=True), rules.head_reason),
        "kv": Choice(*rules.kv),
        "context": Choice(str(plan.cache.context), context_reason),
        "cache_tokens": Choice(str(plan.cache.tokens), tokens_reason),
        "parallel": Choice(str(plan.cache.parallel), parallel_reason),
    }
    if division and plan.parts:
        choices["device_layers"] = Choice(str(division.device_layers), division.layers_reason)
        if division.expert_layers:
            choices["cpu_experts"] = Choice(str(division.cpu_experts), division.experts_reason)
    if plan.shares:
        why = "chosen explicitly" if settings.host_layers else "by free memory and measured speed"
        reason = f"{why}; they add room and serve more users, but make one no faster"
        choices["host_layers"] = Choice(describe_shares(plan), reason)
    return choices


def list_warnings(
    plan: LoadPlan, program: Program, settings: Settings, fit: Fit, is_mixed: bool
) -> tuple[str, ...]:
    found = [UNTRUSTED_NETWORK] if plan.shares else []
    if settings.host_layers and not plan.shares:
        found.append("host_layers has no effect without hosts.")
    if settings.overcommit and not fit.fits:
        found.append(" ".join((*fit.problems, "It may run out of memory: overcommit is set.")))
    if plan.cache.context > program.max_context:
        found.append(
            f"The context of {plan.cache.context:,} exceeds the {program.max_context:,} tokens "
            "that this model was made for; replies may degrade past that."
        )
    if (
        not settings.calibrate
        and not is_mixed
        and (settings.calibration_text or settings.calibration != "auto")
    ):
        found.append("The calibration's method and text have no effect while calibrate is off.")
    if settings.threads and settings.threads < (shards := len(plan.each_part[0].shards)):
        found.append(f"Running {shards} threads, because each shard needs one.")
    if settings.calibrate and not calibratable(plan):
        found.append(
            "calibrate has no effect, because nothing is being rounded to 6 bits or fewer."
        )
    if settings.weight_budget and not is_mixed and not raisable(plan):
        found.append("weight_budget has no effect, because no layer is rounded to 6 bits or fewer.")
    abilities = plan.abilities
    if settings.cpu_experts and not program.routings:
        found.append("cpu_experts has no effect, because this model has no experts.")
    if not abilities.places_memory and (settings.nodes or settings.cpus):
        found.append(
            f"The {plan.backend} backend binds neither memory nor threads to the chosen nodes."
        )
    for name in ("isa", "compile", "layout", "memory_fraction", "cpu_experts", "device_layers"):
        is_set = getattr(settings, name) not in (getattr(Settings(), name), "off")
        if is_set and not abilities.takes(name):
            found.append(f"The setting {name} has no effect on the {plan.backend} backend.")
    return tuple(found)
