"""Delta nets, Mamba-2 and short convolutions."""

from collections.abc import Mapping
from dataclasses import replace

from numadeck.architectures.binding import Binder
from numadeck.architectures.blocks.scope import Scope
from numadeck.architectures.names import SHORT_CONVOLUTION
from numadeck.architectures.operations import HIDDEN, Activation, Multiply, Norm, Normalize
from numadeck.architectures.program import Operation
from numadeck.architectures.recurrent import Convolution, Convolve, Recur
from numadeck.architectures.spec import ConvolutionSpec, NormSpec, RecurrenceSpec
from numadeck.architectures.weights import Source


def recur(
    scope: Scope, spec: RecurrenceSpec | ConvolutionSpec, norm: Norm | None, target: str
) -> list[Operation]:
    if isinstance(spec, ConvolutionSpec):
        operations, result = _short_convolution(scope, spec, norm)
    else:
        operations, result = _linear_attention(scope, spec, norm)
    return [*operations, scope.finish(result, "state_output", target, spec.bias)]


def convolutions(
    binder: Binder, channels: Mapping[str, int], taps: int, bias: bool, activation: Activation
) -> tuple[Convolution, ...]:
    """Parts that may be stored packed."""
    found = []
    for part, count in channels.items():
        module, stored, runs = binder.locate(part, channels)
        name = f"{binder.prefix}{module}.weight"
        shape: tuple[int, ...] = (stored, 1, taps)
        if binder.names.gguf and (info := binder.ledger.stored.get(name)):
            is_same = [n for n in info.shape if n > 1] == [n for n in shape if n > 1]
            shape = info.shape if is_same and info.shape[-1] == taps else shape
        own = runs and tuple((first * taps, last * taps) for first, last in runs)
        source = Source(binder.ledger.need(name, shape), own, transform="transpose")
        offsets = None
        if f"{binder.prefix}{module}.bias" in binder.ledger.stored if binder.names.gguf else bias:
            tensor = binder.ledger.need(f"{binder.prefix}{module}.bias", (stored,))
            offsets = binder.weight(f"{part}.bias", "bias", (count,), Source(tensor, runs))
        weight = binder.weight(part, "bias", (taps * count,), source)
        found.append(Convolution(weight, taps, offsets, activation))
    return tuple(found)


def _short_convolution(
    scope: Scope, spec: ConvolutionSpec, norm: Norm | None
) -> tuple[list[Operation], str]:
    binder, width = scope.binder, scope.hidden
    rows = dict.fromkeys(SHORT_CONVOLUTION, width)
    projection, made = scope.project(HIDDEN, binder.linears(rows, width, spec.bias), norm)
    before, after, value = made.values()
    [taps] = convolutions(binder, {"value_taps": width}, spec.taps, spec.bias, "identity")
    result = scope.buffer("recurred", width)
    return [
        projection,
        Multiply(value, value, before),
        Convolve(value, result, taps),
        Multiply(result, result, after),
    ], result


def _linear_attention(
    scope: Scope, spec: RecurrenceSpec, norm: Norm | None
) -> tuple[list[Operation], str]:
    binder, heads, gguf = scope.binder, spec.heads, scope.binder.names.gguf
    keys, values = spec.key_heads * spec.key_width, heads * spec.value_width
    steps = heads * spec.key_width if spec.rank else heads
    rows = {"state_query": keys, "state_key": keys, "state_value": values}
    widened = {"state_gate": values, "state_step": steps}
    rows |= {f"{part}_latent": spec.rank for part in widened} if spec.rank else widened
    rows |= {} if spec.is_mamba else {"state_strength": heads}
    projection, made = scope.project(HIDDEN, binder.linears(rows, scope.hidden, spec.bias), norm)
    operations: list[Operation] = [projection]
    for part, count in widened.items() if spec.rank else ():
        narrow = made[f"{part}_latent"]
        projection, more = scope.project(narrow, binder.linears({part: count}, scope.width(narrow)))
        operations.append(projection)
        made |= more

    channels = {"query_taps": keys, "key_taps": keys, "value_taps": values}
    op = Recur(
        made["state_query"],
        made["state_key"],
        made["state_value"],
        made["state_gate"],
        made["state_step"],
        made.get("state_strength"),
        scope.buffer("recurred", values),
        heads,
        spec.key_heads,
        spec.key_width,
        spec.value_width,
        convolutions(binder, channels, spec.taps, spec.convolution_bias, spec.activation),
        rate=binder.vector("state_rate", heads, transform="none" if gguf else "negative_exp"),
        step_bias=binder.vector("state_step_bias", steps),
        gate_activation=spec.gate_activation,
        floor=spec.floor,
        step_range=spec.step_range,
        is_tiled=bool(gguf and gguf.tiles_value_heads),
    )
    plain = NormSpec(scope.spec.norm.epsilon)
    if not spec.is_mamba:
        head_norm = binder.norm("state_norm", spec.value_width, plain)
        return [*operations, replace(op, norm=head_norm)], op.target
    # Mamba norms after its gate, and across all the heads that share a key.
    grouped = binder.norm("state_norm", values // spec.key_heads, plain, spec.key_heads)
    op = replace(op, skip=binder.vector("state_skip", heads))
    return [*operations, op, Normalize(op.target, op.target, grouped)], op.target
