"""Running out of memory: one clear error, with everything that was taken given back."""

import gc
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from numadeck.errors import FitError
from numadeck.hardware.device_memory import empty_cache

# Only CUDA has an exception type for it.
_SIGNS = ("out of memory", "can't allocate memory", "alloc_failed", "invalid buffer size")


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, (MemoryError, torch.OutOfMemoryError)) or (
        isinstance(error, RuntimeError) and any(sign in str(error).lower() for sign in _SIGNS)
    )


def give_back(device: torch.device) -> None:
    """Return the memory of tensors that nothing refers to any more."""
    if device.type != "cpu":
        gc.collect()
        empty_cache(device)
    if device.type == "cuda" and hasattr(torch.accelerator, "empty_host_cache"):
        torch.accelerator.empty_host_cache()


@contextmanager
def freeing_on_failure(device: torch.device, doing: str, remedy: str) -> Iterator[None]:
    """Turn a failed allocation into a `FitError`, which keeps no tensor alive."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        # The frames of a traceback would hold their tensors for as long as the error lives.
        traceback.clear_frames(error.__traceback__)
        error.__traceback__ = None
        give_back(device)
        raise FitError(f"{device} ran out of memory while {doing}.", remedy) from error
