"""Which formats of a model fit this machine, and how fast each would be, from headers alone."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from numadeck.checkpoints.choices import ChoiceNeededError
from numadeck.errors import CancelledError, NumadeckError, UnsupportedModelError
from numadeck.formats import FORMATS
from numadeck.hardware.devices import resolve_device, with_other_gpus
from numadeck.hardware.topology import read_topology
from numadeck.loading.inspection import inspect_model
from numadeck.monitor import Monitor, Quiet
from numadeck.planning.estimate import estimate_speed, read_limit
from numadeck.planning.fit import Credit, check_fit, spare_bytes
from numadeck.planning.planner import build_plan
from numadeck.planning.traffic import count_traffic
from numadeck.protocol.rating import Rating, Way
from numadeck.records.speeds import stored_speeds
from numadeck.settings import Auto, Quant, Settings
from numadeck.settings.parser import parse_settings

_SMALLER: tuple[Quant, ...] = ("q5_k", "q4_k", "q4_0")
# These were chosen for one model.
_OWN = (
    "task", "pooling", "draft", "adapter", "head_quant", "weight_budget", "role_placement",
    "cpu_experts", "device_layers",
)  # fmt: skip


class _Unheard(Quiet):
    """A model's warnings belong to its load, not to a list of many."""

    def warn(self, message: str) -> None:
        pass


def rate_models(
    models: Iterable[str], settings: Settings, monitor: Monitor, credit: Credit | None = None
) -> Iterator[Rating]:
    """On the device, threads and context of `settings`. A `quant` there is the only one tried."""
    settings = parse_settings(dict.fromkeys(_OWN), settings)
    resolve_device(settings)  # A wrong device is no fault of any model.
    for model in models:
        monitor.check()
        try:
            yield _rate(replace(settings, model=model), _Unheard(monitor), credit)
        except CancelledError:
            raise
        except ChoiceNeededError as error:
            yield Rating(model, problem=f"It holds {len(error.choices)} models to choose from.")
        except NumadeckError as error:
            is_supported = not isinstance(error, UnsupportedModelError)
            yield Rating(model, problem=error.cause, is_supported=is_supported)


def _rate(settings: Settings, monitor: Monitor, credit: Credit | None) -> Rating:
    inspection = inspect_model(settings.model, "auto", monitor)
    program, generates = inspection.mapped.program, inspection.mapped.task == "generate"
    topology, first = read_topology(), resolve_device(settings)
    ways: list[Way] = []
    quants: list[Quant | Auto] = [settings.quant]
    limit = None
    for quant in quants:
        monitor.check()
        own = replace(settings, quant=quant)
        planned, spare = (inspection.checkpoint, program, own, topology), spare_bytes(credit)
        plan = build_plan(*planned, device := first, spare=spare)
        if plan.parts and (device := with_other_gpus(first, own)).others:
            plan = build_plan(*planned, device, spare=spare)
        speeds = stored_speeds(topology, device, settings.isa) if generates else None
        layers = [w for w in plan.weights if w.role in ("up", "down", "query", "output")]
        if not ways:
            limit = read_limit(plan, count_traffic(plan, program), speeds)
            # Rounding a quantized source again would lose more than another download.
            stored = (FORMATS.get(weight.source_encoding) for weight in layers)
            if quant == "auto" and not any(each and each.bits < 8 for each in stored):
                quants += _SMALLER
        fit = check_fit(plan, program, topology, device, credit)
        label = " + ".join(sorted({each.format for each in layers})) if quant == "auto" else quant
        estimate = estimate_speed(plan, program, speeds, limit) if speeds else None
        ways.append(Way(quant, label, fit.peak_bytes, fit.fits, estimate))
    return Rating(settings.model, inspection.mapped.summary.parameters, generates, tuple(ways))
