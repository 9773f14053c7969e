"""A residual of several streams: how a branch reads a mix of them, and writes back."""

from numadeck.architectures.blocks.scope import Scope
from numadeck.architectures.operations import HIDDEN, MixStreams, Multiply, Norm, Normalize, Project
from numadeck.architectures.program import Operation
from numadeck.architectures.spec import StreamsSpec

STREAMS = "streams"
FINAL = "final"  # The branch that only reads.


def spread(scope: Scope, spec: StreamsSpec) -> Operation:
    return Multiply(scope.buffer(STREAMS, spec.count * scope.hidden), HIDDEN)


def read(scope: Scope, spec: StreamsSpec, branch: str) -> list[Operation]:
    """Leaves the branch's input in the hidden buffer."""
    if branch == FINAL and spec.ends_with_mean:
        return [Multiply(HIDDEN, STREAMS, scale=1 / spec.count)]
    if spec.rank:
        return _read_through_gates(scope, spec.count, spec.rank, branch)
    binder, count, width = scope.binder, spec.count, scope.width(STREAMS)
    kinds, rows = (1, count) if branch == FINAL else (3, (2 + count) * count)
    linear = binder.linear(f"{branch}:stream_openings", rows, width)
    norm = Norm(None, scope.spec.norm.epsilon, group=width)
    projection, made = scope.project(STREAMS, {"stream_logits": linear}, norm)
    mix = MixStreams(
        STREAMS,
        made["stream_logits"],
        HIDDEN,
        binder.vector(f"{branch}:stream_scales", kinds),
        binder.vector(f"{branch}:stream_biases", rows),
        spec.epsilon,
        None if branch == FINAL else scope.buffer("openings", count),
        spec.rounds,
    )
    return [projection, mix]


def write(spec: StreamsSpec, result: str) -> Operation:
    if spec.rank:
        return Multiply(STREAMS, result, "openings", "sigmoid", 2.0, accumulate=True)
    return Multiply(STREAMS, result, "openings", accumulate=True)


def _read_through_gates(scope: Scope, count: int, rank: int, branch: str) -> list[Operation]:
    binder, width = scope.binder, scope.width(STREAMS)
    normed, gates = scope.buffer("normed_streams", width), scope.buffer("stream_gates", width)
    norm = binder.norm(f"{branch}:stream_norm", scope.hidden, scope.spec.norm, count)
    narrow = scope.buffer("stream_latent", rank)
    targets, rows = [narrow], {f"{branch}:stream_narrowing": rank}
    if branch != FINAL:
        targets.append(scope.buffer("openings", count))
        rows[f"{branch}:stream_openings"] = count
    outputs = zip(targets, binder.linears(rows, width).values(), strict=True)
    return [
        Normalize(STREAMS, normed, norm),
        Project(normed, tuple(outputs), scale=1 / count),
        Multiply(narrow, gate=narrow, activation="silu"),
        Project(narrow, ((gates, binder.linear(f"{branch}:stream_widening", width, rank)),)),
        Multiply(HIDDEN, normed, gates, "sigmoid", 1 / count),
    ]
