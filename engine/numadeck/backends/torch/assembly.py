"""Loads a program's operations and cuts them into stages, with attention in between."""

from collections.abc import Callable, Iterable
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
from numadeck.backends.torch.heads import PrepareHeads
from numadeck.backends.torch.loading import Loader
from numadeck.backends.torch.operations import Operation
from numadeck.backends.torch.spanwise import Spanwise
from numadeck.backends.torch.sparse import AttendSparse, Choose, Remember
from numadeck.backends.torch.stages import Stage
from numadeck.settings import KvFormat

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


def into_parts(loaded: Iterable[Step], program: Program) -> list[Part]:
    """A stage runs on into the next layer, so that a layer costs one call of compiled code."""
    runs = [list(run) for _, run in groupby(loaded, _run_kind)]
    parts: list[Part] = []
    needed = {spec.HIDDEN, *program.outputs}
    for run in reversed(runs):
        steps = [step for step in run if isinstance(step, Operation)]
        part = Stage(steps, needed) if isinstance(run[0], Operation) else run[0]
        needed = (needed - set(part.outputs)) | set(part.inputs)
        parts.append(part)
    return parts[::-1]


def _run_kind(step: Step) -> bool | Attention | Spanwise:
    return step.is_static if isinstance(step, Operation) else step


def load_steps(program: Program, loader: Loader, kv: KvFormat) -> dict[Step, int]:
    """In order, each with the place of its operation in the program."""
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

    return {step: at for at, op in enumerate(program.operations) for step in load(op)}
