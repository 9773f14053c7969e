"""Operations that carry a state of fixed size from each token of a sequence to the next."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from numadeck.architectures.operations import Activation, Norm
from numadeck.architectures.weights import Weight

CHANNEL_GROUP = 64  # Channels that stay on one shard.


class State(NamedTuple):
    """The fp32 values that an operation keeps in a slot. Each part lies on one shard."""

    parts: int
    values: int  # Of one part.


@dataclass(frozen=True, slots=True)
class Convolution:
    """Causal, and each channel by itself. `weight` is [taps][channels], the oldest tap first."""

    weight: Weight
    taps: int
    bias: Weight | None = None
    activation: Activation = "identity"

    @property
    def channels(self) -> int:
        return self.weight.columns // self.taps


@dataclass(frozen=True, slots=True)
class Convolve:
    """target = convolution(source), with taps that lie `dilation` tokens apart."""

    source: str
    target: str
    convolution: Convolution
    dilation: int = 1
    accumulate: bool = False

    @property
    def depth(self) -> int:
        return (self.convolution.taps - 1) * self.dilation

    @property
    def state(self) -> State:
        return State(-(-self.convolution.channels // CHANNEL_GROUP), self.depth * CHANNEL_GROUP)


@dataclass(frozen=True, slots=True)
class Recur:
    """Linear attention. Each head keeps a matrix S, of key_width × value_width.

    q, k and v are convolutions of their buffers. With x = step + step_bias, which has one value
    for each head or for each of its key channels, Δ = clip(softplus(x), step_range) and
    S ← exp(rate · Δ) S. With a `floor`, the exponent is floor · σ(-rate · x) instead.

    With `strength` it is the delta rule: q and k become unit vectors, q is divided by
    √key_width, and S ← S + k (σ(strength) (v - Sᵀk))ᵀ. Without, it is Mamba-2: S ← S + k (Δ v)ᵀ.

    target = norm(Sᵀq + skip · v) · gate_activation(gate), head by head.
    """

    query: str
    key: str
    value: str
    gate: str
    step: str
    strength: str | None
    target: str
    heads: int
    key_heads: int
    key_width: int
    value_width: int
    convolutions: tuple[Convolution, ...]  # Of q, k and v.
    rate: Weight
    step_bias: Weight
    gate_activation: Activation = "silu"
    norm: Norm | None = None
    skip: Weight | None = None
    floor: float | None = None
    step_range: tuple[float, float] = (0.0, math.inf)
    # Head j reads key head j mod key_heads. Otherwise neighbours share a key head.
    is_tiled: bool = False

    @property
    def state(self) -> State:
        """A head keeps its own copy of the inputs that it convolves, so it needs no other head."""
        inputs = (self.convolutions[0].taps - 1) * (2 * self.key_width + self.value_width)
        return State(self.heads, self.key_width * -(-self.value_width // 32) * 32 + inputs)


@dataclass(frozen=True, slots=True)
class Average:
    """Pools each run of `size` positions, weighing every channel by a softmax of its logits.

    The logits are `gate` plus `bias`, which has a row for each place in a run. Only the target's
    row at the end of a run means anything. With `overlaps`, source, gate and bias are twice as
    wide: their second half counts in its own run, and their first half in the next one.
    """

    source: str
    target: str
    width: int
    size: int
    gate: str | None = None
    bias: Weight | None = None
    overlaps: bool = False

    @property
    def state(self) -> State:
        """A running softmax is a largest logit, a sum of weights and a weighted sum."""
        return State(-(-self.width // CHANNEL_GROUP), 3 * (1 + self.overlaps) * CHANNEL_GROUP)


Recurrent = Convolve | Recur | Average
