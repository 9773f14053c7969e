"""The operations on several residual streams. They work in fp32."""

import torch

from numadeck.architectures import operations as spec
from numadeck.backends.torch.loading import Loader
from numadeck.backends.torch.operations import Operation, Values


class Match(Operation):
    def __init__(self, op: spec.Match, loader: Loader) -> None:
        super().__init__((op.left, op.right), (op.target,))
        self._parts, self._factor = loader.buffers[op.target], op.scale

    def __call__(self, values: Values) -> None:
        left, right = (values[name] for name in self.reads)
        products = torch.unflatten(left.float() * right, 1, (self._parts, -1)).sum(2) * self._factor
        roots = products.abs().clamp_min(1e-6).sqrt() * products.sign()
        values[self.writes[0]] = roots.to(left.dtype)


class MixStreams(Operation):
    def __init__(self, op: spec.MixStreams, loader: Loader) -> None:
        targets = (op.target, op.streams, op.openings) if op.openings else (op.target,)
        super().__init__((op.streams, op.logits), targets)
        count = self._count = loader.buffers[op.streams] // loader.buffers[op.target]
        kinds = (torch.arange(op.biases.columns, device=loader.device) // count).clamp_max(2)
        self._scales, self._biases = loader.vector(op.scales)[kinds], loader.vector(op.biases)
        self._epsilon, self._rounds = op.epsilon, op.rounds

    def __call__(self, values: Values) -> None:
        count, epsilon, dtype = self._count, self._epsilon, values[self.reads[0]].dtype
        streams = torch.unflatten(values[self.reads[0]].float(), 1, (count, -1))
        logits = values[self.reads[1]].float() * self._scales + self._biases
        shares = logits[:, :count].sigmoid() + epsilon
        values[self.writes[0]] = (streams * shares.unsqueeze(2)).sum(1).to(dtype)
        if len(self.writes) == 1:
            return
        matrix = torch.unflatten(logits[:, 2 * count :], 1, (count, count)).softmax(2) + epsilon
        for axis in (1, *(2, 1) * (self._rounds - 1)):
            matrix = matrix / (matrix.sum(axis, keepdim=True) + epsilon)
        values[self.writes[1]] = matrix.transpose(1, 2).bmm(streams).flatten(1).to(dtype)
        values[self.writes[2]] = (2 * logits[:, count : 2 * count].sigmoid()).to(dtype)
