"""Loads a program's operations and cuts them into stages, with attention in between."""

from collections.abc import Iterator
from itertools import groupby
from typing import assert_never

from numadeck.architectures import operations as spec
from numadeck.architectures.program import Program
from numadeck.backends.torch import operations
from numadeck.backends.torch.attention import Attention
from numadeck.backends.torch.cache import CacheFormat
from numadeck.backends.torch.experts import RouteExperts
from numadeck.backends.torch.heads import PrepareHeads
from numadeck.backends.torch.loading import Loader
from numadeck.backends.torch.operations import Operation
from numadeck.backends.torch.stages import Stage
from numadeck.settings import KvFormat


def load_parts(program: Program, loader: Loader, kv: KvFormat) -> list[Stage | Attention]:
    """A stage runs on into the next layer, so that a layer costs one call of compiled code."""
    runs = [list(run) for _, run in groupby(_load_all(program, loader, kv), _run_kind)]
    parts: list[Stage | Attention] = []
    needed = {spec.HIDDEN}
    for run in reversed(runs):
        steps = [step for step in run if isinstance(step, Operation)]
        part = run[0] if isinstance(run[0], Attention) else Stage(steps, needed)
        needed = (needed - set(part.outputs)) | set(part.inputs)
        parts.append(part)
    return parts[::-1]


def _run_kind(step: Operation | Attention) -> bool | Attention:
    return step if isinstance(step, Attention) else step.is_static


def _load_all(program: Program, loader: Loader, kv: KvFormat) -> Iterator[Operation | Attention]:
    kinds = list(program.caches)
    for op in program.operations:
        match op:
            case spec.Embed():
                yield operations.Embed(op, loader)
            case spec.Normalize():
                yield operations.Normalize(op, loader)
            case spec.Project():
                yield operations.Project(op, loader)
            case spec.ProjectHeads():
                yield operations.ProjectHeads(op, loader)
            case spec.Attend():
                format = CacheFormat(op.cache, kv, loader.dtype)
                yield PrepareHeads(op, format, loader)
                yield Attention(op, kinds.index(op.cache), format, loader)
            case spec.FeedForward():
                yield operations.FeedForward(op, loader)
            case spec.RouteExperts():
                yield RouteExperts(op, loader)
            case _:
                assert_never(op)
