"""The coarse operations that both backends execute.

Operations read and write named float buffers of shape [tokens, width]. With `accumulate`, the
result is added to the target instead of replacing it.
"""

from dataclasses import dataclass
from typing import Literal

from numadeck.architectures.weights import Weight

HIDDEN = "hidden"  # The residual stream.

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]


@dataclass(frozen=True, slots=True)
class Norm:
    """RMS norm, or layer norm when `centered`, over as many values as `weight` has."""

    weight: Weight
    epsilon: float
    bias: Weight | None = None
    centered: bool = False


@dataclass(frozen=True, slots=True)
class Linear:
    weight: Weight
    bias: Weight | None = None


@dataclass(frozen=True, slots=True)
class Embed:
    """target = scale · table[token] + positions[position]"""

    target: str
    table: Weight
    scale: float = 1.0
    positions: Weight | None = None


@dataclass(frozen=True, slots=True)
class Normalize:
    """target = norm(source); the two may be the same buffer."""

    source: str
    target: str
    norm: Norm
    accumulate: bool = False


@dataclass(frozen=True, slots=True)
class Project:
    """Each target = scale · linear(norm(source)). No target may be the source."""

    source: str
    outputs: tuple[tuple[str, Linear], ...]
    norm: Norm | None = None
    scale: float = 1.0
    accumulate: bool = False


@dataclass(frozen=True, slots=True)
class ProjectHeads:
    """Multiply each head by its own matrix of a stack; its last `carried` values pass through."""

    source: str
    target: str
    stack: Weight
    carried: int = 0


@dataclass(frozen=True, slots=True)
class Rotation:
    """Rope over `width` values of each query and key head, starting at `offset`."""

    table: int  # Index into `Program.ropes`.
    width: int
    offset: int = 0
    adjacent_pairs: bool = False  # Otherwise value i pairs with value i + width / 2.


@dataclass(frozen=True, slots=True)
class Alibi:
    """Adds scale · slope · key position to each head's scaled scores."""

    slopes: tuple[float, ...]
    scale: float = 1.0
    round_to_bf16: bool = False  # Round the position, and slope · position, before scaling.


@dataclass(frozen=True, slots=True)
class PagedCache:
    """What an attention keeps of each position. Layers that keep the same share a page pool."""

    kv_heads: int
    key_width: int
    value_width: int | None  # None where only keys are kept.
    window: int | None


@dataclass(frozen=True, slots=True)
class Attend:
    """Norm and rotate queries and keys, append keys and values to the cache, attend causally.

    Head norms cover the first values of a head. Without a `value` buffer, the values are the
    first `value_width` of each key and only keys are cached (latent attention).
    """

    query: str
    key: str
    value: str | None
    target: str
    heads: int
    kv_heads: int
    key_width: int
    value_width: int
    scale: float
    rotation: Rotation | None = None
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    alibi: Alibi | None = None
    window: int | None = None  # Positions that a query sees, its own included.

    @property
    def cache(self) -> PagedCache:
        value_width = None if self.value is None else self.value_width
        return PagedCache(self.kv_heads, self.key_width, value_width, self.window)


@dataclass(frozen=True, slots=True)
class FeedForward:
    """With x = norm(source): target = scale · sigmoid(output_gate · x) · down(inner).

    inner is activation(gate(x)) · up(x), or activation(up(x)) without a gate. `output_gate` is a
    vector. The target may be the source.
    """

    source: str
    target: str
    up: Linear
    down: Linear
    activation: Activation
    gate: Linear | None = None
    norm: Norm | None = None
    output_gate: Weight | None = None
    scale: float = 1.0
    accumulate: bool = False


@dataclass(frozen=True, slots=True)
class Routing:
    """Turns router logits into `top_k` experts and their weights.

    `selection_bias` counts only for choosing. With several `groups`, each is ranked by the sum of
    its best two biased scores, and experts come from the best `top_groups`.
    """

    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    renormalize: bool = True
    selection_bias: Weight | None = None
    groups: int = 1
    top_groups: int = 1


@dataclass(frozen=True, slots=True)
class RouteExperts:
    """With x = norm(source): target = scale · Σ weight · expert(x), over gated feed-forward stacks.

    `routing` chooses the experts and their weights from router(x).
    """

    source: str
    target: str
    router: Linear
    routing: Routing
    gate: Weight
    up: Weight
    down: Weight
    activation: Activation
    norm: Norm | None = None
    scale: float = 1.0
    accumulate: bool = False


Operation = Embed | Normalize | Project | ProjectHeads | Attend | FeedForward | RouteExperts
