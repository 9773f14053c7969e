"""What a plan's formats lose against the source weights, measured one layer at a time."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from msgspec import structs

from numadeck.architectures.program import Program
from numadeck.architectures.reading import read_weight
from numadeck.arrays import Floats, TokenIds
from numadeck.backends.backend import Backend
from numadeck.backends.solo import SoloSequence
from numadeck.bundled import resource
from numadeck.errors import PromptError, SettingsError
from numadeck.loading.inspection import Inspection, inspect_settings, preview_load
from numadeck.loading.sections import (
    SectionLoader,
    States,
    cut_sections,
    cut_windows,
    squared_drift,
)
from numadeck.monitor import Monitor, Quiet
from numadeck.protocol.quality_report import (
    DEFAULT_TOKENS,
    MOST_TOKENS,
    QualityReport,
    TokenDifference,
    WeightError,
)
from numadeck.protocol.shapes import random_source
from numadeck.runtime.starting import Prepared, refine
from numadeck.settings import Format, Settings
from numadeck.text.tokenizer import StreamDecoder, Tokenizer
from numadeck.tuning.divergence import CHUNK, Divergence

_STAGE = "Comparing layers"
_EXACT: dict[str, Format] = {"fp16": "fp16", "bf16": "bf16"}
# A matrix's error is estimated from this many of its rows, on this many inputs.
_PROBE_ROWS = 256
_PROBES = 16


def evaluation_text() -> str:
    return resource("texts", "evaluation.txt").read_text(encoding="utf-8")


def obstacle_to_quality(inspection: Inspection, settings: Settings) -> str | None:
    """Why this model has no quality to measure."""
    if random_source(settings.model) is not None:
        return "Random weights predict nothing, so they have no quality to measure."
    if (task := inspection.mapped.task) != "generate":
        return f"Quality compares predicted tokens, but the task is {task}."
    return None


def measure_quality(
    settings: Settings,
    monitor: Monitor,
    text: str | None = None,
    text_name: str = "",
    tokens: int = DEFAULT_TOKENS,
) -> tuple[QualityReport, Prepared]:
    """Neither the source nor the plan has to fit in memory, and nothing is written to disk."""
    if not 2 <= tokens <= MOST_TOKENS:
        raise SettingsError(f"tokens cannot be {tokens}.", f"Give from 2 to {MOST_TOKENS:,}.")
    if text is None:
        text, text_name = evaluation_text(), "the bundled text"
    elif not text.strip():
        raise PromptError(f"{text_name or 'The text'} is empty.", "Give some text.")
    inspection = inspect_settings(settings, monitor)
    if obstacle := obstacle_to_quality(inspection, settings):
        raise PromptError(obstacle, "Choose a language model with real weights.")
    preview = preview_load(inspection, structs.replace(settings, draft=None), monitor=monitor)
    for warning in preview.warnings:
        monitor.warn(warning)
    inspection.checkpoint.fetch(monitor)
    tokenizer = inspection.checkpoint.load_text(monitor).require_tokenizer()
    windows = cut_windows(tokenizer, text, tokens, preview.review.plan.cache.context)
    prepared = refine(Prepared(inspection, preview), monitor)
    return _compare(prepared, tokenizer, windows, text_name, monitor), prepared


def source_logits(
    inspection: Inspection, settings: Settings, window: TokenIds, monitor: Monitor
) -> Floats:
    """What the source weights predict after every token of one window but the last."""
    source = _source_loader(inspection, settings)
    embedding, layers, ending = cut_sections(inspection.mapped.program)
    states = States([window[:-1]])
    for done, section in enumerate((embedding, *layers)):
        monitor.progress("Reading the source weights", done, len(layers) + 1, "steps")
        states = source.advance(section, states, monitor)
    with source.load(ending, states, monitor) as backend:
        return _logits(backend, states.hidden[0], monitor)


def _source_loader(inspection: Inspection, settings: Settings) -> SectionLoader:
    """fp32 arithmetic on the stored values. 16-bit ones need no widening for that."""
    checkpoint, formats = inspection.checkpoint, {}
    for weight in inspection.mapped.program.weights:
        [encoding, *others] = {checkpoint.tensors[each.tensor].encoding for each in weight.sources}
        is_computed = weight.sources[0].transform not in ("none", "transpose")
        if encoding in _EXACT and not others and not is_computed:
            formats[weight.name] = _EXACT[encoding]
    return replace(SectionLoader.on_cpu(checkpoint, settings, "fp32"), formats=formats)


def _compare(
    prepared: Prepared,
    tokenizer: Tokenizer,
    windows: list[TokenIds],
    text_name: str,
    monitor: Monitor,
) -> QualityReport:
    inspection, settings = prepared.inspection, prepared.preview.settings
    checkpoint, review = inspection.checkpoint, prepared.preview.review
    source = _source_loader(inspection, settings)
    planned = SectionLoader.following(checkpoint, settings, review.plan)
    planned = replace(planned, importance=prepared.importance, rounded=prepared.rounded)
    prober = replace(
        source, formats=planned.formats, importance=planned.importance, rounded=planned.rounded
    )
    embedding, layers, ending = cut_sections(inspection.mapped.program)

    monitor.progress(_STAGE, 0, len(layers), "steps")
    exact, states = (
        each.advance(embedding, States(windows), monitor) for each in (source, planned)
    )
    weight_errors = _weight_errors(prober, embedding, {}, monitor)
    layer_errors: list[float] = []
    for done, layer in enumerate(layers, 1):
        exact, energy = source.observe(layer, exact, monitor)
        states = planned.advance(layer, states, monitor)
        layer_errors += [math.sqrt(states.drift_from(exact, layer))] * len(layer.layers)
        weight_errors |= _weight_errors(prober, layer, energy, monitor)
        monitor.progress(_STAGE, done, len(layers), "steps")
    _, energy = source.observe(ending, States(windows[:1], exact.hidden[:1]), monitor)
    weight_errors |= _weight_errors(prober, ending, energy, monitor)

    found, total = Divergence(), sum(len(window) - 1 for window in windows)
    with (
        source.load(ending, exact, monitor) as left,
        planned.load(ending, exact, monitor) as right,
    ):
        for window, exact_state, state in zip(windows, exact.hidden, states.hidden, strict=True):
            for start in range(0, len(window) - 1, CHUNK):
                rows = slice(start, min(start + CHUNK, len(window) - 1))
                found.add(
                    _logits(left, exact_state[rows], monitor),
                    _logits(right, state[rows], monitor),
                    window[1:][rows],
                )
                monitor.progress("Comparing predictions", len(found.kls), total, "steps")
    return QualityReport(
        text_name=text_name,
        predicted_tokens=total,
        weight_bytes=review.fit.weight_bytes,
        kl=found.kl,
        top1=found.top1,
        perplexity=found.perplexity,
        source_perplexity=found.source_perplexity,
        tokens=tuple(_differences(found, windows, tokenizer)),
        layer_errors=tuple(layer_errors),
        weight_errors=tuple(weight_errors.values()),
    )


def _logits(ending: Backend, state: Floats, monitor: Monitor) -> Floats:
    rows = range(len(state))
    return SoloSequence(ending).forward(state, logits_at=rows, monitor=Quiet(monitor)).logits


def _weight_errors(
    prober: SectionLoader, section: Program, energy: Mapping[str, Floats], monitor: Monitor
) -> dict[str, WeightError]:
    """Multiplies a sample of each matrix by random inputs of the sizes that it really gets."""
    samples = tuple(
        replace(each, shape=(min(each.rows, _PROBE_ROWS), each.columns), sources=each.sources[:1])
        for each in section.weights
        if not each.is_vector and prober.formats[each.name] != "fp32"
    )
    if not samples:
        return {}
    loose = replace(
        section, prologue=(), layers=(), epilogue=(), head=None, lookups=(), loose_weights=samples
    )
    random, errors = np.random.default_rng(0), {}
    with prober.load(loose, States([np.zeros(_PROBES, np.int32)]), monitor) as backend:
        for each in samples:
            inputs = random.standard_normal((_PROBES, each.columns), np.float32)
            inputs *= np.sqrt(energy.get(each.name, np.float32(1)))
            exact = np.einsum("pc,rc->pr", inputs, read_weight(prober.checkpoint, each))
            error = math.sqrt(squared_drift([backend.multiply(each.name, inputs)], [exact]))
            format = prober.formats[each.name]
            errors[each.name] = WeightError(each.name, each.layer, each.role, format, error)
    return errors


def _differences(
    found: Divergence, windows: Sequence[TokenIds], tokenizer: Tokenizer
) -> Iterator[TokenDifference]:
    def spell(token: int) -> str:
        return tokenizer.token_bytes(token).decode(errors="replace")

    stream = StreamDecoder(tokenizer, skipped=(), continues=False)
    predictions = zip(found.kls, found.source_choices, found.choices, strict=True)
    prefix = len(tokenizer.prefix_ids)
    for window in windows:
        if not prefix:
            yield TokenDifference(stream.push(window[0]))
        for at, token in enumerate(window[1:], 1):
            kl, expected, chosen = next(predictions)
            text = stream.push(token) if at >= prefix else ""
            yield TokenDifference(text, kl, expected == chosen, spell(expected), spell(chosen))
