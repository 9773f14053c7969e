"""Lowers a decoder spec and a task to a program."""

import re

from numadeck.architectures.binding import Binder
from numadeck.architectures.layers import LayerLowering
from numadeck.architectures.ledger import Ledger
from numadeck.architectures.operations import HIDDEN, Embed, Linear, Normalize, Operation
from numadeck.architectures.program import Head, Program
from numadeck.architectures.rope import Rope
from numadeck.architectures.spec import DecoderSpec
from numadeck.architectures.tasks import SCORE_MODULES, with_score_head
from numadeck.architectures.weights import Source, Transform, Weight
from numadeck.settings import Task

# Masks and rope tables that older code saved, scales for an fp8 KV cache, and trainers' notes.
_DERIVED = (
    r"rotary(_pos)?_emb\.(inv_freq|cos_cached|sin_cached)|attn\.(masked_)?bias|[._](k|v|kv)_scale"
    r"|\.(position_ids|causal_mask|future_mask|alibi_mask|_extra_state)"
)


def lower(spec: DecoderSpec, task: Task, label_count: int | None, ledger: Ledger) -> Program:
    names, hidden = spec.names, spec.hidden_size
    has_base = not ledger.stored or any(name.startswith(names.base) for name in ledger.stored)
    base = names.base if has_base else ""
    binder = Binder(ledger, names, base, None)

    table, head = _embedding_and_head(spec, task, binder)
    positions = None
    if spec.learned_positions:
        shape = (spec.max_context, hidden)
        stored = Source(binder.tensor("positions", shape))
        positions = binder.weight("positions", "embedding", shape, stored)
    prologue: list[Operation] = [Embed(HIDDEN, table, spec.embedding_scale, positions)]
    if spec.embedding_norm:
        prologue.append(Normalize(HIDDEN, HIDDEN, binder.norm("embedding_norm", hidden, spec.norm)))

    buffers = {HIDDEN: hidden}
    ropes: list[Rope] = []
    layers = tuple(
        LayerLowering(spec, layer, Binder(ledger, names, base, index), buffers, ropes).operations()
        for index, layer in enumerate(spec.layers)
    )
    epilogue: list[Operation] = []
    if spec.final_norm:
        epilogue.append(Normalize(HIDDEN, HIDDEN, binder.norm("final_norm", hidden, spec.norm)))

    program = Program(
        hidden,
        buffers,
        tuple(prologue),
        layers,
        tuple(epilogue),
        head,
        tuple(ropes),
        max_context=spec.max_context,
    )
    if task in ("classify", "reward"):
        program = with_score_head(program, task, label_count, binder)
    ledger.skipped.update(filter(_harmless_tensors(spec, task).fullmatch, ledger.unused()))
    return program


def _harmless_tensors(spec: DecoderSpec, task: Task) -> re.Pattern[str]:
    """Matches the stored tensors that this task has no use for."""
    names, count = spec.names, len(spec.layers)
    unused = [names.layer.format(index) for index in range(count, count + spec.spare_layers)]
    unused.append("medusa_head.")
    if task != "generate":
        unused.append(names.head.removeprefix(names.base) + ".")
    if task in ("generate", "embed"):
        unused += [f"{module}." for module in SCORE_MODULES]
    starts = "|".join(map(re.escape, unused))
    return re.compile(rf"({re.escape(names.base)})?({starts}).*|.*({_DERIVED})")


def _embedding_and_head(
    spec: DecoderSpec, task: Task, binder: Binder
) -> tuple[Weight, Head | None]:
    ledger, shape = binder.ledger, (spec.vocabulary, spec.hidden_size)
    table = f"{binder.prefix}{spec.names.modules['embedding']}.weight"
    own = f"{spec.names.head}.weight"
    own = ledger.first_stored(own, own.removeprefix(spec.names.base))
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
