"""From a model's address to a preview of its load, without touching a weight."""

from collections.abc import Mapping
from dataclasses import dataclass

from msgspec.structs import asdict

from numadeck.architectures.mapping import MappedModel, map_checkpoint
from numadeck.checkpoints.checkpoint import Checkpoint
from numadeck.checkpoints.opening import open_checkpoint
from numadeck.errors import SettingsError
from numadeck.generation.preview import Preview
from numadeck.generation.random_weights import open_random
from numadeck.generation.shapes import random_source
from numadeck.hardware.devices import resolve_device
from numadeck.hardware.topology import read_topology
from numadeck.monitor import Monitor
from numadeck.planning.fit import Credit
from numadeck.planning.mixing import choose_raised
from numadeck.planning.review import review_plan
from numadeck.settings import Auto, Settings, Task
from numadeck.settings_parser import parse_settings


@dataclass(frozen=True)
class Inspection:
    """An opened and mapped checkpoint. Keep it while other settings change."""

    checkpoint: Checkpoint
    mapped: MappedModel
    warnings: tuple[str, ...] = ()


class _WarningCollector(Monitor):
    def __init__(self) -> None:
        super().__init__()
        self.warnings: list[str] = []

    def warn(self, message: str) -> None:
        self.warnings.append(message)


def inspect_model(model: str, task: Task | Auto, monitor: Monitor) -> Inspection:
    if (source := random_source(model)) is None:
        checkpoint = open_checkpoint(model, monitor)
    else:
        checkpoint = open_random(source, task, monitor)
    monitor.check()
    collector = _WarningCollector()
    mapped = map_checkpoint(checkpoint, task, collector)
    return Inspection(checkpoint, mapped, tuple(collector.warnings))


def preview_load(
    inspection: Inspection,
    settings: Settings,
    credit: Credit | None = None,
    sensitivity: Mapping[str, float] | None = None,
) -> Preview:
    """`credit` is the memory of a model about to be replaced; `sensitivity` guides a mixed plan."""
    parse_settings(asdict(settings))  # They may have been built directly, or come over a stream.
    checkpoint, mapped = inspection.checkpoint, inspection.mapped
    if settings.draft and mapped.task != "generate":
        raise SettingsError(
            f"Drafting speeds up generation, but the task is {mapped.task}.", "Turn draft off."
        )
    device = resolve_device(settings)
    topology = read_topology()
    formats = choose_raised(checkpoint, mapped.program, settings, topology, device, sensitivity)
    review = review_plan(checkpoint, mapped.program, settings, topology, device, credit, formats)
    return Preview(
        settings=settings,
        name=checkpoint.name,
        summary=mapped.summary,
        tensors=mapped.tensors,
        layout=mapped.program.layout,
        download_bytes=checkpoint.download_bytes,
        device=device,
        review=review,
        warnings=(*inspection.warnings, *review.warnings),
    )
