"""Measures an accelerator's memory, and its link with the host."""

import time
from collections.abc import Callable

import torch

from numadeck.backends.torch.memory import freeing_on_failure, give_back
from numadeck.backends.torch.transfers import current, host_buffer, to_host, upload

_READ_VALUES = 64 << 20  # Four bytes each, well beyond any GPU's cache.
_SENT_VALUES = 16 << 20
_READS = 8


def least_seconds(work: Callable[[], object], rounds: int = 3) -> float:
    times = []
    for _ in range(rounds):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times)


def read_rate(name: str) -> float:
    """Bytes a second."""
    device = torch.device(name)
    with freeing_on_failure(device, "measuring it", "Unload the model."), current(device):
        values = torch.ones(_READ_VALUES, device=device)
        seconds = least_seconds(lambda: to_host(torch.stack([values.sum() for _ in range(_READS)])))
        values = values.new_empty(0)
    give_back(device)
    return 4 * _READ_VALUES * _READS / seconds


def link_costs(name: str) -> tuple[float, float]:
    """Seconds for one small crossing, and for each byte of a large one."""
    device = torch.device(name)
    rows = host_buffer((_SENT_VALUES,), torch.float32, device).zero_()
    with freeing_on_failure(device, "measuring it", "Unload the model."), current(device):
        round_trip = least_seconds(lambda: to_host(upload(rows[:1024], device)), rounds=20)
        long = least_seconds(lambda: to_host(upload(rows, device)[:1024]))
    give_back(device)
    return round_trip / 2, max(long - round_trip, 0) / (4 * _SENT_VALUES)
