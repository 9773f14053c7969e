"""Where a loaded model's pages and threads really are, beside where the plan put them."""

import msgspec

from numadeck.settings import Role, Store

PROVEN_SHARE = 0.99


class Residency(msgspec.Struct, frozen=True):
    """Bytes by node. Planned bytes that are resident nowhere have not been touched yet."""

    planned: dict[int, int]
    resident: dict[int, int]
    placed_bytes: int  # Resident on the very node that the plan names for them.

    @property
    def placed_share(self) -> float:
        """Of all planned bytes, so that an absent page is a miss."""
        planned = sum(self.planned.values())
        return self.placed_bytes / planned if planned else 1.0

    @property
    def misplaced_bytes(self) -> int:
        return sum(self.resident.values()) - self.placed_bytes


class WeightPlacement(msgspec.Struct, frozen=True):
    name: str
    role: Role
    layer: int | None
    store: Store
    residency: Residency


class WorkerPlacement(msgspec.Struct, frozen=True):
    shard: int
    node: int
    planned_cpu: int
    allowed_cpus: tuple[int, ...]  # The kernel's answer; empty when there is none.

    @property
    def pinned(self) -> bool:
        return self.allowed_cpus == (self.planned_cpu,)


class Placement(msgspec.Struct, frozen=True):
    """The kernel's account of a loaded model."""

    proven: bool  # The kernel confirms the weights, the used KV cache and every worker.
    summary: str
    measured: bool  # False when the kernel would not say; nothing is then shown as resident.
    weights: Residency
    cache: Residency
    scratch: Residency
    by_weight: tuple[WeightPlacement, ...]
    workers: tuple[WorkerPlacement, ...]
    problems: tuple[str, ...]
    hosts: dict[str, "Placement"] = {}  # Their own kernels' accounts, which `proven` includes.
