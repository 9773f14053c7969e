"""Which device an accelerator call means, and what that device lacks."""

import sys
from typing import TYPE_CHECKING, Literal, TypeAlias

from numadeck.errors import DeviceError
from numadeck.hardware.devices import (
    DeviceChoice,
    choose_device,
    explicit_or_environment,
    parse_device,
)
from numadeck.hardware.probe import DeviceKind, Probe, torch_module

if TYPE_CHECKING:
    import torch

DeviceLike: TypeAlias = "str | int | torch.device | None"
Feature = Literal[
    "streams", "events", "utilization", "memory", "reset_peak", "statistics", "snapshot",
    "free_cache", "memory_cap",
]  # fmt: skip

_NO_ALLOCATOR = "torch keeps no account of CPU memory"
LACKS: dict[DeviceKind, dict[Feature, str]] = {
    "cuda": {},
    "npu": {},
    "mps": {
        "streams": "Metal gives torch a single queue",
        "utilization": "Metal reports no utilisation to torch",
        "reset_peak": "torch keeps no peak for MPS memory",
        "statistics": "torch keeps no allocator statistics for MPS",
        "snapshot": "torch takes no snapshots of MPS memory",
    },
    "cpu": {
        "streams": "the CPU runs each operation as it is called",
        "events": "the CPU runs each operation as it is called",
        "memory": _NO_ALLOCATOR,
        "reset_peak": _NO_ALLOCATOR,
        "statistics": _NO_ALLOCATOR,
        "snapshot": _NO_ALLOCATOR,
        "free_cache": "torch caches no CPU memory",
        "memory_cap": "torch cannot cap CPU memory; a cgroup can",
    },
}

_selected_kind: DeviceKind | None = None


def target(device: DeviceLike = None) -> DeviceChoice:
    """The device meant. What `device` leaves open comes from the current one."""
    kind, index = _kind_and_index(device, Probe())
    if index is None and kind in ("cuda", "npu"):
        first = choose_device(kind)  # Explains an absent kind before torch trips over it.
        # torch starts out on device 0, even where that one is unusable.
        index = torch_module(kind).current_device() or first.index
    return choose_device(f"{kind}:{index or 0}")


def target_with(feature: Feature, device: DeviceLike) -> DeviceChoice:
    """The device meant, which must have `feature`."""
    choice = target(device)
    if why := LACKS[choice.kind].get(feature):
        raise DeviceError(f"Not available on {choice.name}: {why}.")
    return choice


def target_for_rank(device: DeviceLike, probe: Probe) -> DeviceChoice:
    """The device meant, where torch.distributed's ranks take the usable ones in turn."""
    kind, index = _kind_and_index(device, probe)
    if index is None:
        usable = probe.survey(kind).usable or [0]
        index = usable[_distributed_rank() % len(usable)]
    return choose_device(f"{kind}:{index}", probe)


def make_current(choice: DeviceChoice) -> None:
    global _selected_kind
    if choice.kind in ("cuda", "npu"):
        torch_module(choice.kind).set_device(choice.index)
    _selected_kind = choice.kind


def _kind_and_index(device: DeviceLike, probe: Probe) -> tuple[DeviceKind, int | None]:
    if isinstance(device, int):
        return _kind_and_index(None, probe)[0], device
    if device is not None and (parsed := parse_device(str(device))):
        return parsed
    if _selected_kind:
        return _selected_kind, None
    from_environment, _ = explicit_or_environment("auto", "NUMADECK_DEVICE")
    kind = choose_device("auto", probe).kind
    return parse_device(from_environment.partition(",")[0]) or (kind, None)


def _distributed_rank() -> int:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_rank())
    return 0
