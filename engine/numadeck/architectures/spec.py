"""A decoder described as data. Families fill it in, and `lowering` turns it into operations."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

from numadeck.architectures.config import invalid_config
from numadeck.architectures.names import TensorNames
from numadeck.architectures.operations import Activation, Alibi, Routing
from numadeck.architectures.rope import Rope

Wiring = Literal[
    "sequential",  # Each branch reads a norm of the stream and adds to it.
    "parallel",  # Both branches read the layer's input, each through its own norm.
    "parallel_one_norm",
    "sandwich",  # Each branch's result is normed again before it is added.
    "normed_residual",  # Each branch adds to its norm's output instead of its input.
]


@dataclass(frozen=True, slots=True)
class NormSpec:
    epsilon: float
    centered: bool = False  # A layer norm with a bias, instead of an RMS norm.
    stored_minus_one: bool = False


@dataclass(frozen=True, slots=True)
class LatentSpec:
    """Keys and values expand from one cached vector; the rotated part of the key is shared."""

    query_rank: int | None
    rank: int
    value_width: int
    norm: NormSpec


@dataclass(frozen=True, slots=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_width: int
    rope: Rope | None = None
    adjacent_pairs: bool = False
    alibi: Alibi | None = None
    scale: float | None = None  # None means 1 / √head_width.
    window: int | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    head_norms: bool = False
    latent: LatentSpec | None = None

    def __post_init__(self) -> None:
        if self.head_width < 1:
            raise invalid_config(f"the hidden size is too small for {self.heads} heads")
        if self.heads % self.kv_heads:
            raise invalid_config(f"{self.heads} heads cannot share {self.kv_heads} KV heads")
        if self.rope and self.rope.width > self.head_width:
            raise invalid_config(f"rope covers more than a head's {self.head_width} values")


@dataclass(frozen=True, slots=True)
class FeedForwardSpec:
    width: int
    activation: Activation
    gated: bool = True
    bias: bool = False


@dataclass(frozen=True, slots=True)
class ExpertsSpec:
    count: int
    width: int
    activation: Activation
    routing: Routing
    has_selection_bias: bool = False
    scale: float = 1.0  # On the routed experts alone.
    shared_width: int | None = None  # Of an expert that every token passes through.
    shared_is_gated: bool = False

    def __post_init__(self) -> None:
        groups, top_groups = self.routing.groups, self.routing.top_groups
        if self.count % groups or top_groups > groups or (groups > 1 and self.count < 2 * groups):
            raise invalid_config(
                f"{self.count} experts cannot form {top_groups} of {groups} groups"
            )
        if self.routing.top_k > (available := self.count // groups * top_groups):
            raise invalid_config(f"a token takes {self.routing.top_k} of only {available} experts")


@dataclass(frozen=True, slots=True)
class LayerSpec:
    attention: AttentionSpec
    feed_forward: FeedForwardSpec | ExpertsSpec


@dataclass(frozen=True)
class DecoderSpec:
    hidden_size: int
    vocabulary: int
    max_context: int
    norm: NormSpec
    layers: tuple[LayerSpec, ...]
    names: TensorNames
    wiring: Wiring = "sequential"
    residual_scale: float = 1.0

    embedding_scale: float = 1.0
    embedding_norm: bool = False
    learned_positions: bool = False

    final_norm: bool = True
    tied_head: bool = False
    normalized_head: bool = False
    logit_scale: float = 1.0
    logit_softcap: float | None = None

    spare_layers: int = 0  # Stored after the last layer, and not part of the decoder.

    def with_attention(self, layers: Iterable[int] | None = None, **changes: Any) -> "DecoderSpec":
        """Change the attention of some layers, or of all."""
        chosen = set(range(len(self.layers)) if layers is None else layers)
        changed = (
            replace(layer, attention=replace(layer.attention, **changes))
            if index in chosen
            else layer
            for index, layer in enumerate(self.layers)
        )
        return replace(self, layers=tuple(changed))

    def with_experts(
        self, experts: ExpertsSpec, layers: Iterable[int] | None = None
    ) -> "DecoderSpec":
        """Replace the feed-forward of some layers, or of all."""
        chosen = set(range(len(self.layers)) if layers is None else layers)
        changed = (
            replace(layer, feed_forward=experts) if index in chosen else layer
            for index, layer in enumerate(self.layers)
        )
        return replace(self, layers=tuple(changed))
