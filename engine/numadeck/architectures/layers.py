"""Wires a layer's branches to the residual stream."""

from collections.abc import Callable
from functools import partial

from numadeck.architectures.blocks import streams, tables
from numadeck.architectures.blocks.attention import attend
from numadeck.architectures.blocks.feed_forward import add_experts_beside, transform
from numadeck.architectures.blocks.recurrence import recur
from numadeck.architectures.blocks.scope import Scope
from numadeck.architectures.operations import HIDDEN, Multiply, Norm, Normalize
from numadeck.architectures.program import Operation
from numadeck.architectures.spec import LayerSpec

# Reads the hidden buffer through a norm, if any, and writes a target, or adds to the hidden buffer.
Branch = Callable[[Norm | None, str], list[Operation]]


def lower_layer(scope: Scope, layer: LayerSpec) -> tuple[Operation, ...]:
    spec, branches = scope.spec, _branches(scope, layer)
    operations = tables.add_ngrams(scope, layer.ngrams) if layer.ngrams else []
    if spec.wiring in ("parallel", "parallel_one_norm"):
        first = scope.norm("attention_norm")
        second = scope.norm("feed_forward_norm") if spec.wiring == "parallel" else first
        projection, *attention = branches["attention"](first, HIDDEN)
        # Once projected, attention no longer reads the stream, so the other branch may add to it.
        operations += [projection, *branches["feed_forward"](second, HIDDEN), *attention]
    else:
        for name, branch in branches.items():
            operations += _wired(scope, name, branch)
    if spec.layer_input:
        operations += tables.add_layer_input(scope, spec.layer_input, scope.binder.layer or 0)
    if spec.scales_layers:
        operations.append(Multiply(HIDDEN, HIDDEN, scope.binder.vector("layer_scale", 1)))
    return tuple(operations)


def _branches(scope: Scope, layer: LayerSpec) -> dict[str, Branch]:
    branches: dict[str, Branch] = {}
    if layer.attention:
        branches["attention"] = partial(attend, scope, layer.attention)
    elif layer.recurrence:
        branches["attention"] = partial(recur, scope, layer.recurrence)
    if feed_forward := layer.feed_forward:

        def transform_all(norm: Norm | None, target: str) -> list[Operation]:
            operations = transform(scope, feed_forward, norm, target)
            if layer.beside:
                operations += add_experts_beside(scope, layer.beside, target)
            return operations

        branches["feed_forward"] = transform_all
    return branches


def _wired(scope: Scope, name: str, branch: Branch) -> list[Operation]:
    spec = scope.spec
    if spec.streams:
        result = scope.buffer("branch", scope.hidden)
        reading = streams.read(scope, spec.streams, name)
        norm = None if spec.streams.rank else scope.norm(f"{name}_norm")
        return [*reading, *branch(norm, result), streams.write(spec.streams, result)]
    if spec.wiring == "post_norm":
        return [*branch(None, HIDDEN), Normalize(HIDDEN, HIDDEN, scope.norm(f"{name}_output_norm"))]
    norm = scope.norm(f"{name}_norm")
    if spec.wiring == "normed_residual":
        return [Normalize(HIDDEN, HIDDEN, norm), *branch(None, HIDDEN)]
    if spec.wiring == "sandwich":
        result = scope.buffer("branch", scope.hidden)
        operations = branch(norm, result)
        after = scope.norm(f"{name}_output_norm", spec.output_norm)
        return [*operations, Normalize(result, HIDDEN, after, accumulate=True)]
    return branch(norm, HIDDEN)
