"""Attention with plain heads, with a latent cache, or with one head that all queries share."""

from dataclasses import replace

from numadeck.architectures.blocks import indexing
from numadeck.architectures.blocks.scope import Scope
from numadeck.architectures.operations import (
    HIDDEN,
    Attend,
    Multiply,
    Norm,
    Normalize,
    PagedCache,
    ProjectHeads,
)
from numadeck.architectures.program import Operation
from numadeck.architectures.sparse import AttendSparse, Recall, Remember
from numadeck.architectures.spec import AttentionSpec, LatentSpec, SharedHeadSpec
from numadeck.architectures.weights import Source, Weight


def attend(scope: Scope, spec: AttentionSpec, norm: Norm | None, target: str) -> list[Operation]:
    """Only the first operation reads the stream."""
    if spec.shared_head:
        operations, attended = _shared_head(scope, spec, spec.shared_head, norm)
    elif spec.latent:
        operations, attended = _latent(scope, spec, spec.latent, norm)
    else:
        operations, attended = _plain(scope, spec, norm)
    return [*operations, scope.finish(attended, "output", target, spec.output_bias)]


def _scale(spec: AttentionSpec) -> float:
    return spec.scale or float(spec.head_width**-0.5)


def _sinks(scope: Scope, spec: AttentionSpec) -> Weight | None:
    return scope.binder.vector("sinks", spec.heads) if spec.sinks else None


def _plain(scope: Scope, spec: AttentionSpec, norm: Norm | None) -> tuple[list[Operation], str]:
    binder, width = scope.binder, spec.head_width
    rows = {"query": spec.heads * width}
    if not spec.borrows_cache:
        rows["key"] = spec.kv_heads * width
        rows |= {} if spec.keys_are_values else {"value": rows["key"]}
    else:  # Checkpoints keep what such a layer was made with, and never uses.
        unused = ("key", "value", "key_norm")
        binder.ledger.skipped.update(binder.name(part) for part in unused)
    gate_rows = spec.heads * (1 if spec.gate and spec.gate.is_per_head else width)
    is_gate_packed = bool(binder.names.holding("attention_gate"))
    if spec.gate and is_gate_packed:
        rows["attention_gate"] = gate_rows
    linears = binder.linears(rows, scope.hidden, spec.qkv_bias, width)
    if spec.gate and not is_gate_packed:
        linears["attention_gate"] = binder.linear("attention_gate", gate_rows, scope.hidden)
    projection, made = scope.project(HIDDEN, linears | indexing.inputs(scope, spec), norm)

    operations: list[Operation] = [projection]
    kind, norms = spec.head_norm or scope.spec.norm, {}
    for part in ("query", "key"):
        if spec.norms_heads_together:
            whole = binder.norm(f"{part}_norm", rows[part], kind)
            operations.append(Normalize(made[part], made[part], whole))
        elif spec.head_norms and part in rows:
            norms[part] = binder.norm(f"{part}_norm", width, kind)
    attention = Attend(
        made["query"],
        made.get("key"),
        made.get("value", made.get("key")),
        scope.buffer("attended", rows["query"]),
        heads=spec.heads,
        kv_heads=spec.kv_heads,
        key_width=width,
        value_width=width,
        scale=_scale(spec),
        rotation=scope.rotation(spec.rope, 0, spec.adjacent_pairs),
        query_norm=norms.get("query"),
        key_norm=norms.get("key"),
        alibi=spec.alibi,
        window=spec.window,
        value_norm=Norm(None, kind.epsilon, group=width) if spec.norms_values else None,
        sinks=_sinks(scope, spec),
        is_causal=spec.is_causal,
    )
    operations += indexing.narrowed(scope, spec, attention, made)
    if spec.gate:
        gate, attended = made["attention_gate"], attention.target
        operations.append(Multiply(attended, attended, gate, spec.gate.activation))
    return operations, attention.target


def _latent(
    scope: Scope, spec: AttentionSpec, latent: LatentSpec, norm: Norm | None
) -> tuple[list[Operation], str]:
    """Attend in the latent space: the key expansion moves to the queries, and the value
    expansion to the result, so that only the latent and the shared rotated key are cached."""
    binder, heads, rank = scope.binder, spec.heads, latent.query_rank
    rotated = spec.rope.width if spec.rope else 0
    cached = latent.rank + rotated
    query = {"head_queries": binder.linear("query", heads * spec.head_width, rank or scope.hidden)}
    key = {"key": binder.linear("latent", cached, scope.hidden, spec.qkv_bias)}
    first = query
    if rank:
        first = {"query_latent": binder.linear("query_latent", rank, scope.hidden, spec.qkv_bias)}
    projection, made = scope.project(HIDDEN, first | key | indexing.inputs(scope, spec), norm)
    operations: list[Operation] = [projection]
    if rank:
        query_norm = binder.norm("query_latent_norm", rank, latent.norm)
        query |= indexing.queries(scope, spec, rank)
        projection, more = scope.project(made["query_latent"], query, query_norm)
        operations.append(projection)
        made |= more

    keys, values = _expansions(scope, heads, spec.head_width - rotated, latent)
    attention = Attend(
        scope.buffer("query", heads * cached),
        made["key"],
        None,
        scope.buffer("attended_latent", heads * latent.rank),
        heads=heads,
        kv_heads=1,
        key_width=cached,
        value_width=latent.rank,
        scale=_scale(spec),
        rotation=scope.rotation(spec.rope, latent.rank, spec.adjacent_pairs),
        key_norm=binder.norm("latent_norm", latent.rank, latent.norm),
        window=spec.window,
        is_causal=spec.is_causal,
    )
    attended = scope.buffer("attended", heads * latent.value_width)
    return [
        *operations,
        ProjectHeads(made["head_queries"], attention.query, keys, carried=rotated),
        *indexing.narrowed(scope, spec, attention, made),
        ProjectHeads(attention.target, attended, values),
    ], attended


def _expansions(scope: Scope, heads: int, plain: int, latent: LatentSpec) -> tuple[Weight, Weight]:
    binder, stride = scope.binder, plain + latent.value_width
    key_shape, value_shape = (latent.rank, plain), (latent.value_width, latent.rank)
    if binder.has("key_expansion"):
        keys = _stacked(binder.tensor("key_expansion", (heads, *key_shape)), heads, key_shape[0])
        stored = binder.tensor("value_expansion", (heads, *value_shape))
        values = _stacked(stored, heads, value_shape[0])
        if binder.has("expansion"):  # Some files have it both ways.
            binder.ledger.skipped.add(binder.name("expansion"))
    else:
        both = binder.tensor("expansion", (heads * stride, latent.rank))
        starts = range(0, heads * stride, stride)
        keys = [Source(both, ((at, at + plain),), transform="transpose") for at in starts]
        values = [Source(both, ((at + plain, at + stride),)) for at in starts]
    return (
        binder.weight("key_expansion", "key", key_shape, *keys),
        binder.weight("value_expansion", "value", value_shape, *values),
    )


def _stacked(tensor: str, count: int, rows: int) -> list[Source]:
    return [Source(tensor, ((at * rows, (at + 1) * rows),)) for at in range(count)]


def _shared_head(
    scope: Scope, spec: AttentionSpec, shared: SharedHeadSpec, norm: Norm | None
) -> tuple[list[Operation], str]:
    binder, width, usual = scope.binder, spec.head_width, scope.spec.norm
    rows = {"query_latent": shared.query_rank, "key": width}
    if shared.pooling:
        rows |= dict.fromkeys(("pooled_key", "pooled_gate"), width * (1 + shared.pooling.overlaps))
    linears = binder.linears(rows, scope.hidden) | indexing.inputs(scope, spec)
    first, made = scope.project(HIDDEN, linears, norm)
    queries = {"query": binder.linear("query", spec.heads * width, shared.query_rank)}
    second, more = scope.project(
        made["query_latent"],
        queries | indexing.queries(scope, spec, shared.query_rank),
        binder.norm("query_latent_norm", shared.query_rank, usual),
    )
    made |= more

    rotation = indexing.rotation_of(scope, spec, width)
    recent = PagedCache(1, width, None, spec.window, stride=1)
    key_norm = binder.norm("key_norm", width, usual)
    operations: list[Operation] = [first, second]
    operations.append(Remember("recent", made["key"], None, recent, key_norm, rotation))
    recalls = [Recall("recent")]
    if shared.pooling:
        operations += indexing.remember(scope, spec, "pooled", made, shared.pooling, usual)
        recalls.append(Recall("pooled"))
    if spec.indexer:
        choosing, chosen = indexing.choose(scope, spec, spec.indexer, made)
        operations += choosing
        recalls[-1] = replace(recalls[-1], chosen=chosen)
    attention = AttendSparse(
        made["query"],
        scope.buffer("attended", spec.heads * width),
        spec.heads,
        width,
        _scale(spec),
        tuple(recalls),
        rotation,
        Norm(None, usual.epsilon, group=width),
        _sinks(scope, spec),
        rotates_back=True,
    )
    groups, rank = shared.output_groups, shared.output_rank
    columns = spec.heads * width // groups
    stored = binder.tensor("output_latent", (groups * rank, columns))
    stack = binder.weight(
        "output_latent", "output", (rank, columns), *_stacked(stored, groups, rank)
    )
    narrow = scope.buffer("output_latent", groups * rank)
    return [*operations, attention, ProjectHeads(attention.target, narrow, stack)], narrow
