"""What a benchmark does and finds. Plain data, safe to import in the window."""

import msgspec

from numadeck.errors import SettingsError


class Workload(msgspec.Struct, frozen=True):
    """Token counts. A prefill or decode of 0 skips that half."""

    prefill: int = 256
    decode: int = 64
    depth: int = 0  # Tokens already in the KV cache.
    repeats: int = 3
    warm_up: bool = True
    users: int = 1  # Sequences that run together. Rates count them all.

    def __post_init__(self) -> None:
        if min(self.prefill, self.decode, self.depth) < 0 or min(self.repeats, self.users) < 1:
            raise SettingsError(
                "prefill, decode and depth cannot be negative, nor repeats and users below 1."
            )
        if self.prefill == self.decode == 0:
            raise SettingsError("There is nothing to measure.", "Raise prefill or decode above 0.")

    @property
    def context(self) -> int:
        return self.depth + max(self.prefill, self.decode)


class BenchReport(msgspec.Struct, frozen=True):
    """Rates are medians of the samples, one sample for each repeat; None was not measured."""

    workload: Workload
    prefill_tps: float | None
    decode_tps: float | None
    prefill_samples: tuple[float, ...]
    decode_samples: tuple[float, ...]
    read_gbps: float | None  # `bytes_per_token` times the decode rate, in GB/s; for one user.
    bytes_per_token: int  # Weights and KV cache, counted from the plan.
    load_s: float
    compile_s: float  # No part of `load_s` or of the rates.
