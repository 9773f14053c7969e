"""Finds where an adapter's tensors belong in its base."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from numadeck.architectures.config import Config
from numadeck.architectures.ledger import Ledger
from numadeck.architectures.lowering import lower
from numadeck.architectures.mapping import MappedModel, map_checkpoint
from numadeck.architectures.operations import Embed
from numadeck.architectures.program import Program
from numadeck.architectures.reading import stored_places
from numadeck.architectures.weights import Source, Weight
from numadeck.checkpoints.adapters.adapter import Adapter, Update
from numadeck.checkpoints.adapters.checkpoint import AdaptedCheckpoint, Patch
from numadeck.checkpoints.adapters.options import MERGE_IT
from numadeck.checkpoints.checkpoint import Checkpoint
from numadeck.checkpoints.stored.tensors import matrix_shape
from numadeck.errors import CheckpointError, UnsupportedModelError
from numadeck.monitor import Monitor, WarningCollector
from numadeck.settings import Auto, Task

# An adapter names modules as the loaded model does, which may nest them unlike the files.
_NESTING = re.compile(r"^((model|language_model|text_model|transformer|backbone|bert|roberta)\.)+")
_TASKS: dict[str | None, Task] = {
    "SEQ_CLS": "classify", "TOKEN_CLS": "reward", "FEATURE_EXTRACTION": "embed",
}  # fmt: skip
# GGUF moves these by value head in some families.
_BY_VALUE_HEAD = ("state_value", "state_gate", "state_step", "state_strength", "state_output")


def adapt(
    base: Checkpoint, adapter: Adapter, task: Task | Auto, monitor: Monitor
) -> tuple[Checkpoint, MappedModel]:
    adapted = AdaptedCheckpoint(base, adapter)
    plain = map_checkpoint(base, "auto", WarningCollector())
    task = _TASKS.get(adapter.options.task_type, task) if task == "auto" else task
    if plain.spec.names.gguf:
        if adapter.whole:
            raise _not_for_gguf(adapter, adapter.whole[0])
        mapped = map_checkpoint(base, task, monitor)
        patches = _gguf_patches(adapter, mapped)
    else:
        _replace_tensors(adapted, base, adapter, plain)
        mapped = map_checkpoint(adapted, task, monitor)
        patches = _stored_patches(adapter, mapped)
    for tensor, patch in patches:
        if patch.update.lengths and patch.is_transposed:
            cause = f"{adapter.name} has DoRA on {patch.update.module}, which is stored transposed."
            raise UnsupportedModelError(cause, MERGE_IT)
        adapted.patch(tensor, patch)
    return adapted, replace(mapped, stored=adapted.tensors)


def _bare(name: str) -> str:
    return _NESTING.sub("", name)


def _by_bare_name(names: Iterable[str]) -> dict[str, str]:
    return {_bare(name): name for name in names}


def _parts(program: Program) -> dict[str, list[tuple[Weight, int]]]:
    """By stored tensor, the matrices that are made of it."""
    found: dict[str, list[tuple[Weight, int]]] = {}
    for weight in program.weights:
        for item, source in enumerate(weight.sources):
            found.setdefault(source.tensor, []).append((weight, item))
    return found


def _embedding(program: Program) -> Weight:
    return next(op.table for op in program.prologue if isinstance(op, Embed))


def _replace_tensors(
    adapted: AdaptedCheckpoint, base: Checkpoint, adapter: Adapter, plain: MappedModel
) -> None:
    table = _embedding(plain.program).sources[0].tensor
    head = plain.spec.names.head.split("|")[0] + ".weight"
    touched = {*map(_bare, adapter.whole), *(_bare(f"{u.module}.weight") for u in adapter.updates)}
    has_head = _bare(head) in _by_bare_name(base.tensors)
    # peft changes only the one that it was asked to, also where the two are tied.
    is_untied = plain.spec.tied_head and not has_head and {_bare(table), _bare(head)} & touched
    if is_untied:
        adapted.take(head, base, table)
        adapted.configure({"tie_word_embeddings": False})
    stored = _by_bare_name(adapted.tensors)
    for name in adapter.whole:
        adapted.take(stored.get(_bare(name), name), adapter.stored, name)
    if (rows := adapted.tensors[table].shape[:1]) != base.tensors[table].shape[:1] and rows:
        adapted.configure({"vocab_size": rows[0]})


def _stored_patches(adapter: Adapter, mapped: MappedModel) -> Iterator[tuple[str, Patch]]:
    stored, parts = _by_bare_name(mapped.stored), _parts(mapped.program)
    for update in adapter.updates:
        if (tensor := stored.get(_bare(f"{update.module}.weight"))) is None:
            raise _foreign(adapter, f"the model has no {update.module}")
        sources = [weight.sources[item] for weight, item in parts.get(tensor, ())]
        yield tensor, _patch(adapter, update, mapped.stored[tensor].shape, sources)


def _gguf_patches(adapter: Adapter, mapped: MappedModel) -> Iterator[tuple[str, Patch]]:
    """The same model under transformers' names shows which matrix each row belongs to."""
    ledger = Ledger(None)
    twin = lower(mapped.family.describe(Config(mapped.config)), mapped.task, None, ledger)
    needed, parts, habits = _by_bare_name(ledger.needed), _parts(twin), mapped.spec.names.gguf
    own = {weight.name: weight for weight in mapped.program.weights}
    head = mapped.program.head
    for update in adapter.updates:
        if (tensor := needed.get(_bare(f"{update.module}.weight"))) not in parts:
            raise _not_for_gguf(adapter, update.module)
        sources = [weight.sources[item] for weight, item in parts[tensor]]
        patch = _patch(adapter, update, ledger.needed[tensor], sources)
        for weight, item in parts[tensor]:
            found, origin = own.get(weight.name), weight.sources[item]
            is_tiled = habits and habits.tiles_value_heads and weight.name.endswith(_BY_VALUE_HEAD)
            is_tied = head and found is head.linear.weight is _embedding(mapped.program)
            if not found or found.shape != weight.shape or is_tiled or is_tied:
                raise _not_for_gguf(adapter, update.module)
            source = found.sources[item]
            if not source.is_as_stored or origin.transform != "none":
                raise _not_for_gguf(adapter, update.module)
            rows = np.full(matrix_shape(mapped.stored[source.tensor].shape)[0], -1)
            rows[stored_places(source, 0, weight.rows)] = stored_places(origin, 0, weight.rows)
            yield source.tensor, replace(patch, is_transposed=update.is_embedding, rows=rows)


def _patch(
    adapter: Adapter, update: Update, shape: tuple[int, ...], sources: list[Source]
) -> Patch:
    is_transposed = update.is_embedding or any(each.stored_transposed for each in sources)
    if (made := update.shape[:: -1 if is_transposed else 1]) != shape:
        raise _foreign(adapter, f"its {update.module} is {list(made)}, not {list(shape)}")
    return Patch(update, is_transposed)


def _foreign(adapter: Adapter, reason: str) -> CheckpointError:
    base = adapter.options.base_model_name_or_path
    return CheckpointError(
        f"The adapter {adapter.name} does not fit this model: {reason}.",
        f"Choose the model that it was trained on{f', {base:.200}' if base else ''}.",
        setting="adapter",
    )


def _not_for_gguf(adapter: Adapter, name: str) -> CheckpointError:
    return UnsupportedModelError(
        f"The adapter {adapter.name} changes {name}, which this GGUF file lacks or has rearranged.",
        "Use the safetensors release of the model that it was trained on.",
        setting="adapter",
    )
