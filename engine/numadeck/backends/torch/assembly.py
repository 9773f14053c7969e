"""Loads a program's operations and cuts them into stages, with attention in between."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from numadeck.architectures import operations as spec
from numadeck.architectures import recurrent, sparse
from numadeck.architectures.program import Operation as AnyOperation
from numadeck.architectures.program import Program
from numadeck.backends.torch import operations, recurrence, streams
from numadeck.backends.torch.attention import Attention
from numadeck.backends.torch.cache import CacheFormat
from numadeck.backends.torch.experts import RouteExperts
from numadeck.backends.torch.fused import Fused
from numadeck.backends.torch.heads import PrepareHeads
from numadeck.backends.torch.loading import Loader
from numadeck.backends.torch.operations import Operation
from numadeck.backends.torch.spanwise import Spanwise
from numadeck.backends.torch.sparse import AttendSparse, Choose, Remember
from numadeck.backends.torch.stages import Stage

Part = Stage | Attention | Spanwise
Step = Operation | Attention | Spanwise

_PLAIN: dict[type, Callable[[Any, Loader], Step]] = {
    spec.Embed: operations.Embed,
    spec.Normalize: operations.Normalize,
    spec.Multiply: operations.Multiply,
    spec.Match: streams.Match,
    spec.MixStreams: streams.MixStreams,
    spec.Project: operations.Project,
    spec.ProjectHeads: operations.ProjectHeads,
    spec.FeedForward: operations.FeedForward,
    spec.RouteExperts: RouteExperts,
    recurrent.Convolve: recurrence.Convolve,
    recurrent.Recur: recurrence.Recur,
    recurrent.Average: recurrence.Average,
}


@dataclass(frozen=True, slots=True)
class Loaded:
    """One operation of the program."""

    op: AnyOperation
    plain: list[Step]
    widths: Mapping[str, int]  # Of its program's buffers.
    fused: Fused | None = None

    def steps(self, dropped: Container[str]) -> list[Step]:
        return self.plain if self.fused is None or self.fused.kernel in dropped else [self.fused]


def into_parts(legs: Sequence[Sequence[Step]], needed: set[str]) -> list[list[Part]]:
    """A stage runs on into the next layer, so that a layer costs one call of compiled code."""
    kept, found = set(needed), []
    for leg in reversed(legs):
        parts: list[Part] = []
        for run in reversed([list(run) for _, run in groupby(leg, _run_kind)]):
            steps = [step for step in run if isinstance(step, Operation)]
            part = Stage(steps, needed | kept) if isinstance(run[0], Operation) else run[0]
            needed = (needed - set(part.outputs)) | set(part.inputs)
            parts.append(part)
        found.append(parts[::-1])
    return found[::-1]


def _run_kind(step: Step) -> bool | Attention | Spanwise:
    return step.is_static if isinstance(step, Operation) else step


def load_operations(program: Program, loader: Loader, has_kernels: bool) -> list[Loaded]:
    kv = loader.cache.format
    kinds, memories = list(program.caches), dict[str, Remember]()

    def load(op: AnyOperation) -> list[Step]:
        match op:
            case spec.Attend():
                format = CacheFormat(op.cache, kv, loader.dtype)
                heads = PrepareHeads(op, format, loader)
                return [heads, Attention(op, kinds.index(op.cache), format, loader)]
            case sparse.Remember():
                format = CacheFormat(op.cache, kv, loader.dtype)
                memories[op.memory] = Remember(op, kinds.index(op.cache), format, loader)
                return [memories[op.memory]]
            case sparse.Choose():
                return [Choose(op, memories, loader)]
            case sparse.AttendSparse():
                return [AttendSparse(op, memories, loader)]
        return [_PLAIN[type(op)](op, loader)]

    loaded = [Loaded(op, load(op), program.buffers) for op in program.operations]
    if not has_kernels:
        return loaded
    from numadeck.backends.torch.kernels.operations import fuse

    return [replace(each, fused=fuse(each.op, each.plain, loader)) for each in loaded]
