"""Plain descriptions of a mapped model, for display."""

from typing import Literal

import msgspec

from numadeck.settings import Role, Task

ExpertStorage = Literal["fused", "one by one"]


class ModelSummary(msgspec.Struct, frozen=True):
    family: str
    architecture: str
    task: Task
    parameters: int
    active_parameters: int  # Without idle experts, and tables that are only looked up.
    layers: int
    hidden_size: int
    heads: int
    kv_heads: int
    vocabulary: int
    context: int
    experts: int = 0
    active_experts: int = 0
    expert_storage: ExpertStorage | None = None
    labels: tuple[str, ...] = ()
    can_rerank: bool = False
    has_mtp: bool = False


class TensorRow(msgspec.Struct, frozen=True, array_like=True):
    """A stored tensor and the weights made from it: several if packed, none if skipped."""

    tensor: str
    shape: tuple[int, ...]
    encoding: str
    roles: tuple[Role, ...]
    weights: tuple[str, ...]
