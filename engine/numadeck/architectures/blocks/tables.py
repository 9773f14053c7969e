"""Branches that bring rows of a large table into a layer."""

from dataclasses import replace
from itertools import count, takewhile

from numadeck.architectures.binding import Binder
from numadeck.architectures.blocks.recurrence import convolutions
from numadeck.architectures.blocks.scope import Scope
from numadeck.architectures.blocks.streams import STREAMS
from numadeck.architectures.lookups import Lookup
from numadeck.architectures.operations import (
    HIDDEN,
    Linear,
    Match,
    Multiply,
    Norm,
    Normalize,
    Project,
)
from numadeck.architectures.program import Operation
from numadeck.architectures.recurrent import Convolve
from numadeck.architectures.spec import LayerInputSpec, NgramSpec
from numadeck.architectures.weights import Source

EMBEDDED = "embedded"


def look_up_layer_inputs(scope: Scope, spec: LayerInputSpec) -> Operation:
    """For the prologue: every layer also reads the token's ordinary embedding."""
    layers = range(len(scope.spec.layers))
    shape = spec.vocabulary, len(layers) * spec.width
    targets = tuple(scope.buffer(f"layer_input.{at}", spec.width) for at in layers)
    table = scope.binder.tensor("layer_inputs", shape)
    lookup = Lookup("embeddings by layer", (table,), shape, targets, scale=spec.width**0.5)
    scope.workspace.lookups.append(lookup)
    return Multiply(scope.buffer(EMBEDDED, scope.hidden), HIDDEN)


def add_layer_input(scope: Scope, spec: LayerInputSpec, layer: int) -> list[Operation]:
    binder, outer, hidden, width = scope.binder, scope.binder.outer(), scope.hidden, spec.width
    looked_up, own = f"layer_input.{layer}", scope.buffer("layer_input", width)
    stored = outer.tensor("layer_input", (len(scope.spec.layers) * width, hidden))
    rows = Source(stored, ((layer * width, (layer + 1) * width),))
    projection = Linear(binder.weight("layer_input", "value", (width, hidden), rows))
    shared = outer.values("layer_input_norm", (width,), ".weight")
    norm = Norm(
        binder.weight("layer_input_norm", "norm", (width,), shared), scope.spec.norm.epsilon
    )
    branch = scope.buffer("branch", hidden)
    return [
        Project(EMBEDDED, ((own, projection),), scale=hidden**-0.5),
        Normalize(own, looked_up, norm, accumulate=True),
        Project(HIDDEN, ((own, binder.linear("layer_input_gate", width, hidden)),)),
        Multiply(own, looked_up, own, spec.activation, 0.5**0.5),
        scope.finish(own, "layer_input_output", branch),
        Normalize(branch, HIDDEN, scope.norm("layer_input_output_norm"), accumulate=True),
    ]


def add_ngrams(scope: Scope, spec: NgramSpec) -> list[Operation]:
    binder, hidden, width = scope.binder, scope.hidden, scope.width(STREAMS)
    streams = width // hidden
    rows = scope.buffer(f"ngrams.{binder.layer}", spec.width)
    scope.workspace.lookups.append(_ngram_lookup(binder, spec, rows))
    linears = binder.linears({"ngram_key": width, "ngram_value": hidden}, spec.width)
    projection, made = scope.project(rows, linears)
    key, value = made.values()
    normed, scores = scope.buffer("normed_streams", width), scope.buffer("ngram_scores", streams)
    key_norm, query_norm, taps_norm = (
        binder.norm(f"ngram_{part}_norm", hidden, scope.spec.norm, streams)
        for part in ("key", "query", "taps")
    )
    [taps] = convolutions(binder, {"ngram_taps": width}, spec.taps, False, "silu")
    return [
        projection,
        Normalize(key, key, key_norm),
        Normalize(STREAMS, normed, query_norm),
        Match(key, normed, scores, hidden**-0.5),
        Multiply(key, value, scores, "sigmoid"),
        Multiply(STREAMS, key, accumulate=True),
        Normalize(key, normed, taps_norm),
        Convolve(normed, STREAMS, taps, spec.hashing.reach + 1, accumulate=True),
    ]


def _ngram_lookup(binder: Binder, spec: NgramSpec, target: str) -> Lookup:
    hashing, ledger = spec.hashing, binder.ledger
    shape = spec.rows, spec.width // len(hashing.sizes)
    if binder.names.gguf:
        table = binder.outer().tensor("ngram_table", shape)
        return Lookup("n-grams", (table,), shape, (target,), hashing)
    lengths = {"multipliers": hashing.multipliers, "sizes": hashing.sizes, "offsets": hashing.sizes}
    stored = [binder.tensor(f"ngram_{part}", (len(each),), "") for part, each in lengths.items()]
    hashing = replace(hashing, stored=tuple(stored))
    names = (binder.name("ngram_table", f".shard_{at}.weight") for at in count())
    shards = list(takewhile(ledger.stored.__contains__, names))
    if not shards:
        return Lookup("n-grams", (binder.tensor("ngram_table", shape),), shape, (target,), hashing)
    left = spec.rows
    for name in shards:  # Any cut will do, if the last one ends the table.
        rows = left if name == shards[-1] else (*ledger.stored[name].shape, 0)[0]
        ledger.need(name, (rows, shape[1]))
        left -= rows
    return Lookup("n-grams", tuple(shards), shape, (target,), hashing)
