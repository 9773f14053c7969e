"""The program's operations in torch. They share a dict of tensors and never write into one."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from numadeck.architectures import operations as spec
from numadeck.architectures.dividing import EXPERT_LOGITS
from numadeck.architectures.weights import Weight
from numadeck.backends.torch.layers import ACTIVATIONS, Normalizer, Projection, optional_norm
from numadeck.backends.torch.loading import Loader

# The program's buffers by name, and the step's inputs, whose names start with "@".
Values = dict[str, Tensor]
TOKENS = "@tokens"
POSITIONS = "@positions"


class Operation(ABC):
    # Whether the same kernels run whatever the values are, as compiling needs.
    is_static = True

    def __init__(
        self,
        sources: tuple[str, ...],
        targets: tuple[str, ...],
        scale: float = 1.0,
        accumulate: bool = False,
    ) -> None:
        self.reads = (*sources, *targets) if accumulate else sources
        self.writes = targets
        self._scale = scale
        self._accumulate = accumulate

    @abstractmethod
    def __call__(self, values: Values) -> None: ...

    def _store(self, values: Values, target: str, result: Tensor) -> None:
        if self._scale != 1:
            result = result * self._scale
        values[target] = values[target] + result if self._accumulate else result


class Embed(Operation):
    def __init__(self, op: spec.Embed, loader: Loader) -> None:
        sources = (TOKENS, POSITIONS) if op.positions else (TOKENS,)
        super().__init__(sources, (op.target,), op.scale)
        self.table = loader.readable(op.table)
        self.positions = loader.readable(op.positions) if op.positions else None
        self._dtype = loader.dtype

    def __call__(self, values: Values) -> None:
        target = self.writes[0]
        self._store(values, target, self.table.read(values[TOKENS], self._dtype))
        if self.positions is not None:
            values[target] = values[target] + self.positions.read(values[POSITIONS], self._dtype)


class Normalize(Operation):
    def __init__(self, op: spec.Normalize, loader: Loader) -> None:
        super().__init__((op.source,), (op.target,), accumulate=op.accumulate)
        self.norm = Normalizer(op.norm, loader)

    def __call__(self, values: Values) -> None:
        self._store(values, self.writes[0], self.norm(values[self.reads[0]]))


class Multiply(Operation):
    def __init__(self, op: spec.Multiply, loader: Loader) -> None:
        sources = tuple(each for each in (op.values, op.gate) if isinstance(each, str))
        super().__init__(sources, (op.target,), op.scale, op.accumulate)
        self._values, self._width = op.values, loader.buffers[op.target]
        self._gate = loader.vector(op.gate)[None] if isinstance(op.gate, Weight) else op.gate
        self._activation = ACTIVATIONS[op.activation]

    def __call__(self, values: Values) -> None:
        gate = values[self._gate] if isinstance(self._gate, str) else self._gate
        gate = None if gate is None else self._activation(gate)
        if self._values is None:
            assert gate is not None
            product = gate
        else:
            product = values[self._values]
            width = max(self._width, 0 if gate is None else gate.shape[1])
            product = (
                product.repeat(1, width // product.shape[1])
                if width > product.shape[1]
                else product
            )
            if gate is not None:
                parts = torch.unflatten(product, 1, (gate.shape[1], -1))
                product = (parts * gate.unsqueeze(2)).flatten(1).to(product.dtype)
        if product.shape[1] > self._width:
            product = torch.unflatten(product, 1, (-1, self._width)).sum(1)
        self._store(values, self.writes[0], product)


class NormedOperation(Operation):
    """An operation on one buffer, which it may normalise first."""

    def __init__(
        self,
        op: spec.Project | spec.FeedForward | spec.RouteExperts,
        targets: tuple[str, ...],
        loader: Loader,
        also_read: tuple[str, ...] = (),
    ) -> None:
        super().__init__((op.source, *also_read), targets, op.scale, op.accumulate)
        self.norm = optional_norm(op.norm, loader)

    def _input(self, values: Values) -> Tensor:
        source = values[self.reads[0]]
        return source if self.norm is None else self.norm(source)


class Project(NormedOperation):
    def __init__(self, op: spec.Project, loader: Loader) -> None:
        super().__init__(op, tuple(target for target, _ in op.outputs), loader)
        self.projection = Projection([linear for _, linear in op.outputs], loader)
        # A router's logits, rounded to 16 bits, would tie.
        self.is_exact = self.writes[0].startswith(EXPERT_LOGITS)

    def __call__(self, values: Values) -> None:
        inputs = self._input(values).float() if self.is_exact else self._input(values)
        for target, result in zip(self.writes, self.projection(inputs), strict=True):
            self._store(values, target, result)


class ProjectHeads(Operation):
    def __init__(self, op: spec.ProjectHeads, loader: Loader) -> None:
        super().__init__((op.source,), (op.target,))
        self.stack = loader.readable(op.stack)
        self._heads = op.stack.count
        self._carried = op.carried

    def __call__(self, values: Values) -> None:
        self.apply(values, self.stack.read(slice(None), values[self.reads[0]].dtype))

    def apply(self, values: Values, unpacked: Tensor) -> None:
        width = self.stack.columns
        heads = torch.unflatten(values[self.reads[0]], 1, (self._heads, width + self._carried))
        matrices = torch.unflatten(unpacked, 0, (self._heads, -1))
        result = heads[..., :width].transpose(0, 1).bmm(matrices.transpose(1, 2)).transpose(0, 1)
        if self._carried:
            result = torch.cat((result, heads[..., width:]), 2)
        values[self.writes[0]] = result.flatten(1)


class Perceptron:
    """A feed-forward network: a dense one, or one expert of a stack."""

    def __init__(
        self, op: spec.FeedForward | spec.RouteExperts, loader: Loader, item: int = 0
    ) -> None:
        self.widen = Projection([op.gate, op.up] if op.gate else [op.up], loader, item)
        self.narrow = Projection([op.down], loader, item)
        self._activation = ACTIVATIONS[op.activation]
        self._clamp = op.clamp

    def __call__(self, inputs: Tensor) -> Tensor:
        wide = self.widen(inputs)
        if len(wide) == 1:
            return self.narrow(self._activation(wide[0]))[0]
        gate, up = wide
        if clamp := self._clamp:
            gate = gate.clamp(max=clamp.limit) * clamp.sharpness
            up = (up.clamp(-clamp.limit, clamp.limit) + clamp.offset) / clamp.sharpness
        return self.narrow(self._activation(gate) * up)[0]


class FeedForward(NormedOperation):
    def __init__(self, op: spec.FeedForward, loader: Loader) -> None:
        super().__init__(op, (op.target,), loader)
        self.network = Perceptron(op, loader)
        self.output_gate = loader.vector(op.output_gate)[:, None] if op.output_gate else None

    def __call__(self, values: Values) -> None:
        inputs = self._input(values)
        result = self.network(inputs)
        if self.output_gate is not None:
            result = result * inputs.float().mm(self.output_gate).sigmoid().to(result.dtype)
        self._store(values, self.writes[0], result)
