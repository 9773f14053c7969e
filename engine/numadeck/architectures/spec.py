"""A decoder described as data. Families fill it in, and `lowering` turns it into operations."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

from numadeck.architectures.config import invalid_config, unsupported
from numadeck.architectures.lookups import Ngrams
from numadeck.architectures.names import TensorNames
from numadeck.architectures.operations import Activation, Alibi, Clamp, Routing
from numadeck.architectures.rope import Rope

_LONGEST_RUN = 128  # Runs must divide a page of the cache.

Wiring = Literal[
    "sequential",  # Each branch reads a norm of the stream and adds to it.
    "parallel",  # Both branches read the layer's input, each through its own norm.
    "parallel_one_norm",
    "sandwich",  # Each branch's result is normed again before it is added.
    "normed_residual",  # Each branch adds to its norm's output instead of its input.
    "post_norm",  # Each branch reads the stream, which is normed once the branch has added to it.
]


@dataclass(frozen=True, slots=True)
class NormSpec:
    epsilon: float
    centered: bool = False  # A layer norm with a bias, instead of an RMS norm.
    stored_minus_one: bool = False
    is_weightless: bool = False


@dataclass(frozen=True, slots=True)
class LatentSpec:
    """Keys and values expand from one cached vector; the rotated part of the key is shared."""

    query_rank: int | None
    rank: int
    value_width: int
    norm: NormSpec


@dataclass(frozen=True, slots=True)
class PoolingSpec:
    """One key stands for each run of `size` positions."""

    size: int
    is_learned: bool = True  # Otherwise it is their mean.
    overlaps: bool = False
    norms_first: bool = False  # The keys are normed before they are pooled, and not after.

    def __post_init__(self) -> None:
        if _LONGEST_RUN % self.size:
            raise unsupported(f"keys pooled in runs of {self.size}")


@dataclass(frozen=True, slots=True)
class IndexerSpec:
    """A small attention that only chooses what the real one may see. See `sparse.Choose`."""

    heads: int
    width: int
    count: int  # Of positions, runs or blocks.
    key_norm: NormSpec
    norms_queries: bool = False
    is_weighted: bool = False
    pooling: PoolingSpec | None = None
    adds_tail: bool = False
    block: int | None = None
    forced: int = 0
    is_borrowed: bool = False  # The layer takes the latest choice, and has no indexer of its own.


@dataclass(frozen=True, slots=True)
class SharedHeadSpec:
    """One head is both key and value for all queries. Beyond the window they see pooled ones."""

    query_rank: int
    output_groups: int
    output_rank: int
    pooling: PoolingSpec | None = None


@dataclass(frozen=True, slots=True)
class GateSpec:
    activation: Activation = "sigmoid"
    is_per_head: bool = False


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
    head_norm: NormSpec | None = None  # None means the model's usual norm.
    norms_heads_together: bool = False
    norms_values: bool = False
    keys_are_values: bool = False  # Before their norm and rope.
    borrows_cache: bool = False  # From the latest layer with the same shape and window.
    gate: GateSpec | None = None
    sinks: bool = False
    is_causal: bool = True
    latent: LatentSpec | None = None
    shared_head: SharedHeadSpec | None = None
    indexer: IndexerSpec | None = None

    def __post_init__(self) -> None:
        if self.head_width < 1:
            raise invalid_config(f"the hidden size is too small for {self.heads} heads")
        if self.heads % self.kv_heads:
            raise invalid_config(f"{self.heads} heads cannot share {self.kv_heads} KV heads")
        if self.rope and self.rope.width > self.head_width:
            raise invalid_config(f"rope covers more than a head's {self.head_width} values")
        if self.rope and self.indexer and self.rope.width > self.indexer.width:
            raise invalid_config("rope covers more than a head of the indexer")
        if self.indexer and self.indexer.block and self.indexer.heads != self.kv_heads:
            raise invalid_config("the indexer needs one head for each KV head")


@dataclass(frozen=True, slots=True)
class RecurrenceSpec:
    """A delta net, or with `is_mamba` Mamba-2. See `recurrent.Recur`."""

    heads: int
    key_heads: int
    key_width: int
    value_width: int
    taps: int
    activation: Activation
    gate_activation: Activation = "silu"
    is_mamba: bool = False
    bias: bool = False
    convolution_bias: bool = False
    step_range: tuple[float, float] = (0.0, math.inf)
    # Each key channel decays by itself, and steps and gates pass through this many values.
    rank: int | None = None
    floor: float | None = None

    def __post_init__(self) -> None:
        if self.heads % self.key_heads:
            raise invalid_config(f"{self.heads} heads cannot share {self.key_heads} key heads")


@dataclass(frozen=True, slots=True)
class ConvolutionSpec:
    """A short convolution between two gates."""

    taps: int
    bias: bool = False


@dataclass(frozen=True, slots=True)
class FeedForwardSpec:
    width: int
    activation: Activation
    gated: bool = True
    bias: bool = False
    clamp: Clamp | None = None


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
    gated: bool = True
    bias: bool = False  # On the router and the routed experts.
    outer_bias: bool = False  # On the shared expert, and around a narrower space.
    clamp: Clamp | None = None
    narrow_width: int | None = None  # Of a space in which the routed experts work.
    is_chosen_by_token: bool = False

    def __post_init__(self) -> None:
        groups, top_groups = self.routing.groups, self.routing.top_groups
        if self.count % groups or top_groups > groups or (groups > 1 and self.count < 2 * groups):
            raise invalid_config(
                f"{self.count} experts cannot form {top_groups} of {groups} groups"
            )
        if self.routing.top_k > (available := self.count // groups * top_groups):
            raise invalid_config(f"a token takes {self.routing.top_k} of only {available} experts")


@dataclass(frozen=True, slots=True)
class NgramSpec:
    """Rows for the latest tokens, gated into every stream."""

    hashing: Ngrams
    rows: int
    width: int  # Of all heads together.
    taps: int


@dataclass(frozen=True, slots=True)
class LayerSpec:
    attention: AttentionSpec | None
    feed_forward: FeedForwardSpec | ExpertsSpec | None
    recurrence: RecurrenceSpec | ConvolutionSpec | None = None  # In place of attention.
    beside: ExpertsSpec | None = None  # They run beside the feed-forward, with norms of their own.
    ngrams: NgramSpec | None = None


@dataclass(frozen=True, slots=True)
class StreamsSpec:
    """The residual is several streams. Each branch reads a mix of them, and writes to all."""

    count: int
    rank: int | None = None  # Gates of this rank mix them. Otherwise see `MixStreams`.
    rounds: int = 0
    epsilon: float = 0.0
    ends_with_mean: bool = False


@dataclass(frozen=True, slots=True)
class LayerInputSpec:
    """Every layer has an embedding of its own, which gates one more branch."""

    width: int
    vocabulary: int
    activation: Activation


@dataclass(frozen=True, slots=True)
class PredictionSpec:
    """Layers that guess a further token from a token and the state that predicted it."""

    layers: tuple[LayerSpec, ...]
    base: str | None = None  # Prefixes their names. Without one they follow the last layer.
    layer: str | None = None  # In place of `TensorNames.layer`.
    keeps_streams: bool = False  # They read the model's streams, instead of its final state.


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
    embedding_norm: NormSpec | None = None
    learned_positions: bool = False
    first_position: int = 0  # The row of position 0.
    text_kinds: int = 0  # Rows of an embedding that tells the texts of a pair apart.
    layer_input: LayerInputSpec | None = None
    streams: StreamsSpec | None = None
    output_norm: NormSpec | None = None  # Around a branch, if it differs from `norm`.
    scales_layers: bool = False  # Each layer ends by multiplying the stream with a stored number.

    final_norm: bool = True
    last_norm: NormSpec | None = None  # The final one, if it differs from `norm`.
    tied_head: bool = False
    normalized_head: bool = False
    logit_scale: float = 1.0
    logit_softcap: float | None = None

    has_pooler: bool = False  # A score head reads the first token, through one more layer.

    spare_layers: int = 0  # Stored after the last layer, and not part of the decoder.
    prediction: PredictionSpec | None = None

    def with_layers(self, layers: Iterable[int] | None = None, **changes: Any) -> "DecoderSpec":
        """Change some layers, or all."""
        return self._changed(layers, lambda layer: replace(layer, **changes))

    def with_attention(self, layers: Iterable[int] | None = None, **changes: Any) -> "DecoderSpec":
        """Change the attention of some layers, or of all that have one."""
        return self._changed(
            layers,
            lambda layer: replace(
                layer, attention=layer.attention and replace(layer.attention, **changes)
            ),
        )

    def with_experts(
        self, experts: ExpertsSpec, layers: Iterable[int] | None = None
    ) -> "DecoderSpec":
        """Replace the feed-forward of some layers, or of all."""
        return self.with_layers(layers, feed_forward=experts)

    def with_clamp(self, clamp: Clamp) -> "DecoderSpec":
        return self._changed(
            None,
            lambda layer: replace(
                layer, feed_forward=layer.feed_forward and replace(layer.feed_forward, clamp=clamp)
            ),
        )

    @property
    def attentions(self) -> list[AttentionSpec]:
        return [layer.attention for layer in self.layers if layer.attention]

    def _changed(
        self, layers: Iterable[int] | None, change: Callable[[LayerSpec], LayerSpec]
    ) -> "DecoderSpec":
        chosen = set(range(len(self.layers)) if layers is None else layers)
        changed = (change(each) if at in chosen else each for at, each in enumerate(self.layers))
        return replace(self, layers=tuple(changed))
