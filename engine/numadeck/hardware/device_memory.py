"""An accelerator's memory. Figures that a device lacks are None; actions it lacks raise."""

from typing import Any

from numadeck.errors import SettingsError
from numadeck.hardware.probe import torch_module
from numadeck.hardware.target import LACKS, DeviceLike, target, target_with


def memory_allocated(device: DeviceLike = None) -> int | None:
    """Bytes in live tensors."""
    return _figure(device, "memory_allocated", on_mps="current_allocated_memory")


def memory_reserved(device: DeviceLike = None) -> int | None:
    """Bytes that torch holds, its cache included."""
    return _figure(device, "memory_reserved", on_mps="driver_allocated_memory")


def max_memory_allocated(device: DeviceLike = None) -> int | None:
    return _figure(device, "max_memory_allocated")


def max_memory_reserved(device: DeviceLike = None) -> int | None:
    return _figure(device, "max_memory_reserved")


def memory_stats(device: DeviceLike = None) -> dict[str, int] | None:
    """The allocator's counters, under torch's names."""
    choice = target(device)
    if "statistics" in LACKS[choice.kind]:
        return None
    return dict(torch_module(choice.kind).memory_stats(choice.index))


def memory_summary(device: DeviceLike = None) -> str:
    """The allocator's counters as a table, or why there are none."""
    choice = target(device)
    if why := LACKS[choice.kind].get("statistics"):
        return f"No memory summary for {choice.name}: {why}."
    return str(torch_module(choice.kind).memory_summary(choice.index))


def memory_snapshot(device: DeviceLike = None) -> list[dict[str, Any]]:
    """The device's memory segments and the blocks in them."""
    choice = target_with("snapshot", device)
    segments = torch_module(choice.kind).memory_snapshot()
    return [segment for segment in segments if segment["device"] == choice.index]


def reset_peak_memory(device: DeviceLike = None) -> None:
    choice = target_with("reset_peak", device)
    module = torch_module(choice.kind)
    module.init()  # The allocator has no counters before it starts.
    module.reset_peak_memory_stats(choice.index)


def empty_cache(device: DeviceLike = None) -> None:
    """Hand cached, unused memory back, on every device of this kind."""
    torch_module(target_with("free_cache", device).kind).empty_cache()


def set_memory_fraction(fraction: float, device: DeviceLike = None) -> None:
    """Limit this process to a share of the device's memory."""
    if not 0 < fraction <= 1:
        raise SettingsError(
            f"{fraction} is not a memory fraction.", "Use a number above 0 and at most 1."
        )
    choice = target_with("memory_cap", device)
    index = () if choice.kind == "mps" else (choice.index,)
    torch_module(choice.kind).set_per_process_memory_fraction(float(fraction), *index)


def _figure(device: DeviceLike, function: str, on_mps: str | None = None) -> int | None:
    choice = target(device)
    if choice.kind == "cpu":
        return None
    module = torch_module(choice.kind)
    if choice.kind == "mps":
        return int(getattr(module, on_mps)()) if on_mps else None
    return int(getattr(module, function)(choice.index))
