"""Copies between the host and a device. On CUDA they go through pinned memory, and nobody waits."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from numadeck.hardware.probe import torch_module
from numadeck.planning.footprint import round_up

_ALIGNMENT = 16
_DTYPES = {np.dtype(name): getattr(torch, name) for name in ("int32", "int64", "float32", "uint8")}


def is_pinned_for(device: torch.device) -> bool:
    return device.type == "cuda"


def host_buffer(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(shape, dtype=dtype, pin_memory=is_pinned_for(device))


def staged(values: NDArray[Any], device: torch.device) -> Tensor:
    """Ready for `upload`. Any thread may call this."""
    buffer = host_buffer(values.shape, _DTYPES[values.dtype], device)
    np.copyto(buffer.numpy(), values)
    return buffer


def upload(values: Tensor, device: torch.device) -> Tensor:
    return values.to(device, non_blocking=is_pinned_for(device))


def download(values: Tensor, buffer: Tensor) -> None:
    """The values have arrived once a later `Marker` has been reached."""
    buffer.copy_(values, non_blocking=is_pinned_for(values.device))


def to_host(*tensors: Tensor) -> list[NDArray[Any]]:
    """With one wait for all of them. Floats become fp32."""
    device, buffers = tensors[0].device, []
    for each in (each.float() if each.is_floating_point() else each for each in tensors):
        buffers.append(host_buffer(each.shape, each.dtype, device))
        download(each, buffers[-1])
    Marker(device).place().wait()
    return [each.numpy() for each in buffers]


def current(device: torch.device) -> AbstractContextManager[object]:
    """Triton launches on the current device, whatever its tensors are on."""
    if device.type not in ("cuda", "npu"):
        return nullcontext()
    module = torch_module("cuda" if device.type == "cuda" else "npu")
    return cast(AbstractContextManager[object], module.device(device.index))


class Marker:
    """A point in a stream of work. Where copies make the host wait, it is always reached."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._event: Any = torch.cuda.Event() if is_pinned_for(device) else None  # type: ignore[no-untyped-call]

    def place(self) -> "Marker":
        if self._event:
            self._event.record(torch.cuda.current_stream(self._device))
        return self

    def wait(self) -> None:
        if self._event:
            self._event.synchronize()

    def hold_stream(self) -> None:
        """The current stream waits for it, and the host goes on."""
        if self._event:
            self._event.wait(torch.cuda.current_stream(self._device))


class Parcel:
    """Small arrays end to end, so that one copy brings them all."""

    def __init__(self, arrays: Mapping[str, NDArray[Any]], device: torch.device) -> None:
        self._arrays = arrays
        sizes = (round_up(each.nbytes, _ALIGNMENT) for each in arrays.values())
        self._starts = np.cumsum([0, *sizes]).tolist()
        self.bytes = host_buffer((self._starts[-1],), torch.uint8, device)
        whole = self.bytes.numpy()
        for start, each in zip(self._starts, arrays.values(), strict=False):
            whole[start : start + each.nbytes] = each.reshape(-1).view(np.uint8)

    def views(self, arrived: Tensor) -> dict[str, Tensor]:
        return {
            name: arrived[start : start + each.nbytes].view(_DTYPES[each.dtype]).view(each.shape)
            for start, (name, each) in zip(self._starts, self._arrays.items(), strict=False)
        }
