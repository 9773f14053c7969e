"""Feed-forward networks: a dense one, or routed experts."""

from dataclasses import replace

from numadeck.architectures.blocks.scope import Scope
from numadeck.architectures.lookups import Lookup
from numadeck.architectures.operations import (
    HIDDEN,
    FeedForward,
    Linear,
    Norm,
    Normalize,
    Project,
    RouteExperts,
    Routing,
)
from numadeck.architectures.program import Operation
from numadeck.architectures.spec import ExpertsSpec, FeedForwardSpec


def transform(
    scope: Scope, spec: FeedForwardSpec | ExpertsSpec, norm: Norm | None, target: str
) -> list[Operation]:
    if isinstance(spec, ExpertsSpec):
        return _experts(scope, spec, norm, target)
    return [replace(_dense(scope, spec, HIDDEN, target), norm=norm)]


def add_experts_beside(scope: Scope, spec: ExpertsSpec, branch: str) -> list[Operation]:
    """branch = norm(branch) + norm(experts). The router has its own norm of the stream."""
    binder, hidden = scope.binder, scope.hidden
    logits = scope.buffer("router_logits", spec.count)
    router_norm = Norm(binder.vector("router_scale", hidden), scope.spec.norm.epsilon)
    router = binder.linear("router", spec.count, hidden)
    routed = _routed(scope, spec, logits, HIDDEN, scope.buffer("routed", hidden))
    routing = replace(routed.routing, expert_scales=binder.vector("expert_scales", spec.count))
    return [
        Normalize(branch, branch, scope.norm("dense_output_norm")),
        Project(HIDDEN, ((logits, router),), router_norm, hidden**-0.5),
        replace(routed, routing=routing, norm=scope.norm("experts_norm")),
        Normalize(routed.target, branch, scope.norm("experts_output_norm"), accumulate=True),
    ]


def _dense(
    scope: Scope, spec: FeedForwardSpec, source: str, target: str, kind: str = ""
) -> FeedForward:
    gate, up, down = f"{kind}gate", f"{kind}up", f"{kind}down"
    rows = dict.fromkeys((gate, up) if spec.gated else (up,), spec.width)
    inner = scope.binder.linears(rows, scope.hidden, spec.bias)
    return FeedForward(
        source,
        target,
        up=inner[up],
        down=scope.binder.linear(down, scope.hidden, spec.width, spec.bias),
        activation=spec.activation,
        gate=inner.get(gate),
        scale=scope.spec.residual_scale,
        accumulate=target == HIDDEN,
        clamp=spec.clamp,
    )


def _experts(scope: Scope, spec: ExpertsSpec, norm: Norm | None, target: str) -> list[Operation]:
    binder, source = scope.binder, HIDDEN
    operations: list[Operation] = []
    if spec.shared_width and norm:
        # The routed experts change the stream before the shared one has read it.
        source = scope.buffer("normed", scope.hidden)
        operations.append(Normalize(HIDDEN, source, norm))
        norm = None
    router = binder.linear("router", spec.count, scope.hidden, spec.bias)
    if width := spec.narrow_width:
        narrowing = binder.linear("experts_input", width, scope.hidden, spec.outer_bias)
        linears = {"experts_input": narrowing, "router_logits": router}
        projection, made = scope.project(source, linears, norm)
        narrow, logits = made.values()
        routed = _routed(scope, spec, logits, narrow, scope.buffer("routed", width))
        widening = scope.finish(routed.target, "experts_output", target, spec.outer_bias)
        operations += [projection, routed, widening]
    else:
        routed = _routed(scope, spec, router, source, target)
        scale = routed.scale * scope.spec.residual_scale
        operations.append(replace(routed, norm=norm, scale=scale))
    if spec.shared_width:
        dense = FeedForwardSpec(
            spec.shared_width, spec.activation, spec.gated, spec.outer_bias, spec.clamp
        )
        shared = replace(_dense(scope, dense, source, target, "shared_"), accumulate=True)
        if spec.shared_is_gated:
            stored = binder.values("shared_output_gate", (1, scope.hidden), ".weight")
            gate = binder.weight("shared_output_gate", "router", (scope.hidden,), stored)
            shared = replace(shared, output_gate=gate)
        operations.append(shared)
    return operations


def _routed(
    scope: Scope, spec: ExpertsSpec, router: Linear | str, source: str, target: str
) -> RouteExperts:
    stacks = scope.binder.experts(
        spec.count, spec.width, scope.width(source), gated=spec.gated, bias=spec.bias
    )
    return RouteExperts(
        source,
        target,
        router,
        _routing(scope, spec),
        *stacks,
        activation=spec.activation,
        scale=spec.scale,
        accumulate=target == HIDDEN,
        clamp=spec.clamp,
    )


def _routing(scope: Scope, spec: ExpertsSpec) -> Routing:
    binder, routing = scope.binder, spec.routing
    if spec.is_chosen_by_token:
        shape = scope.spec.vocabulary, routing.top_k
        chosen = scope.buffer(f"token_experts.{binder.layer}", routing.top_k)
        table = binder.tensor("token_experts", shape, "")
        lookup = Lookup("experts by token", (table,), shape, (chosen,), below=spec.count)
        scope.workspace.lookups.append(lookup)
        return replace(routing, chosen=chosen)
    if spec.has_selection_bias:
        return replace(routing, selection_bias=binder.vector("selection_bias", spec.count))
    return routing
