"""Lowers one layer of a spec to operations."""

from dataclasses import replace

from numadeck.architectures.binding import Binder
from numadeck.architectures.operations import (
    HIDDEN,
    Attend,
    FeedForward,
    Norm,
    Normalize,
    Operation,
    Project,
    ProjectHeads,
    Rotation,
    RouteExperts,
)
from numadeck.architectures.rope import Rope
from numadeck.architectures.spec import (
    DecoderSpec,
    ExpertsSpec,
    FeedForwardSpec,
    LatentSpec,
    LayerSpec,
)
from numadeck.architectures.weights import Source


class LayerLowering:
    """Adds the buffers and rope tables that it uses to those shared by all layers."""

    def __init__(
        self,
        spec: DecoderSpec,
        layer: LayerSpec,
        binder: Binder,
        buffers: dict[str, int],
        ropes: list[Rope],
    ) -> None:
        self._spec = spec
        self._attention = layer.attention
        self._feed_forward = layer.feed_forward
        self._binder = binder
        self._buffers = buffers
        self._ropes = ropes
        self._hidden = spec.hidden_size

    def operations(self) -> tuple[Operation, ...]:
        wiring = self._spec.wiring
        first = self._norm("attention_norm")
        second = first if wiring == "parallel_one_norm" else self._norm("feed_forward_norm")
        if wiring == "normed_residual":
            return (
                Normalize(HIDDEN, HIDDEN, first),
                *self._attend(None, HIDDEN),
                Normalize(HIDDEN, HIDDEN, second),
                *self._transform(None, HIDDEN),
            )
        if wiring == "sandwich":
            branch = self._buffer("branch", self._hidden)
            return (
                *self._attend(first, branch),
                Normalize(branch, HIDDEN, self._norm("attention_output_norm"), accumulate=True),
                *self._transform(second, branch),
                Normalize(branch, HIDDEN, self._norm("feed_forward_output_norm"), accumulate=True),
            )
        projection, *attention = self._attend(first, HIDDEN)
        if wiring == "sequential":
            return (projection, *attention, *self._transform(second, HIDDEN))
        # Once projected, attention no longer reads the stream, so the other branch may add to it.
        return (projection, *self._transform(second, HIDDEN), *attention)

    def _norm(self, part: str) -> Norm:
        return self._binder.norm(part, self._hidden, self._spec.norm)

    def _buffer(self, name: str, width: int) -> str:
        self._buffers[name] = width
        return name

    def _rotation(self, offset: int = 0) -> Rotation | None:
        rope = self._attention.rope
        if rope is None:
            return None
        if rope not in self._ropes:
            self._ropes.append(rope)
        return Rotation(self._ropes.index(rope), rope.width, offset, self._attention.adjacent_pairs)

    def _attend(self, norm: Norm | None, target: str) -> list[Operation]:
        attention = self._attention
        scale = attention.scale or attention.head_width**-0.5
        if attention.latent:
            operations = self._latent_attention(attention.latent, norm, scale)
        else:
            operations = self._plain_attention(norm, scale)
        output = self._binder.linear(
            "output", self._hidden, self._buffers["attended"], attention.output_bias
        )
        projection = Project(
            "attended",
            ((target, output),),
            scale=self._spec.residual_scale,
            accumulate=target == HIDDEN,
        )
        return [*operations, projection]

    def _plain_attention(self, norm: Norm | None, scale: float) -> list[Operation]:
        attention, width = self._attention, self._attention.head_width
        kv_rows = attention.kv_heads * width
        rows = {"query": attention.heads * width, "key": kv_rows, "value": kv_rows}
        linears = self._binder.linears(rows, self._hidden, attention.qkv_bias)
        self._buffers.update(rows)
        query_norm, key_norm = (
            self._binder.norm(part, width, self._spec.norm) if attention.head_norms else None
            for part in ("query_norm", "key_norm")
        )
        attend = Attend(
            "query",
            "key",
            "value",
            self._buffer("attended", rows["query"]),
            heads=attention.heads,
            kv_heads=attention.kv_heads,
            key_width=width,
            value_width=width,
            scale=scale,
            rotation=self._rotation(),
            query_norm=query_norm,
            key_norm=key_norm,
            alibi=attention.alibi,
            window=attention.window,
        )
        return [Project(HIDDEN, tuple(linears.items()), norm), attend]

    def _latent_attention(
        self, latent: LatentSpec, norm: Norm | None, scale: float
    ) -> list[Operation]:
        """Attend in the latent space: the key expansion moves to the queries, and the value
        expansion to the result, so that only the latent and the shared rotated key are cached."""
        attention, binder, heads = self._attention, self._binder, self._attention.heads
        rotated = attention.rope.width if attention.rope else 0
        plain, cached = attention.head_width - rotated, latent.rank + rotated
        queries = self._buffer("head_queries", heads * attention.head_width)
        key = (
            self._buffer("key", cached),
            binder.linear("latent", cached, self._hidden, attention.qkv_bias),
        )
        query = binder.linear("query", self._buffers[queries], latent.query_rank or self._hidden)
        projections = [Project(HIDDEN, ((queries, query), key), norm)]
        if rank := latent.query_rank:
            narrow = self._buffer("query_latent", rank)
            narrowing = binder.linear("query_latent", rank, self._hidden, attention.qkv_bias)
            query_norm = binder.norm("query_latent_norm", rank, latent.norm)
            projections = [
                Project(HIDDEN, ((narrow, narrowing), key), norm),
                Project(narrow, ((queries, query),), query_norm),
            ]

        stride = plain + latent.value_width
        expansion = binder.tensor("expansion", (heads * stride, latent.rank))
        starts = range(0, heads * stride, stride)
        keys = (Source(expansion, ((at, at + plain),), transform="transpose") for at in starts)
        values = (Source(expansion, ((at + plain, at + stride),)) for at in starts)
        key_stack = binder.weight("key_expansion", "key", (latent.rank, plain), *keys)
        value_shape = (latent.value_width, latent.rank)
        value_stack = binder.weight("value_expansion", "value", value_shape, *values)
        attend = Attend(
            self._buffer("query", heads * cached),
            "key",
            None,
            self._buffer("attended_latent", heads * latent.rank),
            heads=heads,
            kv_heads=1,
            key_width=cached,
            value_width=latent.rank,
            scale=scale,
            rotation=self._rotation(offset=latent.rank),
            key_norm=binder.norm("latent_norm", latent.rank, latent.norm),
            window=attention.window,
        )
        attended = self._buffer("attended", heads * latent.value_width)
        return [
            *projections,
            ProjectHeads(queries, attend.query, key_stack, carried=rotated),
            attend,
            ProjectHeads(attend.target, attended, value_stack),
        ]

    def _transform(self, norm: Norm | None, target: str) -> list[Operation]:
        if isinstance(self._feed_forward, ExpertsSpec):
            return self._experts(self._feed_forward, norm, target)
        return [replace(self._dense(self._feed_forward, HIDDEN, target), norm=norm)]

    def _dense(
        self, spec: FeedForwardSpec, source: str, target: str, kind: str = ""
    ) -> FeedForward:
        gate, up, down = f"{kind}gate", f"{kind}up", f"{kind}down"
        rows = dict.fromkeys((gate, up) if spec.gated else (up,), spec.width)
        inner = self._binder.linears(rows, self._hidden, spec.bias)
        return FeedForward(
            source,
            target,
            up=inner[up],
            down=self._binder.linear(down, self._hidden, spec.width, spec.bias),
            activation=spec.activation,
            gate=inner.get(gate),
            scale=self._spec.residual_scale,
            accumulate=target == HIDDEN,
        )

    def _experts(self, spec: ExpertsSpec, norm: Norm | None, target: str) -> list[Operation]:
        binder, routing, source = self._binder, spec.routing, HIDDEN
        operations: list[Operation] = []
        if spec.shared_width and norm:
            # The routed experts change the stream before the shared one has read it.
            source = self._buffer("normed", self._hidden)
            operations.append(Normalize(HIDDEN, source, norm))
            norm = None
        if spec.has_selection_bias:
            stored = Source(binder.tensor("selection_bias", (spec.count,), suffix=""))
            bias = binder.weight("selection_bias", "bias", (spec.count,), stored)
            routing = replace(routing, selection_bias=bias)
        operations.append(
            RouteExperts(
                source,
                target,
                binder.router(spec.count, self._hidden),
                routing,
                *binder.experts(spec.count, spec.width, self._hidden),
                activation=spec.activation,
                norm=norm,
                scale=spec.scale * self._spec.residual_scale,
                accumulate=target == HIDDEN,
            )
        )
        if spec.shared_width:
            dense = FeedForwardSpec(spec.shared_width, spec.activation)
            shared = replace(self._dense(dense, source, target, "shared_"), accumulate=True)
            if spec.shared_is_gated:
                stored = Source(binder.tensor("shared_output_gate", (1, self._hidden)))
                gate = binder.weight("shared_output_gate", "router", (self._hidden,), stored)
                shared = replace(shared, output_gate=gate)
            operations.append(shared)
        return operations
