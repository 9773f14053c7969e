"""From a model's address to a preview of its load, without touching a weight."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from msgspec.structs import asdict

from numadeck.architectures.adapting import adapt
from numadeck.architectures.mapping import MappedModel, map_checkpoint
from numadeck.architectures.program import weights_in
from numadeck.backends.spread.survey import survey
from numadeck.checkpoints.adapters.adapter import Adapter
from numadeck.checkpoints.checkpoint import Checkpoint, Wanted
from numadeck.checkpoints.opening import open_adapter, open_checkpoint, open_model
from numadeck.errors import CheckpointError, SettingsError
from numadeck.hardware.devices import ResolvedDevice, resolve_device, with_other_gpus
from numadeck.hardware.topology import read_topology
from numadeck.loading.draft import Draft, open_draft, own_draft
from numadeck.loading.embedding import choose_recipe, require_usable
from numadeck.loading.random_weights import open_random
from numadeck.monitor import Monitor, WarningCollector
from numadeck.planning.fit import Credit
from numadeck.planning.machines import Machine
from numadeck.planning.mixing import choose_raised
from numadeck.planning.plan import LoadPlan
from numadeck.planning.review import PlanReview, review_plan
from numadeck.protocol.preview import Preview
from numadeck.protocol.shapes import random_source
from numadeck.records.speeds import stored_speeds
from numadeck.settings import Auto, Settings, Task
from numadeck.settings.parser import parse_settings


@dataclass(frozen=True)
class Inspection:
    """An opened and mapped checkpoint. Keep it while other settings change."""

    checkpoint: Checkpoint
    mapped: MappedModel
    warnings: tuple[str, ...] = ()
    drafts: dict[str, Draft] = field(default_factory=dict)  # Those opened so far, by address.

    def draft_for(self, settings: Settings, monitor: Monitor) -> Draft | None:
        """None unless the settings draft with weights, for a model that generates."""
        address = (settings.draft or "").strip()
        if address.lower() in ("", "lookup") or self.mapped.task != "generate":
            return None
        if address not in self.drafts:
            self.drafts[address] = (
                own_draft(self.checkpoint, self.mapped)
                if address.lower() == "mtp"
                else open_draft(address, self.mapped.program, monitor)
            )
        return self.drafts[address]

    def tensors_here(self, plan: LoadPlan, draft: Draft | None) -> Wanted:
        """Those that this machine reads."""
        if not plan.shares:
            return None
        program, share = self.mapped.program, plan.shares[-1]
        names = program.section(share.start, share.stop).tensors
        if draft and draft.prediction:  # It looks up the embedding too.
            read = weights_in(
                (
                    draft.program.weights,
                    draft.prediction.token_norm,
                    draft.prediction.state_norm,
                    program.prologue,
                )
            )
            names |= {source.tensor for weight in read for source in weight.sources}
        return names


def inspect_model(
    model: str, task: Task | Auto, monitor: Monitor, adapter: str | None = None
) -> Inspection:
    checkpoint, lora = _open(model, task, adapter, monitor)
    monitor.check()
    collector = WarningCollector()
    if lora:
        checkpoint, mapped = adapt(checkpoint, lora, task, collector)
    else:
        mapped = map_checkpoint(checkpoint, task, collector)
    return Inspection(checkpoint, mapped, tuple(collector.warnings))


def inspect_settings(settings: Settings, monitor: Monitor) -> Inspection:
    return inspect_model(settings.model, settings.task, monitor, settings.adapter)


def _open(
    model: str, task: Task | Auto, adapter: str | None, monitor: Monitor
) -> tuple[Checkpoint, Adapter | None]:
    source = random_source(model)
    opened = open_model(model, monitor) if source is None else open_random(source, task, monitor)
    if adapter and (source is not None or isinstance(opened, Adapter)):
        raise SettingsError(
            f"An adapter needs a whole model with real weights, which {opened.name} is not.",
            "Turn the adapter off, or choose its base as the model.",
            setting="adapter",
        )
    if not isinstance(opened, Adapter):
        return opened, open_adapter(adapter, monitor) if adapter else None
    base = opened.base
    try:
        return open_checkpoint(base, monitor), opened
    except CheckpointError as error:
        raise CheckpointError(
            f"The base of the adapter {opened.name} cannot be opened. {error.cause}",
            "Give the base as the model, and this as the adapter.",
        ) from None


def preview_load(
    inspection: Inspection,
    settings: Settings,
    credit: Credit | None = None,
    sensitivity: Mapping[str, float] | None = None,
    monitor: Monitor | None = None,
) -> Preview:
    """`credit` is the memory of a model about to be replaced; `sensitivity` guides a mixed plan."""
    parse_settings(asdict(settings))  # They may have been built directly, or come over a stream.
    checkpoint, mapped = inspection.checkpoint, inspection.mapped
    if settings.draft and mapped.task != "generate":
        raise SettingsError(
            f"Drafting speeds up generation, but the task is {mapped.task}.",
            "Turn draft off.",
            setting="draft",
        )
    recipe, set_aside = choose_recipe(checkpoint.embedding, settings, mapped.summary.hidden_size)
    if mapped.task == "embed":
        require_usable(recipe)
    device = resolve_device(settings)
    topology = read_topology()
    draft = inspection.draft_for(settings, Monitor())
    beside = (draft.checkpoint, draft.program) if draft else None

    def review_on(device: ResolvedDevice) -> PlanReview:
        planned = checkpoint, mapped.program, settings, topology, device
        formats = choose_raised(*planned, sensitivity)
        speeds = stored_speeds(topology, device, settings.isa)
        return review_plan(*planned, credit, formats, beside, speeds, machines)

    machines: tuple[Machine, ...] = ()
    if settings.hosts:
        device = with_other_gpus(device, settings)
        machines = survey(settings, topology, device, monitor or Monitor())
    review = review_on(device)
    is_short = not machines and (review.plan.parts or not review.fit.fits)
    if is_short and (wider := with_other_gpus(device, settings)) != device:
        device, review = wider, review_on(wider)
    return Preview(
        settings=settings,
        name=checkpoint.name,
        summary=mapped.summary,
        tensors=mapped.tensors,
        layout=mapped.program.layout,
        download_bytes=checkpoint.missing_bytes(inspection.tensors_here(review.plan, draft))
        + (draft.checkpoint.download_bytes if draft and not draft.prediction else 0),
        device=device,
        review=review,
        warnings=(
            *inspection.warnings,
            *set_aside,
            *(draft.warnings if draft else ()),
            *review.warnings,
        ),
        pooling=" and ".join(recipe.modes).replace("_", " "),
    )
