"""Everything to show about a plan before it loads, and the refusal of one that does not fit."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from numadeck.architectures.program import Program
from numadeck.checkpoints.checkpoint import Checkpoint
from numadeck.checkpoints.files import MOST_UNMAPPED
from numadeck.errors import FitError
from numadeck.formats import FORMATS, QUANTS, Format, Quant
from numadeck.hardware.advice import Advice, advise
from numadeck.hardware.devices import ResolvedDevice
from numadeck.hardware.machine import Topology
from numadeck.planning.alternatives import find_alternatives
from numadeck.planning.cache import pages_for
from numadeck.planning.conversions import Conversion, list_conversions
from numadeck.planning.division_review import DivisionReview, review_division
from numadeck.planning.estimate import (
    Estimator,
    MachineSpeeds,
    SpeedEstimate,
    estimate_speed,
    read_limit,
)
from numadeck.planning.executors.executor import Assignment
from numadeck.planning.explanations import Choice, Chosen, list_choices, list_warnings
from numadeck.planning.fit import Credit, Fit, check_fit, shard_weight_bytes, spare_bytes
from numadeck.planning.format_rules import FormatRules
from numadeck.planning.holdings import Holding, list_holdings
from numadeck.planning.machines import Machine
from numadeck.planning.mixing import choose_raised
from numadeck.planning.plan import PAGE, LoadPlan
from numadeck.planning.planner import Planner, build_plan, context_of
from numadeck.planning.spread_review import check_spread_fit, estimate_spread, spread_holdings
from numadeck.planning.spreading import SpreadPlanner
from numadeck.planning.traffic import Traffic, count_traffic, token_bytes
from numadeck.settings import Auto, Settings
from numadeck.units import format_bytes

_FILLED = 0.9


class FormatOption(msgspec.Struct, frozen=True):
    """What one value of `quant` would take, with the other settings unchanged."""

    quant: Quant | Auto
    weight_bytes: int  # Without a draft's, which the peak includes.
    peak_bytes: int
    fits: bool
    token_bytes: int = 0  # Of weights, that decoding one token reads.
    estimate: SpeedEstimate | None = None  # From an empty cache, once the machine is measured.


class DiskTable(msgspec.Struct, frozen=True):
    """It is only looked up, so it stays in its file, and is no part of the fit."""

    name: str
    size_bytes: int


class PlanReview(msgspec.Struct, frozen=True):
    plan: LoadPlan
    draft: LoadPlan | None  # Of a draft model or head. `fit` includes it.
    fit: Fit
    would_fit: tuple[str, ...]  # Changes to the settings; empty when the plan fits.
    choices: dict[Chosen, Choice]
    holdings: tuple[Holding, ...]  # Their bytes add up to `fit.cache_bytes`.
    formats: tuple[FormatOption, ...]
    conversions: tuple[Conversion, ...]
    traffic: Traffic  # From an empty cache.
    advice: tuple[Advice, ...]
    warnings: tuple[str, ...]
    on_disk: tuple[DiskTable, ...] = ()
    division: DivisionReview | None = None  # Where the model could be divided.
    machines: tuple[Machine, ...] = ()  # One for each of the plan's shares.

    @property
    def largest_budget(self) -> int:
        """The `weight_budget` that fills the tightest memory, less a margin for other programs."""
        fit, own = self.fit, sum(shard_weight_bytes(self.plan))
        # A GPU is full by design once the nodes take the rest, so only they can take more.
        placed = self.plan.placed_part
        pools = [pool for pool in fit.pools if not (placed and pool.device)]
        rooms = [(pool.headroom_bytes, pool.needed_bytes, pool.weight_bytes) for pool in pools]
        if len(pools) == len(fit.pools):
            rooms.append((fit.headroom_bytes, fit.peak_bytes, fit.weight_bytes))
        growth = min((_FILLED * free - needed) / held for free, needed, held in rooms if held)
        return max(0, int(own + growth * sum(shard_weight_bytes(placed or self.plan))))

    @property
    def filling_budget(self) -> int | None:
        """The same, or None where there is room for q8_0 or for the source as it is."""
        whole = [each.weight_bytes for each in self.formats if each.quant == "q8_0"]
        whole.append(sum(each.source_bytes for each in self.conversions))
        return self.largest_budget if self.largest_budget < min(whole) else None

    @property
    def disk_note(self) -> str:
        tables = ", ".join(
            f"{each.name} ({format_bytes(each.size_bytes)})" for each in self.on_disk
        )
        return tables and f"Looked up on disk, not loaded: {tables}."


def review_plan(
    checkpoint: Checkpoint,
    program: Program,
    settings: Settings,
    topology: Topology,
    device: ResolvedDevice,
    credit: Credit | None = None,
    formats: Mapping[str, Format] | None = None,
    draft: tuple[Checkpoint, Program] | None = None,
    speeds: MachineSpeeds | None = None,
    machines: tuple[Machine, ...] = (),
) -> PlanReview:
    """Plan and explain. A plan that does not fit is reported here and refused by `require_fit`."""

    def formats_for(changed: Settings) -> Mapping[str, Format] | None:
        """Overrides belong to the `quant` that they were made for."""
        if changed.quant == settings.quant:
            return formats
        if changed.quant == "auto" or FORMATS[changed.quant].error:
            with suppress(FitError):  # Below the budget's floor, the floor is the size to show.
                return choose_raised(checkpoint, program, changed, topology, device, None)
        return None

    def planner_for(changed: Settings) -> tuple[Planner | SpreadPlanner, LoadPlan | None]:
        def leaving_room(beside: LoadPlan | None) -> Planner | SpreadPlanner:
            if machines:
                return SpreadPlanner(checkpoint, program, changed, machines, credit, beside)
            spare = spare_bytes(credit, beside)
            return Planner(checkpoint, program, changed, topology, device, own, spare)

        own = formats_for(changed)
        if draft is None:
            return leaving_room(None), None
        # A draft lies beside the head. Its experts leave the GPU if the model's own must.
        last = replace(device.each[-1], others=())
        for experts in (0, "all"):
            settings = replace(_for_draft(changed, program, draft[1]), cpu_experts=experts)
            beside = build_plan(*draft, settings, topology, last)
            planner = leaving_room(beside)
            if not (draft[1].routings and planner.offload and planner.plan().placed_part):
                break
        return planner, beside

    def fit_beside(plan: LoadPlan, beside: LoadPlan | None) -> Fit:
        if machines:
            return check_spread_fit(plan, program, machines, credit, beside)
        return check_fit(plan, program, topology, device, credit, beside)

    def try_out(changed: Settings) -> tuple[LoadPlan, LoadPlan | None, Fit]:
        planner, beside = planner_for(changed)
        plan = planner.plan()
        return plan, beside, fit_beside(plan, beside)

    def fit_of(changed: Settings) -> Fit:
        return try_out(changed)[2]

    def option(quant: Quant | Auto) -> FormatOption:
        plan, _, fit = try_out(replace(settings, quant=quant))
        size, read = sum(shard_weight_bytes(plan)), token_bytes(plan, program)
        if machines:
            estimate = estimate_spread(plan, program, machines)
        else:
            estimate = estimate_speed(plan, program, speeds, limit) if speeds else None
        return FormatOption(quant, size, fit.peak_bytes, fit.fits, read, estimate)

    planner, draft_plan = planner_for(settings)
    plan = planner.plan()
    fit = fit_beside(plan, draft_plan)
    traffic = count_traffic(plan, program)
    limit = read_limit(plan, traffic, speeds)
    rules = FormatRules(checkpoint, program, settings, device)
    usable = plan.abilities.formats
    if machines:
        holdings = spread_holdings(plan, program, settings, machines)
    else:
        holdings = list_holdings(Assignment(program, settings, device), plan)
    if draft and draft_plan:
        holdings += list_holdings(Assignment(draft[1], settings, device), draft_plan, is_draft=True)
    division = None
    if offload := planner.offload:
        threads = sum(plan.each_part[0].threads)
        estimator = Estimator(plan, program, speeds, limit, threads) if speeds else None
        room = topology.headroom_bytes + sum(credit.node_bytes.values() if credit else ())
        division = review_division(plan, program, settings, device, offload, room, estimator)
    return PlanReview(
        plan=plan,
        draft=draft_plan,
        fit=fit,
        would_fit=() if fit.fits else find_alternatives(settings, plan, fit, topology, fit_of),
        choices=list_choices(plan, program, settings, topology, rules, division),
        holdings=holdings,
        formats=(option("auto"), *(option(each) for each in QUANTS if each in usable)),
        conversions=list_conversions(checkpoint, program, plan),
        traffic=traffic,
        advice=advise(topology, plan.cpus),
        warnings=list_warnings(plan, program, settings, fit, bool(formats)),
        on_disk=_disk_tables(checkpoint, program),
        division=division,
        machines=machines,
    )


def require_fit(review: PlanReview, settings: Settings) -> None:
    """Raise `FitError`, saying what would fit, unless the plan fits or the user overrides."""
    if review.fit.fits or settings.overcommit:
        return
    remedy = (
        f"It would fit with {', or with '.join(review.would_fit)}."
        if review.would_fit
        else "No format or context makes it fit: free memory or choose a smaller model."
    )
    raise FitError(" ".join(review.fit.problems), f"{remedy} Set overcommit to load it anyway.")


def _disk_tables(checkpoint: Checkpoint, program: Program) -> tuple[DiskTable, ...]:
    sizes = Counter[str]()
    for lookup in program.lookups:
        stored = sum(checkpoint.tensors[name].stored_bytes for name in lookup.tensors)
        sizes[lookup.name] += stored if stored > MOST_UNMAPPED else 0
    return tuple(DiskTable(name, size) for name, size in sizes.items() if size)


def _for_draft(settings: Settings, target: Program, draft: Program) -> Settings:
    """A draft follows every reply as far as its own context reaches, and needs no more pages."""
    longest = context_of(target, settings)
    context, tokens = min(longest, draft.max_context), settings.cache_tokens
    if tokens and context < longest:
        parallel = min(settings.parallel, settings.batch, longest)
        tokens = min(tokens, parallel * pages_for(context) * PAGE)
    own = replace(settings, role_placement={}, weight_budget=None, device_layers="all")
    return replace(own, context=context, cache_tokens=tokens)
