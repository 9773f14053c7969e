"""What Tune is asked and what it finds. Plain data, safe to import in the window."""

import math
from typing import Literal

import msgspec

from numadeck.errors import SettingsError
from numadeck.protocol.bench_report import Workload
from numadeck.protocol.quality_report import Estimate
from numadeck.settings import Settings

Goal = Literal["decode", "prefill", "memory", "users"]
# Only "ok" can win. "below_floor" was measured too; "skipped" and "failed" were not.
Status = Literal["ok", "below_floor", "skipped", "failed"]
Outcome = Literal["running", "complete", "out_of_time", "cancelled"]


class TuneRequest(msgspec.Struct, frozen=True):
    goal: Goal = "decode"
    budget_s: float = 60.0
    memory_cap: int | None = None  # Bytes, against a plan's peak.
    max_kl: float | None = None  # The quality floor.
    users: int = 8  # Who decode together, for the goal "users".

    def __post_init__(self) -> None:
        if not 0 < self.budget_s < math.inf:
            raise SettingsError("The time budget must be a number of seconds above 0.")
        if not 1 <= self.users <= 256:
            raise SettingsError("users must be from 1 to 256.")
        if self.memory_cap is not None and self.memory_cap <= 0:
            raise SettingsError("The memory cap must be above 0.")
        if self.max_kl is not None and not 0 <= self.max_kl < math.inf:
            raise SettingsError("The quality floor must be a KL divergence of 0 or more.")

    @property
    def concurrent(self) -> int:
        """How many sequences a trial decodes together."""
        return self.users if self.goal == "users" else 1


class Trial(msgspec.Struct, frozen=True, omit_defaults=True):
    """One combination of settings. Rates are medians, with their standard errors."""

    number: int  # Its index in `TuneReport.trials`.
    settings: Settings
    # As resolved: backend, quant, head_quant, kv, threads, nodes, placement, batch,
    # parallel, and any draft.
    setup: dict[str, str]
    status: Status
    peak_bytes: int = 0  # Planned, with the context full.
    note: str = ""  # Why it is not "ok".
    decode_tps: Estimate | None = None
    prefill_tps: Estimate | None = None
    kl: Estimate | None = None
    top1: Estimate | None = None
    decode_samples: tuple[float, ...] = ()
    prefill_samples: tuple[float, ...] = ()
    perplexity_change: float | None = None  # Against the source, as a share.

    @property
    def estimates(self) -> dict[str, Estimate | None]:
        return {key: getattr(self, key) for key in ("decode_tps", "prefill_tps", "kl", "top1")}


class TuneReport(msgspec.Struct, frozen=True):
    """The state of a search. The tuples of numbers name trials."""

    request: TuneRequest
    model: str  # For display.
    outcome: Outcome = "running"
    trials: tuple[Trial, ...] = ()
    best: int | None = None
    ties: tuple[int, ...] = ()  # Other trials that are measured well, and as fast as the best.
    frontier: tuple[int, ...] = ()  # Those that no other beats on speed, memory and KL at once.
    workload: Workload | None = None
    seconds: float = 0.0
    loads: int = 0
    unsettled: tuple[int, ...] = ()  # Those still too noisy to tell from the best.

    @property
    def winner(self) -> Trial | None:
        return None if self.best is None else self.trials[self.best]
