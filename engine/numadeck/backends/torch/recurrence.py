"""Operations with a state of fixed size. They work in fp32."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from numadeck.architectures import recurrent as spec
from numadeck.backends.batch import Span, SpanError
from numadeck.backends.torch.layers import ACTIVATIONS, optional_norm
from numadeck.backends.torch.loading import Loader
from numadeck.backends.torch.operations import Values
from numadeck.backends.torch.spanwise import Angles, Spanwise
from numadeck.planning.plan import CachePlan

# Tokens that one set of matrix products takes. With a decay for each channel they cost far more.
_CHUNK, _CHUNK_BY_CHANNEL = 64, 8
NOTHING = -1e30  # The logit of a row that is not there.


class Slots:
    """Every slot's copy of one tensor."""

    def __init__(self, *shape: int) -> None:
        self._shape = shape
        self.all = torch.empty(0)

    def allocate(self, cache: CachePlan, device: torch.device) -> None:
        self.all = torch.empty(cache.slots, *self._shape, device=device)

    def read(self, span: Span) -> Tensor:
        if not 0 <= span.write_slot != span.read_slot or (span.position and span.read_slot < 0):
            raise SpanError("a span needs a slot to read, and another to write")
        return self.all[span.read_slot] if span.position else self.all.new_zeros(self._shape)

    def write(self, span: Span, state: Tensor) -> None:
        self.all[span.write_slot] = state


class Window:
    """A convolution, and the inputs that it still needs."""

    def __init__(self, op: spec.Convolution, dilation: int, loader: Loader) -> None:
        self.taps = loader.vector(op.weight).view(op.taps, -1)
        self.bias = loader.vector(op.bias) if op.bias else None
        self.activation, self.dilation = op.activation, dilation
        self.slots = Slots((op.taps - 1) * dilation, op.channels)

    def __call__(self, inputs: Tensor, span: Span) -> Tensor:
        count, rows = len(inputs), torch.cat((self.slots.read(span), inputs.float()))
        self.slots.write(span, rows[count:])
        windows = rows.unfold(0, count, self.dilation).transpose(1, 2)
        sums = (windows * self.taps.unsqueeze(1)).sum(0)
        return ACTIVATIONS[self.activation](sums if self.bias is None else sums + self.bias)


class Convolve(Spanwise):
    def __init__(self, op: spec.Convolve, loader: Loader) -> None:
        super().__init__((op.source, op.target if op.accumulate else None), op.target)
        self._op, self.window = op, Window(op.convolution, op.dilation, loader)

    def allocate(self, cache: CachePlan, device: torch.device) -> None:
        self.window.slots.allocate(cache, device)

    def _run_span(self, values: Values, span: Span, angles: Angles) -> Tensor:
        source = values[self._op.source]
        result = self.window(source, span).to(source.dtype)
        return values[self._op.target] + result if self._op.accumulate else result


class Recur(Spanwise):
    def __init__(self, op: spec.Recur, loader: Loader) -> None:
        super().__init__((op.query, op.key, op.value, op.gate, op.step, op.strength), op.target)
        self._op = op
        self.windows = [Window(each, 1, loader) for each in op.convolutions]
        self.rate, self.step_bias = loader.vector(op.rate)[:, None], loader.vector(op.step_bias)
        self.skip = loader.vector(op.skip)[:, None] if op.skip else None
        self.norm = optional_norm(op.norm, loader)
        self.states = Slots(op.heads, op.key_width, op.value_width)
        heads = torch.arange(op.heads, device=loader.device)
        group = op.heads // op.key_heads
        self._key_heads = heads % op.key_heads if op.is_tiled else heads // group

    def allocate(self, cache: CachePlan, device: torch.device) -> None:
        for slots in (self.states, *(window.slots for window in self.windows)):
            slots.allocate(cache, device)

    def _run_span(self, values: Values, span: Span, angles: Angles) -> Tensor:
        op, count = self._op, len(span.inputs)
        sources = zip(self.windows, (op.query, op.key, op.value), strict=True)
        q, k, v = (window(values[name], span) for window, name in sources)
        q, k = (each.reshape(count, op.key_heads, -1)[:, self._key_heads] for each in (q, k))
        v = v.reshape(count, op.heads, -1)
        raw = (values[op.step].float() + self.step_bias).view(count, op.heads, -1)
        strengths = functional.softplus(raw).clamp(*op.step_range)
        decays = op.floor * (-self.rate * raw).sigmoid() if op.floor else self.rate * strengths
        if op.strength:
            strengths = values[op.strength].float().sigmoid().unsqueeze(2)
            q, k = (each * (each.square().sum(2, keepdim=True) + 1e-6).rsqrt() for each in (q, k))
            q = q / math.sqrt(op.key_width)

        state, outputs = self.states.read(span), []
        size = _CHUNK if decays.shape[2] == 1 else _CHUNK_BY_CHANNEL
        parts = (
            torch.split(each.transpose(0, 1), size, 1) for each in (q, k, v, decays, strengths)
        )
        for chunk in zip(*parts, strict=True):
            output, state = _advance(state, chunk, corrects=op.strength is not None)
            outputs.append(output)
        self.states.write(span, state)

        result = torch.cat(outputs, 1).transpose(0, 1)
        result = result if self.skip is None else result + self.skip * v
        result = self.norm(result) if self.norm else result
        gate = values[op.gate]
        return (result.flatten(1) * ACTIVATIONS[op.gate_activation](gate.float())).to(gate.dtype)


def _advance(state: Tensor, chunk: tuple[Tensor, ...], corrects: bool) -> tuple[Tensor, Tensor]:
    """The outputs of some tokens, and the state after them. Tensors are [heads, tokens, values].

    The delta rule's changes depend on the earlier ones, which makes a triangular system.
    """
    q, k, v, decays, strengths = chunk
    totals, count = decays.cumsum(1), q.shape[1]
    kept = totals.exp()
    changes = strengths * (v - (k * kept).bmm(state) if corrects else v)
    is_later = torch.ones(count, count, dtype=torch.bool, device=q.device).triu(1)
    gaps = totals.unsqueeze(2) - totals.unsqueeze(1)
    fading = gaps.masked_fill(is_later.unsqueeze(2), -torch.inf).exp()

    def overlaps(rows: Tensor) -> Tensor:
        if fading.shape[3] == 1:
            return rows.bmm(k.transpose(1, 2)) * fading.squeeze(3)
        return (rows.unsqueeze(2) * k.unsqueeze(1) * fading).sum(3)

    if corrects and count > 1:
        system = strengths * overlaps(k)
        changes = torch.linalg.solve_triangular(system, changes, upper=False, unitriangular=True)
    outputs = (q * kept).bmm(state) + overlaps(q).bmm(changes)
    added = (k * fading[:, -1]).transpose(1, 2).bmm(changes)
    return outputs, state * kept[:, -1].unsqueeze(2) + added


class Average(Spanwise):
    """A pool is its average and the logarithm of its weight, so it joins a run as one more row."""

    def __init__(self, op: spec.Average, loader: Loader) -> None:
        super().__init__((op.source, op.gate), op.target)
        self._op = op
        self.bias = loader.vector(op.bias).view(op.size, -1) if op.bias else None
        # The run under way, and with overlaps the first half of the run before it.
        self.slots = Slots(2, op.width * (3 if op.overlaps else 1))

    def allocate(self, cache: CachePlan, device: torch.device) -> None:
        self.slots.allocate(cache, device)

    def _run_span(self, values: Values, span: Span, angles: Angles) -> Tensor:
        op, source, turn = self._op, values[self._op.source], span.position % self._op.size
        count, wide = source.shape
        logits = values[op.gate].float() if op.gate else torch.zeros_like(source.float())
        places = torch.arange(turn, turn + count, device=source.device)
        if self.bias is not None:
            logits = logits + self.bias[places % op.size]
        kept = self.slots.read(span)
        # The last run is always the one under way, even if it is still empty.
        rows = source.new_zeros(
            (turn + count) // op.size + 1, op.size, 2, wide, dtype=torch.float32
        )
        rows[:, :, 1] = NOTHING
        rows.view(-1, 2, wide)[turn : turn + count] = torch.stack((source.float(), logits), 1)
        if turn:
            rows[0, 0] = kept[:, :wide]
        pools = _pooled(rows)
        state, results = pools[-1], pools
        if op.overlaps:
            first = kept[:, wide:].clone()
            if span.position < op.size:
                first[1] = NOTHING
            earlier = torch.cat((first[None], pools[:-1, :, : op.width]))
            results = _pooled(torch.stack((earlier, pools[:, :, op.width :]), 1))
            state = torch.cat((state, earlier[-1]), 1)
        self.slots.write(span, state)
        return results[places // op.size, 0].to(source.dtype)


def _pooled(rows: Tensor) -> Tensor:
    """[runs, rows, values and logits, width] without its second axis."""
    values, logits = rows.unbind(2)
    return torch.stack(((values * logits.softmax(1)).sum(1), logits.logsumexp(1)), 1)
