"""The coarse operations that both backends execute.

Operations read and write named float buffers of shape [tokens, width]. With `accumulate`, the
result is added to the target instead of replacing it. `recurrent` and `sparse` have the rest.
"""

from dataclasses import dataclass
from typing import Literal

from numadeck.architectures.weights import Weight

HIDDEN = "hidden"  # The residual stream.

Activation = Literal[
    "silu", "gelu", "gelu_tanh", "relu", "relu2", "sigmoid", "softplus", "tanh", "identity"
]


@dataclass(frozen=True, slots=True)
class Norm:
    """RMS norm, or layer norm when `centered`, over `group` values, or all that `weight` has."""

    weight: Weight | None
    epsilon: float
    bias: Weight | None = None
    centered: bool = False
    group: int = 0

    @property
    def width(self) -> int:
        return self.group or (self.weight.columns if self.weight else 0)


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
    """target = norm(source); the two may be the same buffer.

    A narrower norm takes the row group by group. Its weight covers one group, or the whole row.
    """

    source: str
    target: str
    norm: Norm
    accumulate: bool = False


@dataclass(frozen=True, slots=True)
class Multiply:
    """target = scale · values · activation(gate), value by value. Either factor may be missing.

    The product is as wide as the widest of the three. Narrower `values` are repeated whole, and
    a narrower `gate` value by value. A narrower target takes the sum of the product's parts.
    """

    target: str
    values: str | None = None
    gate: str | Weight | None = None
    activation: Activation = "identity"
    scale: float = 1.0
    accumulate: bool = False


@dataclass(frozen=True, slots=True)
class Match:
    """One value for each part of two rows: the signed root of scale · their dot product."""

    left: str
    right: str
    target: str
    scale: float


@dataclass(frozen=True, slots=True)
class MixStreams:
    """Reads a branch's input out of n parallel streams, and mixes the streams with each other.

    `logits` has n values r, and with `openings` n more w and an n × n matrix C. Each of the three
    takes its own entry of `scales`, and then all take `biases`. target = Σ (σ(r) + epsilon) ·
    stream, and openings = 2σ(w). C gets a softmax along its rows and `rounds` of balancing, and
    stream j becomes Σᵢ C[i][j] · stream i.
    """

    streams: str
    logits: str
    target: str
    scales: Weight
    biases: Weight
    epsilon: float
    openings: str | None = None
    rounds: int = 0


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
    # For a cache that is read entry by entry, how many positions make one entry.
    stride: int | None = None


@dataclass(frozen=True, slots=True)
class Attend:
    """Norm and rotate queries and keys, append keys and values to the cache, and attend.

    Head norms cover the first values of a head. Without a `value` buffer, the values are the
    first `value_width` of each key and only keys are cached (latent attention). Without a `key`
    either, it reads what the latest layer with the same `cache` has kept.
    """

    query: str
    key: str | None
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
    value_norm: Norm | None = None
    sinks: Weight | None = None  # For each head, the score of one more key, which has no value.
    # If not, a span is a whole text, and queries see as far forward as they do back.
    is_causal: bool = True

    @property
    def cache(self) -> PagedCache:
        value_width = None if self.key and self.value is None else self.value_width
        return PagedCache(self.kv_heads, self.key_width, value_width, self.window)


@dataclass(frozen=True, slots=True)
class Clamp:
    """With g = min(gate, limit) and u = clip(up, ±limit), the hidden layer of a gated network is
    activation(sharpness · g) / sharpness · (u + offset)."""

    limit: float
    sharpness: float = 1.0
    offset: float = 0.0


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
    clamp: Clamp | None = None


Scoring = Literal["softmax", "sigmoid", "sqrtsoftplus"]


@dataclass(frozen=True, slots=True)
class Routing:
    """Turns router logits into `top_k` experts and their weights.

    `selection_bias` counts only for choosing. With several `groups`, each is ranked by the sum of
    its best two biased scores, and experts come from the best `top_groups`.
    """

    top_k: int
    scoring: Scoring = "softmax"
    renormalize: bool = True
    selection_bias: Weight | None = None
    groups: int = 1
    top_groups: int = 1
    softcap: float | None = None  # On the logits.
    expert_scales: Weight | None = None  # On the final weights.
    chosen: str | None = None  # A buffer that names the experts, so that scores only weigh them.


@dataclass(frozen=True, slots=True)
class RouteExperts:
    """With x = norm(source): target = scale · Σ weight · expert(x), over feed-forward stacks.

    `routing` chooses the experts and their weights from router(x), or from a buffer of logits.
    A stack's bias is one vector, expert after expert.
    """

    source: str
    target: str
    router: Linear | str
    routing: Routing
    gate: Linear | None
    up: Linear
    down: Linear
    activation: Activation
    norm: Norm | None = None
    scale: float = 1.0
    accumulate: bool = False
    clamp: Clamp | None = None

    @property
    def count(self) -> int:
        return self.up.weight.count

    @property
    def stacks(self) -> tuple[Weight, ...]:
        return tuple(each.weight for each in (self.gate, self.up, self.down) if each)
