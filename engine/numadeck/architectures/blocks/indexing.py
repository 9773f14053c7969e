"""Indexers, which choose what an attention sees, and keys that stand for runs of positions."""

from collections.abc import Mapping
from dataclasses import replace

from numadeck.architectures.blocks.scope import Scope
from numadeck.architectures.operations import Attend, Linear, Norm, Normalize, PagedCache, Rotation
from numadeck.architectures.program import Operation
from numadeck.architectures.recurrent import Average
from numadeck.architectures.sparse import AttendSparse, Choose, Recall, Remember
from numadeck.architectures.spec import AttentionSpec, IndexerSpec, NormSpec, PoolingSpec

Buffers = Mapping[str, str]  # By part.


def inputs(scope: Scope, spec: AttentionSpec) -> dict[str, Linear]:
    """The indexer's projections of the stream."""
    indexer = spec.indexer
    if indexer is None or indexer.is_borrowed:
        return {}
    pooling, rows = indexer.pooling, {}
    if not (spec.latent or spec.shared_head):
        rows["index_query"] = indexer.heads * indexer.width
    rows["index_key"] = indexer.width * (2 if pooling and pooling.overlaps else 1)
    if pooling and pooling.is_learned:
        rows["index_gate"] = rows["index_key"]
    if indexer.is_weighted:
        rows["index_weights"] = indexer.heads
    return scope.binder.linears(rows, scope.hidden)


def queries(scope: Scope, spec: AttentionSpec, rank: int) -> dict[str, Linear]:
    """Its projection of the attention's own narrow queries."""
    if spec.indexer is None or spec.indexer.is_borrowed:
        return {}
    return scope.binder.linears({"index_query": spec.indexer.heads * spec.indexer.width}, rank)


def rotation_of(scope: Scope, spec: AttentionSpec, width: int, run: int = 1) -> Rotation | None:
    """The attention's rope on a head of this width, at the first position of each run."""
    if spec.rope is None:
        return None
    offset = width - spec.rope.width if spec.shared_head else 0
    return scope.rotation(replace(spec.rope, run=run), offset, spec.adjacent_pairs)


def remember(
    scope: Scope,
    spec: AttentionSpec,
    memory: str,
    made: Buffers,
    pooling: PoolingSpec | None,
    kind: NormSpec,
) -> list[Operation]:
    """Keeps the buffer "<memory>_key", pooled or not. The other parts are named alike."""
    key, size = made[f"{memory}_key"], pooling.size if pooling else 1
    width = scope.width(key) // (2 if pooling and pooling.overlaps else 1)
    norm: Norm | None = scope.binder.norm(f"{memory}_key_norm", width, kind)
    operations: list[Operation] = []
    if pooling:
        if norm and pooling.norms_first:
            operations.append(Normalize(key, key, norm))
            norm = None
        gate, bias = made.get(f"{memory}_gate"), None
        if pooling.is_learned:
            bias = scope.binder.vector(f"{memory}_places", size, scope.width(key))
        average = scope.buffer(f"{memory}_average", width)
        operations.append(Average(key, average, width, size, gate, bias, pooling.overlaps))
        key = average
    cache = PagedCache(1, width, None, None, stride=size)
    rotation = rotation_of(scope, spec, width, size)
    return [*operations, Remember(memory, key, None, cache, norm, rotation)]


def choose(
    scope: Scope, spec: AttentionSpec, indexer: IndexerSpec, made: Buffers
) -> tuple[list[Operation], str]:
    """The operations, and the buffer that they leave the choice in."""
    choice = Choose(
        "index",
        made.get("index_query", ""),
        "chosen",
        indexer.heads,
        indexer.count,
        made.get("index_weights"),
        rotation=rotation_of(scope, spec, indexer.width),
        adds_tail=indexer.adds_tail,
        block=indexer.block,
        forced=indexer.forced,
    )
    choice = replace(choice, target=scope.buffer("chosen", choice.target_width))
    if indexer.is_borrowed:
        ledger, unused = scope.binder.ledger, f"{scope.binder.prefix}indexer."
        ledger.skipped.update(name for name in ledger.stored if name.startswith(unused))
        return [], choice.target
    if indexer.norms_queries:
        norm = scope.binder.norm("index_query_norm", indexer.width, indexer.key_norm)
        choice = replace(choice, query_norm=norm)
    keeping = remember(scope, spec, "index", made, indexer.pooling, indexer.key_norm)
    return [*keeping, choice], choice.target


def narrowed(scope: Scope, spec: AttentionSpec, dense: Attend, made: Buffers) -> list[Operation]:
    """The attention itself, or with an indexer the same over the chosen positions."""
    indexer = spec.indexer
    if indexer is None or dense.key is None:
        return [dense]
    operations, chosen = choose(scope, spec, indexer, made)
    group = indexer.block or (indexer.pooling.size if indexer.pooling else 1)
    recall = Recall("keys", chosen, group, indexer.heads if indexer.block else 1)
    cache = replace(dense.cache, stride=1)
    return [
        *operations,
        Remember(recall.memory, dense.key, dense.value, cache, dense.key_norm, dense.rotation),
        AttendSparse(
            dense.query,
            dense.target,
            dense.heads,
            dense.value_width,
            dense.scale,
            (recall,),
            dense.rotation,
            dense.query_norm,
            dense.sinks,
        ),
    ]
