"""Identity, selection, streams, randomness and autocast, alike on every kind of device."""

from __future__ import annotations

import operator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, TypeVar, cast

import psutil

from numadeck.errors import SettingsError
from numadeck.hardware.devices import DeviceChoice, default_dtype, parse_device, parse_dtype
from numadeck.hardware.probe import Probe, import_torch, torch_module
from numadeck.hardware.target import (
    LACKS,
    DeviceLike,
    make_current,
    target,
    target_for_rank,
    target_with,
)
from numadeck.settings import Dtype

if TYPE_CHECKING:
    import torch

ModuleT = TypeVar("ModuleT", bound="torch.nn.Module")


def torch_dtype(dtype: Dtype) -> torch.dtype:
    name = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}[dtype]
    return cast("torch.dtype", getattr(import_torch(), name))


def current_device() -> str:
    """The selected device, else the one that Auto picks, as torch spells it."""
    return target().name


def select_device(device: DeviceLike = None) -> str:
    """Make a device current. Without an index, distributed ranks take the usable ones in turn."""
    choice = target_for_rank(device, Probe())
    make_current(choice)
    return choice.name


def device_count(device: DeviceLike = None) -> int:
    """How many devices of this kind there are; 0 for a kind that is absent."""
    named = None if device is None or isinstance(device, int) else parse_device(str(device))
    return len(Probe().survey(named[0] if named else target().kind).devices)


def device_name(device: DeviceLike = None) -> str:
    """The maker's name for the device."""
    return target(device).facts.model


def capability(device: DeviceLike = None) -> tuple[int, int] | None:
    """CUDA's compute capability; None elsewhere."""
    return target(device).facts.capability


def properties(device: DeviceLike = None) -> dict[str, Any]:
    """Name, memory, capability, bf16 support and processor count (None where unknown)."""
    choice = target(device)
    processors = psutil.cpu_count() if choice.kind == "cpu" else None
    if choice.kind in ("cuda", "npu"):
        own = torch_module(choice.kind).get_device_properties(choice.index)
        processors = getattr(own, "multi_processor_count", None)
    return {
        "device": choice.name,
        "name": choice.facts.model,
        "total_memory": choice.facts.total_bytes,
        "capability": choice.facts.capability,
        "supports_bf16": choice.facts.supports_bf16,
        "processors": processors,
    }


def lacks(device: DeviceLike = None) -> dict[str, str]:
    """The features that this device does not have, each with the reason."""
    return {str(feature): why for feature, why in LACKS[target(device).kind].items()}


def can_access_peer(device: DeviceLike, peer: DeviceLike) -> bool:
    """Whether `device` reads `peer`'s memory directly. A device reads its own."""
    first, second = target(device), target(peer)
    return first.kind == second.kind and Probe().peer_access(first.kind, first.index, second.index)


def utilization(device: DeviceLike = None) -> float | None:
    """Percent busy, or None where the device or its monitoring library cannot tell."""
    choice = target(device)
    if choice.kind == "cpu":
        return float(psutil.cpu_percent(interval=0.1))
    if "utilization" in LACKS[choice.kind]:
        return None
    try:
        return float(torch_module(choice.kind).utilization(choice.index))
    except Exception:  # NVML, AMD SMI and Ascend's DCMI share no error type.
        return None


def to_device(module: ModuleT, device: DeviceLike = None) -> ModuleT:
    return module.to(target(device).name)


def new_stream(device: DeviceLike = None, priority: int = 0) -> Any:
    choice = target_with("streams", device)
    return torch_module(choice.kind).Stream(choice.index, priority=priority)


def current_stream(device: DeviceLike = None) -> Any:
    choice = target_with("streams", device)
    return torch_module(choice.kind).current_stream(choice.index)


def use_stream(stream: Any) -> AbstractContextManager[Any]:
    """A context in which work goes to `stream`."""
    choice = target_with("streams", stream.device)
    return cast(AbstractContextManager[Any], torch_module(choice.kind).stream(stream))


def new_event(device: DeviceLike = None, *, timing: bool = False) -> Any:
    return torch_module(target_with("events", device).kind).Event(enable_timing=timing)


def synchronize(device: DeviceLike = None) -> None:
    """Wait for all queued work. The CPU never has any."""
    choice = target(device)
    if choice.kind != "cpu":
        import_torch().accelerator.synchronize(choice.index)


def manual_seed(seed: int, device: DeviceLike = None) -> None:
    """Seed one device's generator and no other."""
    _seed(target(device), operator.index(seed))


def manual_seed_all(seed: int) -> None:
    """Seed the CPU and every accelerator."""
    import_torch().manual_seed(seed)


def seed(device: DeviceLike = None) -> int:
    """Seed one device's generator at random, and return the seed."""
    chosen = int(import_torch().Generator().seed())
    manual_seed(chosen, device)
    return chosen


def seed_all() -> int:
    """Seed the CPU and every accelerator at random, and return the seed."""
    return int(import_torch().seed())


def get_rng_state(device: DeviceLike = None) -> torch.Tensor:
    choice = target(device)
    if choice.kind == "cpu":
        return cast("torch.Tensor", import_torch().get_rng_state())
    return cast("torch.Tensor", torch_module(choice.kind).get_rng_state(choice.name))


def set_rng_state(state: torch.Tensor, device: DeviceLike = None) -> None:
    choice = target(device)
    if choice.kind == "cpu":
        import_torch().set_rng_state(state)
    else:
        torch_module(choice.kind).set_rng_state(state, choice.name)


def get_rng_state_all() -> dict[str, torch.Tensor]:
    """By device name, the states of the CPU and of every usable device of the current kind."""
    names = ["cpu", *(target(index).name for index in Probe().survey(target().kind).usable)]
    return {name: get_rng_state(name) for name in names}


def set_rng_state_all(states: dict[str, torch.Tensor]) -> None:
    for name, state in states.items():
        set_rng_state(state, name)


def autocast(
    device: DeviceLike = None, dtype: str | torch.dtype = "auto", *, enabled: bool = True
) -> AbstractContextManager[Any]:
    """Mixed precision: by default in the device's own dtype, and in bf16 on the CPU."""
    choice = target(device)
    default = "bf16" if choice.kind == "cpu" else default_dtype(choice)[0]
    chosen = parse_dtype(str(dtype).removeprefix("torch.")) or default
    if chosen == "fp32" and enabled:
        raise SettingsError("Autocast cannot narrow to fp32.", "Use bf16 or fp16.")
    context = import_torch().autocast(choice.kind, torch_dtype(chosen), enabled=enabled)
    return cast(AbstractContextManager[Any], context)


def _seed(choice: DeviceChoice, value: int) -> None:
    module = torch_module(choice.kind)
    if choice.kind == "cpu":
        import_torch().default_generator.manual_seed(value)
    elif choice.kind == "mps":
        module.manual_seed(value)
    else:
        with module.device(choice.index):
            module.manual_seed(value)
