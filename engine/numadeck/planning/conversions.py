"""What loading does to each source encoding, and what that costs in bytes."""

from collections import defaultdict
from math import prod
from typing import Literal

import msgspec

from numadeck.architectures.program import Program
from numadeck.architectures.weights import Weight
from numadeck.checkpoints.checkpoint import Checkpoint
from numadeck.formats import Format, row_bytes
from numadeck.planning.plan import LoadPlan
from numadeck.settings import Role


class Conversion(msgspec.Struct, frozen=True):
    """The matrices that go from one encoding to one format. Mirrored copies are not counted."""

    source_encoding: str
    format: Format
    kind: Literal["kept", "widened", "narrowed", "converted"]
    roles: tuple[Role, ...]
    weights: int
    source_bytes: int
    planned_bytes: int


def list_conversions(
    checkpoint: Checkpoint, program: Program, plan: LoadPlan
) -> tuple[Conversion, ...]:
    """Largest first."""
    groups: dict[tuple[str, Format], list[Weight]] = defaultdict(list)
    for weight, planned in zip(program.weights, plan.weights, strict=True):
        if not weight.is_vector:
            groups[planned.source_encoding, planned.format].append(weight)
    found = (_conversion(checkpoint, *key, weights) for key, weights in groups.items())
    return tuple(sorted(found, key=lambda conversion: -conversion.planned_bytes))


def _conversion(
    checkpoint: Checkpoint, encoding: str, format: Format, weights: list[Weight]
) -> Conversion:
    before = sum(_source_bytes(checkpoint, weight) for weight in weights)
    after = sum(
        weight.count * weight.rows * row_bytes(format, weight.columns) for weight in weights
    )
    kind: Literal["kept", "widened", "narrowed", "converted"] = "converted"
    if encoding == format:
        kind = "kept"
    elif after != before:
        kind = "widened" if after > before else "narrowed"
    roles = tuple(dict.fromkeys(weight.role for weight in weights))
    return Conversion(encoding, format, kind, roles, len(weights), before, after)


def _source_bytes(checkpoint: Checkpoint, weight: Weight) -> int:
    values = weight.rows * weight.columns
    tensors = (checkpoint.tensors[source.tensor] for source in weight.sources)
    return sum(tensor.stored_bytes * values // prod(tensor.shape) for tensor in tensors)
