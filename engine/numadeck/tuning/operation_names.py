"""What a trace calls each operation, and the part of a token that it counts for."""

from typing import NamedTuple

from numadeck.architectures import operations as ops
from numadeck.architectures import recurrent, sparse
from numadeck.architectures.program import Operation, Program
from numadeck.protocol.trace_report import PartName

# Those without a part count for that of the operation before them.
_KINDS: dict[type, tuple[str, PartName | None]] = {
    ops.Embed: ("embedding", "head"),
    ops.Normalize: ("norm", None),
    ops.Multiply: ("gating", None),
    ops.Match: ("matching", None),
    ops.MixStreams: ("stream mixing", None),
    ops.ProjectHeads: ("head projection", "attention"),
    ops.Attend: ("attention", "attention"),
    ops.FeedForward: ("feed-forward", "feed-forward"),
    ops.RouteExperts: ("experts", "experts"),
    recurrent.Convolve: ("convolution", "attention"),
    recurrent.Recur: ("recurrence", "attention"),
    recurrent.Average: ("pooling", "attention"),
    sparse.Remember: ("cache entry", "attention"),
    sparse.Choose: ("indexer", "attention"),
    sparse.AttendSparse: ("sparse attention", "attention"),
}
_BY_ROLE: dict[str, PartName] = {"router": "experts", "up": "feed-forward", "down": "feed-forward"}


class OperationName(NamedTuple):
    kind: str
    layer: int | None
    part: PartName

    def __str__(self) -> str:
        return self.kind if self.layer is None else f"{self.kind} in layer {self.layer}"


def name_operations(program: Program) -> list[OperationName]:
    """The head comes last. It also stands for all else outside the layers."""
    names = [OperationName(_describe(op)[0], None, "head") for op in program.prologue]
    for layer, operations in enumerate(program.layers):
        part: PartName = "attention"
        for kind, own in map(_describe, operations):
            names.append(OperationName(kind, layer, part := own or part))
    names += [OperationName(_describe(op)[0], None, "head") for op in program.epilogue]
    return [*names, OperationName("head", None, "head")]


def _describe(op: Operation) -> tuple[str, PartName | None]:
    if not isinstance(op, ops.Project):
        return _KINDS[type(op)]
    roles = list(dict.fromkeys(linear.weight.role for _, linear in op.outputs))
    return f"{'/'.join(roles)} projection", _BY_ROLE.get(roles[0], "attention")
