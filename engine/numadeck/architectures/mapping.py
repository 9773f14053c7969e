"""Maps a checkpoint's config and headers to a program, before any weight is read."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from msgspec import structs

from numadeck.architectures.config import Config, unsupported
from numadeck.architectures.family import Family
from numadeck.architectures.gguf.file import GgufFile
from numadeck.architectures.gguf.keys import check_keys
from numadeck.architectures.ledger import Ledger
from numadeck.architectures.lowering import lower
from numadeck.architectures.nesting import nested, text_config
from numadeck.architectures.prediction import has_prediction
from numadeck.architectures.program import Program
from numadeck.architectures.registry import Resolution, gguf_forms, resolve, resolve_gguf
from numadeck.architectures.rope_config import hides_rope_base
from numadeck.architectures.spec import DecoderSpec
from numadeck.architectures.summary import ModelSummary, TensorRow
from numadeck.architectures.tasks import configured_labels, numbered_labels
from numadeck.architectures.weights import Weight
from numadeck.checkpoints.checkpoint import Checkpoint, TensorInfo
from numadeck.checkpoints.gguf.checkpoint import GgufCheckpoint
from numadeck.checkpoints.gguf.header import Strings
from numadeck.errors import UnsupportedModelError
from numadeck.monitor import Monitor
from numadeck.settings import Auto, Task


@dataclass(frozen=True)
class MappedModel:
    spec: DecoderSpec
    program: Program
    summary: ModelSummary
    stored: Mapping[str, TensorInfo]
    config: Mapping[str, Any]  # The decoder's, in transformers' spelling.
    family: Family

    @property
    def task(self) -> Task:
        return self.summary.task

    @cached_property
    def tensors(self) -> tuple[TensorRow, ...]:
        """Every stored tensor in order of use, and then those skipped."""
        made: dict[str, list[Weight]] = {}
        for weight in self.program.weights:
            for tensor in dict.fromkeys(source.tensor for source in weight.sources):
                made.setdefault(tensor, []).append(weight)
        looked_up = {name: each.name for each in self.program.lookups for name in each.tensors}
        made |= {name: [] for name in self.stored if name not in made}
        return tuple(
            TensorRow(
                name,
                self.stored[name].shape,
                self.stored[name].encoding,
                ("embedding",)
                if name in looked_up
                else tuple(dict.fromkeys(w.role for w in weights)),
                (looked_up[name],) if name in looked_up else tuple(w.name for w in weights),
            )
            for name, weights in made.items()
        )


def map_checkpoint(
    checkpoint: Checkpoint, task: Task | Auto = "auto", monitor: Monitor | None = None
) -> MappedModel:
    """Raise a `CheckpointError` that says why, unless every tensor is accounted for."""
    ledger = Ledger(checkpoint.tensors, checkpoint.ignorable)
    for warning in checkpoint.warnings:
        ledger.warn(warning)
    if isinstance(checkpoint, GgufCheckpoint):
        described = _describe_gguf(checkpoint, ledger)
    else:
        described = _describe(Config(checkpoint.config, {"_name_or_path": checkpoint.name}), ledger)
    mapped = _map(described, task, ledger)
    ledger.settle(checkpoint.name, mapped.summary.family, monitor or Monitor())
    return mapped


def implied_tensors(
    config: Mapping[str, Any], task: Task | Auto = "auto"
) -> dict[str, tuple[int, ...]]:
    """The names and shapes that a checkpoint of this config usually stores."""
    ledger = Ledger(None)
    _map(_describe(Config(config), ledger), task, ledger)
    return ledger.needed


class _Described(NamedTuple):
    resolution: Resolution
    spec: DecoderSpec
    config: Config  # The decoder's.
    labels: Callable[[], tuple[str, ...] | None]


def _describe(outer: Config, ledger: Ledger) -> _Described:
    resolution = resolve(outer)
    named = outer.optional(list[str], "architectures")
    if named and resolution.architecture not in named:
        ledger.warn(f"{named[0]} is unknown; its model_type runs it as {resolution.family.name}.")
    config = text_config(outer, resolution.wrapper, ledger) if resolution.wrapper else outer
    if (code := _own_code(outer)) and not resolution.family.ships_code:
        ledger.warn(
            f"The checkpoint brings its own code ({code:.80}), which is never run; "
            f"it runs as a plain {resolution.family.name}, and may differ."
        )
    if hides_rope_base(config):
        ledger.warn(
            "rope_scaling replaces rope_parameters, so the rope_theta in there is ignored; "
            "move the scaling into rope_parameters."
        )
    spec = resolution.family.describe(config)
    spec = nested(spec, ledger) if resolution.wrapper else spec
    return _Described(resolution, spec, config, lambda: configured_labels(outer))


def _describe_gguf(checkpoint: GgufCheckpoint, ledger: Ledger) -> _Described:
    gguf_forms(checkpoint.metadata.architecture)  # An unknown one may lack any key.
    file = GgufFile(checkpoint)
    resolution, form = resolve_gguf(file)
    config = Config(form.read_config(file))
    spec = form.adapted(resolution.family.describe(config), file)
    for warning in check_keys(file, spec):
        ledger.warn(warning)
    ledger.skipped |= file.used_tensors
    stated = file.value(".classifier.output_labels")
    labels = tuple(stated) if isinstance(stated, Strings) else None
    return _Described(resolution, spec, config, lambda: labels)


def _map(described: _Described, asked: Task | Auto, ledger: Ledger) -> MappedModel:
    resolution, spec, config, read_labels = described
    task = resolution.task if asked == "auto" else asked
    if not _is_causal(config):
        spec = spec.with_attention(is_causal=False)
    _check_direction(spec, task)
    has_labels = task in ("classify", "reward")
    labels = read_labels() if has_labels else None
    program = lower(spec, task, len(labels) if labels else None, ledger)
    program = replace(program, layout=resolution.family.layout)
    if has_labels and program.head:
        labels = labels or numbered_labels(program.head.linear.weight.rows)
    summary = structs.replace(
        _summarize(resolution, task, spec, program, labels or ()),
        can_rerank=task == "classify" and spec.has_pooler and len(labels or ()) == 1,
        has_mtp=task == "generate" and has_prediction(spec, ledger),
    )
    return MappedModel(spec, program, summary, ledger.stored, config.values, resolution.family)


def _is_causal(config: Config) -> bool:
    looks_ahead = config.values.get("use_bidirectional_attention") in (True, "all")
    return config.optional(bool, "is_causal") is not False and not looks_ahead


def _check_direction(spec: DecoderSpec, task: Task) -> None:
    if all(attention.is_causal for attention in spec.attentions):
        return
    if task == "generate":
        raise UnsupportedModelError(
            "This model's bidirectional attention reads a whole text at once, so it cannot "
            "generate one.",
            "Choose the task 'embed'.",
        )
    is_sparse = any(each.indexer or each.shared_head for each in spec.attentions)
    if is_sparse or any(layer.recurrence for layer in spec.layers):
        raise unsupported("bidirectional attention beside recurrent or indexed layers")


def _own_code(config: Config) -> str | None:
    classes = config.values.get("auto_map")
    pairs = classes.items() if isinstance(classes, dict) else ()
    return next((str(code) for kind, code in pairs if kind.startswith("AutoModel")), None)


def _summarize(
    resolution: Resolution, task: Task, spec: DecoderSpec, program: Program, labels: tuple[str, ...]
) -> ModelSummary:
    routed = program.routings
    once = {weight.sources: weight for weight in program.weights}.values()
    learned = (weight for weight in once if weight.sources[0].transform != "identity")
    tables = sum(math.prod(lookup.shape) for lookup in program.lookups)
    parameters = tables + sum(weight.parameters for weight in learned)
    idle = sum(
        (stack.count - op.routing.top_k) * stack.rows * stack.columns
        for op in routed
        for stack in op.stacks
    )
    summary = ModelSummary(
        family=resolution.family.name,
        architecture=resolution.architecture,
        task=task,
        parameters=parameters,
        active_parameters=parameters - idle - tables,
        layers=len(spec.layers),
        hidden_size=spec.hidden_size,
        heads=max((each.heads for each in spec.attentions), default=0),
        kv_heads=max((cache.kv_heads for cache in program.caches), default=0),
        vocabulary=spec.vocabulary,
        context=spec.max_context,
        labels=labels,
    )
    if not routed:
        return summary
    down = routed[0].down.weight
    return structs.replace(
        summary,
        experts=down.count,
        active_experts=routed[0].routing.top_k,
        expert_storage="fused" if down.sources[0].runs else "one by one",
    )
