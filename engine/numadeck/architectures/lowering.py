"""Lowers a decoder spec and a task to a program."""

import re
from dataclasses import replace

from numadeck.architectures.binding import Binder
from numadeck.architectures.blocks import streams, tables
from numadeck.architectures.blocks.scope import Scope, Workspace
from numadeck.architectures.layers import lower_layer
from numadeck.architectures.ledger import Ledger
from numadeck.architectures.lookups import Lookup
from numadeck.architectures.operations import HIDDEN, Embed, Linear, Multiply, Normalize
from numadeck.architectures.program import Head, Operation, Program
from numadeck.architectures.spec import DecoderSpec
from numadeck.architectures.tasks import SCORE_MODULES, with_score_head
from numadeck.architectures.weights import Source, Transform, Weight
from numadeck.settings import Task

# Masks and rope tables that older code saved, scales for an fp8 KV cache, and trainers' notes.
_DERIVED = (
    r"rotary(_pos)?_emb\.(inv_freq|cos_cached|sin_cached)|attn\.(masked_)?bias|[._](k|v|kv)_scale"
    r"|\.(position_ids|causal_mask|future_mask|alibi_mask|_extra_state)"
)


def base_of(spec: DecoderSpec, ledger: Ledger) -> str:
    bases = (spec.names.base, *spec.names.other_bases)
    stored = (base for base in bases if any(name.startswith(base) for name in ledger.stored))
    return next(stored, "") if ledger.stored else bases[0]


def lower(spec: DecoderSpec, task: Task, label_count: int | None, ledger: Ledger) -> Program:
    names, base = spec.names, base_of(spec, ledger)
    workspace = Workspace({HIDDEN: spec.hidden_size})
    scope = Scope(spec, Binder(ledger, names, base, None), workspace)

    table, head = _embedding_and_head(spec, task, scope.binder)
    prologue = _prologue(scope, table)
    layers = tuple(
        lower_layer(replace(scope, binder=Binder(ledger, names, base, index)), layer)
        for index, layer in enumerate(spec.layers)
    )
    epilogue = streams.read(scope, spec.streams, streams.FINAL) if spec.streams else []
    if spec.final_norm:
        epilogue.append(Normalize(HIDDEN, HIDDEN, scope.norm("final_norm", spec.last_norm)))

    residual = streams.STREAMS if spec.streams else HIDDEN
    program = Program(
        spec.hidden_size,
        workspace.buffers,
        tuple(prologue),
        layers,
        tuple(epilogue),
        head,
        tuple(workspace.ropes),
        max_context=spec.max_context,
        lookups=tuple(workspace.lookups),
        carried=(residual, tables.EMBEDDED) if spec.layer_input else (residual,),
    )
    if task in ("classify", "reward"):
        has_pooler = spec.has_pooler and task == "classify"
        program = with_score_head(program, task, label_count, scope.binder, has_pooler)
    ledger.skipped.update(filter(_harmless_tensors(spec, task).fullmatch, ledger.unused()))
    return program


def _prologue(scope: Scope, table: Weight) -> list[Operation]:
    spec, binder, hidden, positions = scope.spec, scope.binder, scope.hidden, None
    if spec.learned_positions:
        first, stop = spec.first_position, spec.first_position + spec.max_context
        stored = Source(binder.tensor("positions", (stop, hidden)), ((first, stop),))
        positions = binder.weight("positions", "embedding", (spec.max_context, hidden), stored)
    operations: list[Operation] = [Embed(HIDDEN, table, spec.embedding_scale, positions)]
    if spec.text_kinds:
        shape, kind = (spec.text_kinds, hidden), scope.buffer("text_kind", hidden)
        tensor = binder.values("text_kinds", shape, ".weight").tensor
        scope.workspace.lookups.append(Lookup("token types", (tensor,), shape, (kind,), "text"))
        operations.append(Multiply(HIDDEN, kind, accumulate=True))
    if kind_of_norm := spec.embedding_norm:
        operations.append(Normalize(HIDDEN, HIDDEN, scope.norm("embedding_norm", kind_of_norm)))
    if spec.layer_input:
        operations.append(tables.look_up_layer_inputs(scope, spec.layer_input))
    if spec.streams:
        operations.append(streams.spread(scope, spec.streams))
    return operations


def _harmless_tensors(spec: DecoderSpec, task: Task) -> re.Pattern[str]:
    """Matches the stored tensors that this task has no use for."""
    names, count = spec.names, len(spec.layers)
    unused = [names.layer.format(index) for index in range(count, count + spec.spare_layers)]
    unused += ["medusa_head.", "mtp."]
    if task != "generate":
        unused += [each.removeprefix(names.base) + "." for each in names.head.split("|")]
    if task in ("generate", "embed"):
        unused += [f"{module}." for module in SCORE_MODULES]
    starts = "|".join([*map(re.escape, unused), *filter(None, [names.unused])])
    return re.compile(rf"({re.escape(names.base)})?({starts}).*|.*({_DERIVED})")


def _embedding_and_head(
    spec: DecoderSpec, task: Task, binder: Binder
) -> tuple[Weight, Head | None]:
    ledger, shape = binder.ledger, (spec.vocabulary, spec.hidden_size)
    table, heads = binder.name("embedding"), spec.names.head.split("|")
    heads += [each.removeprefix(spec.names.base) for each in heads]
    own = ledger.first_stored(*(f"{each}.weight" for each in heads))
    is_tied = spec.tied_head and not spec.normalized_head
    if spec.tied_head and own not in ledger.stored:
        own = table
    elif spec.tied_head and table not in ledger.stored:
        table = own
    elif spec.tied_head and task == "generate":
        # Headers cannot show whether the two are equal, and using both is right either way.
        is_tied = False
        ledger.warn(f"The config ties the head to the embedding, but {own} is stored; using it.")

    embedding = binder.weight("embedding", "embedding", shape, Source(ledger.need(table, shape)))
    if task != "generate":
        return embedding, None
    transform: Transform = "normalize_rows" if spec.normalized_head else "none"
    head = binder.weight(
        "head", "head", shape, Source(ledger.need(own, shape), transform=transform)
    )
    return head if is_tied else embedding, Head(Linear(head), spec.logit_scale, spec.logit_softcap)
