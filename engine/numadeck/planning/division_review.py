"""What to show of a model's division: the one chosen and why, and all the others for a slider."""

from collections import Counter

import msgspec

from numadeck.architectures.dividing import layer_places
from numadeck.architectures.operations import RouteExperts
from numadeck.architectures.program import Program
from numadeck.hardware.devices import HOST, ResolvedDevice
from numadeck.planning.estimate import Estimator, SpeedEstimate, speeds_key
from numadeck.planning.offload import Offload
from numadeck.planning.parts import operation_owners
from numadeck.planning.plan import LoadPlan
from numadeck.settings import Settings


class DivisionOption(msgspec.Struct, frozen=True):
    """Its sizes are reckoned from the undivided plan, so they are close but not exact."""

    device_layers: int
    cpu_experts: int
    device_bytes: int
    host_bytes: int
    fits: bool
    estimate: SpeedEstimate | None = None


class DivisionReview(msgspec.Struct, frozen=True):
    layers: int
    expert_layers: int
    device_layers: int
    cpu_experts: int
    layers_reason: str
    experts_reason: str
    options: tuple[DivisionOption, ...]  # From all on the CPU to all on the GPUs.

    def describe(self, device_layers: int, cpu_experts: int) -> str:
        if device_layers < self.layers:
            return f"{device_layers} of {self.layers} layers on the GPU" + (
                ", no experts" if 0 < self.expert_layers == cpu_experts and device_layers else ""
            )
        if cpu_experts == 0:
            return "All on the GPU"
        if cpu_experts == self.expert_layers:
            return "All experts on the CPU"
        return f"Experts of {cpu_experts} of {self.expert_layers} layers on the CPU"


def review_division(
    plan: LoadPlan,
    program: Program,
    settings: Settings,
    device: ResolvedDevice,
    offload: Offload,
    host_room: int,
    estimator: Estimator | None,
) -> DivisionReview:
    keys = [speeds_key(each.backend, each.name) for each in (*device.each, HOST)]
    options = []
    for division in offload.notches():
        on_gpus, on_host, fits = offload.needs(division)
        is_shared = device.is_unified or device.kind == "cpu"
        estimate = None
        if estimator:
            owners = [keys[owner] for owner in offload.owners(division)]
            estimate = estimator.estimate(owners, streams=division.streams)
        fits = fits and on_host + is_shared * on_gpus <= host_room
        count = offload.layers - division.first
        options.append(
            DivisionOption(count, division.cpu_experts, on_gpus, on_host, fits, estimate)
        )
    layers, cpu_experts = _planned_counts(plan, program)
    return DivisionReview(
        offload.layers,
        len(offload.expert_layers),
        layers.total(),
        cpu_experts,
        _layers_reason(settings, device, layers, offload.layers),
        _experts_reason(plan, settings, cpu_experts),
        tuple(options),
    )


def _planned_counts(plan: LoadPlan, program: Program) -> tuple[Counter[str], int]:
    """How many layers each torch device has, and how many have their experts on the host."""
    homes, away = {}, set()
    owners = (plan.each_part[owner] for owner in operation_owners(plan))
    for op, layer, part in zip(program.operations, layer_places(program), owners, strict=False):
        if part.placed_part is None and 0 <= layer < len(program.layers):
            homes[layer] = part.label
        elif isinstance(op, RouteExperts):
            away.add(layer)
    return Counter(homes.values()), len(away)


def _layers_reason(
    settings: Settings, device: ResolvedDevice, layers: Counter[str], most: int
) -> str:
    asked, count = settings.device_layers, layers.total()
    if isinstance(asked, int) and count < min(asked, most):
        reason = f"lowered from {asked}: layers that share a cache stay together"
    elif asked is not None:
        reason = "chosen explicitly"
    elif device.is_unified:
        reason = "the GPU's memory is the host's, so dividing would gain no room"
    else:
        reason = "all of them fit" if count == most else "as many as fit beside the head"
    shares = " and ".join(f"{own} on {name}" for name, own in layers.items())
    return f"{reason}; {shares}, by their free memory" if len(layers) > 1 else reason


def _experts_reason(plan: LoadPlan, settings: Settings, count: int) -> str:
    if settings.cpu_experts is not None:
        reason = "chosen explicitly"
    elif count:
        reason = "the fewest that leave room for attention, the caches and the head"
    else:
        reason = "none has to leave"
    if any(part.stream_bytes for part in plan.parts):
        return f"{reason}; they visit the GPU for long prompts"
    if count and plan.batch <= Settings().batch:
        return f"{reason}; with a larger batch they could visit the GPU for long prompts"
    return reason
