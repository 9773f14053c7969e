"""Loaded norms and projections: the parts that operations are made of."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from numadeck.architectures.operations import Activation, Linear, Norm
from numadeck.backends.torch.fast_paths import FUSED_NORM, fused_rms_norm, plain_rms_norm
from numadeck.backends.torch.loading import Loader


def _gelu_tanh(values: Tensor) -> Tensor:
    return functional.gelu(values, approximate="tanh")


def _relu2(values: Tensor) -> Tensor:
    return values.relu().square()


def _identity(values: Tensor) -> Tensor:
    return values


ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": _gelu_tanh,
    "relu": torch.relu,
    "relu2": _relu2,
    "sigmoid": torch.sigmoid,
    "softplus": functional.softplus,
    "tanh": torch.tanh,
    "identity": _identity,
}


class Normalizer:
    """A norm over the last axis or over its groups, always worked out in fp32."""

    def __init__(self, norm: Norm, loader: Loader) -> None:
        self.width = norm.width
        ones = torch.ones(norm.width, device=loader.device)
        self.weight = loader.vector(norm.weight) if norm.weight else ones
        self.by_group: Tensor | None = None
        if len(self.weight) > norm.width:
            self.weight, self.by_group = ones, self.weight
        self.bias = loader.vector(norm.bias) if norm.bias else None
        self.epsilon = norm.epsilon
        self.centered = norm.centered
        self._rms_norm = fused_rms_norm if FUSED_NORM in loader.fast_paths else plain_rms_norm

    def is_plain_rms(self, width: int) -> bool:
        """Whether it is one gain for each of so many values, and one factor for all."""
        return self.width == width and not self.centered and self.bias is None

    def __call__(self, values: Tensor) -> Tensor:
        if values.dtype != torch.float32:
            return self(values.float()).to(values.dtype)
        if values.shape[-1] > self.width:
            values = self(torch.unflatten(values, -1, (-1, self.width))).flatten(-2)
            return values if self.by_group is None else values * self.by_group
        if self.centered:
            return torch.layer_norm(values, (self.width,), self.weight, self.bias, self.epsilon)
        values = self._rms_norm(values, self.weight, self.epsilon)
        return values if self.bias is None else values + self.bias


def optional_norm(norm: Norm | None, loader: Loader) -> Normalizer | None:
    return Normalizer(norm, loader) if norm else None


class Projection:
    """Linear maps of one input. Neighbours that are stored alike share a single product."""

    def __init__(self, linears: Sequence[Linear], loader: Loader, item: int = 0) -> None:
        runs: list[list[Linear]] = []
        for linear in linears:
            if runs and loader.can_join((runs[-1][0].weight, item), (linear.weight, item)):
                runs[-1].append(linear)
            else:
                runs.append([linear])
        self.products = [Product(run, loader, item) for run in runs]

    def __call__(self, inputs: Tensor) -> list[Tensor]:
        return [output for product in self.products for output in product(inputs)]


class Product:
    def __init__(self, linears: Sequence[Linear], loader: Loader, item: int) -> None:
        self.matrix = loader.matrix([(linear.weight, item) for linear in linears])
        widths = [linear.weight.rows for linear in linears]
        stored = [loader.stored_rows(linear.weight) for linear in linears]
        self.is_padded = widths != stored
        # With padding, every second piece of the result is dropped.
        with_padding = [size for w, s in zip(widths, stored, strict=True) for size in (w, s - w)]
        self._sizes = with_padding if self.is_padded else widths
        self.bias: Tensor | None = None
        if any(linear.bias for linear in linears):
            self.bias = torch.zeros(sum(stored), dtype=loader.dtype, device=loader.device)
            for linear, piece in zip(linears, self.bias.split_with_sizes(stored), strict=True):
                if linear.bias:
                    rows = linear.weight.rows
                    piece[:rows] = loader.vector(linear.bias)[item * rows : (item + 1) * rows]

    def __call__(self, inputs: Tensor) -> Sequence[Tensor]:
        outputs = self.matrix.multiply(inputs)
        if self.bias is not None:
            outputs = outputs + self.bias
        return self.split(outputs)

    def split(self, outputs: Tensor) -> Sequence[Tensor]:
        if len(self._sizes) == 1:
            return (outputs,)
        pieces = outputs.split_with_sizes(self._sizes, 1)
        return pieces[::2] if self.is_padded else pieces
