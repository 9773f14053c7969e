"""Open, map, plan, check the fit, fetch and load."""

import dataclasses
import time
import traceback
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

from msgspec.structs import replace

from numadeck.architectures.program import Program
from numadeck.arrays import Floats
from numadeck.backends.backend import Backend, LoadRequest
from numadeck.backends.creation import create_backend
from numadeck.checkpoints.checkpoint import Checkpoint
from numadeck.errors import FitError, SettingsError
from numadeck.hardware.advice import advise
from numadeck.hardware.topology import read_topology
from numadeck.loading.draft import require_same_tokens
from numadeck.loading.heap import release_free_memory, trim_heap
from numadeck.loading.inspection import Inspection, inspect_settings, preview_load
from numadeck.loading.random_weights import RandomCheckpoint
from numadeck.monitor import Monitor
from numadeck.planning.fit import Credit
from numadeck.planning.mixing import calibratable, raisable
from numadeck.planning.review import require_fit
from numadeck.protocol.preview import LoadFacts, Preview
from numadeck.runtime.drafter import Drafter
from numadeck.runtime.meter import Meter
from numadeck.runtime.runner import Runner
from numadeck.settings import Settings
from numadeck.settings.sampling import Sampling, SamplingKeywords, parse_sampling
from numadeck.text.model_text import ModelText
from numadeck.text.prompting import Prompter


@dataclass(frozen=True)
class Prepared:
    """A model that fits and is on disk."""

    inspection: Inspection
    preview: Preview
    seconds: float = 0.0  # Spent on preparing it, apart from the download and calibration.
    importance: Mapping[str, Floats] = field(default_factory=dict)
    text: ModelText | None = None  # If None, it is read beside the weights.
    rounded: Mapping[str, Path] = field(default_factory=dict)


def load_runner(settings: Settings, monitor: Monitor) -> Runner:
    return load_prepared(prepare(settings, monitor), monitor)


def load_without_text(settings: Settings, monitor: Monitor) -> Runner:
    """For work on token ids alone, which can do without a tokenizer's tens of megabytes."""
    prepared = prepare(settings, monitor)
    return load_prepared(dataclasses.replace(prepared, text=ModelText()), monitor)


def prepare(settings: Settings, monitor: Monitor, credit: Credit | None = None) -> Prepared:
    """Everything that can be done while another model is still loaded."""
    started = time.perf_counter()
    inspection = inspect_settings(settings, monitor)
    draft = inspection.draft_for(settings, monitor)  # Opened here, where it can be cancelled.
    preview = preview_load(inspection, settings, credit, monitor=monitor)
    require_fit(preview.review, settings)
    for warning in preview.warnings:
        monitor.warn(warning)
    text = None
    if draft and draft.is_whole_model:
        text = inspection.checkpoint.load_text(monitor)
        require_same_tokens(draft, inspection.mapped.program, text.tokenizer, monitor)
    seconds = time.perf_counter() - started
    inspection.checkpoint.fetch(monitor, inspection.tensors_here(preview.review.plan, draft))
    fetched = Prepared(inspection, replace(preview, download_bytes=0), seconds, text=text)
    return refine(fetched, monitor, credit)


def refine(prepared: Prepared, monitor: Monitor, credit: Credit | None = None) -> Prepared:
    """Adds what `calibrate` and `weight_budget` learn from the fetched weights."""
    inspection, preview = prepared.inspection, prepared.preview
    settings, plan = preview.settings, preview.review.plan
    if isinstance(inspection.checkpoint, RandomCheckpoint):  # Noise has nothing to teach.
        quantized = inspection.checkpoint.quantized_for(inspection.mapped.program, plan)
        inspection = Inspection(quantized, inspection.mapped, drafts=inspection.drafts)
        return dataclasses.replace(prepared, inspection=inspection)
    calibrates = settings.calibrate and calibratable(plan)
    mixes = settings.weight_budget and raisable(plan)
    if not (calibrates or mixes):
        return prepared
    from numadeck.loading.calibration.measuring import Calibration

    calibration = Calibration(inspection, settings, monitor)
    importance = calibration.importance() if calibrates else {}
    if mixes:
        preview = preview_load(inspection, settings, credit, calibration.sensitivity(importance))
    feeds_back = calibrates and calibration.feeds_back
    rounded = calibration.rounded(preview.review.plan, importance) if feeds_back else {}
    return dataclasses.replace(prepared, preview=preview, importance=importance, rounded=rounded)


def load_prepared(prepared: Prepared, monitor: Monitor, meter: Meter | None = None) -> Runner:
    """Load the weights. After a failure or a cancel, nothing of them is left in memory."""
    try:
        return _load(prepared, monitor, meter or Meter())
    except BaseException as error:
        # The caller may keep the error, whose frames would keep half a model.
        traceback.clear_frames(error.__traceback__)
        release_free_memory()
        if isinstance(error, MemoryError):
            remedy = "Choose a smaller format or context, or free some memory."
            raise FitError(
                f"Memory ran out while loading {prepared.preview.name}.", remedy
            ) from None
        raise


def _load(prepared: Prepared, monitor: Monitor, meter: Meter) -> Runner:
    started = time.perf_counter()
    checkpoint, preview = prepared.inspection.checkpoint, prepared.preview
    program, plan = prepared.inspection.mapped.program, preview.review.plan
    draft = prepared.inspection.draft_for(preview.settings, monitor)
    if draft and draft.prediction:
        program = draft.prediction.serving(program)
    with ExitStack() as undo:
        # The tokenizer's parser uses one core, and the weights' loader releases the GIL.
        with ThreadPoolExecutor(1) as pool:
            coming_text = pool.submit(lambda: prepared.text or checkpoint.load_text(monitor))
            learned = prepared.importance, prepared.rounded
            request = LoadRequest(
                checkpoint, program, plan, preview.settings, *learned, preview.review.machines
            )
            backend = create_backend(request, monitor)
            undo.callback(backend.close)
            text = coming_text.result()
        if drafter := _load_drafter(prepared, backend, text, monitor):
            undo.callback(drafter.close)
        trim_heap()  # Parsing and reading leave tens of megabytes of freed buffers.
        monitor.check()
        seconds = prepared.seconds + time.perf_counter() - started
        facts = _facts(backend, text, seconds, monitor)
        runner = Runner(prepared.inspection, preview, facts, backend, text, drafter, meter)
        undo.pop_all()
    return runner


def _load_drafter(
    prepared: Prepared, target: Backend, text: ModelText, monitor: Monitor
) -> Drafter | None:
    settings, plan = prepared.preview.settings, prepared.preview.review.draft
    if not settings.draft:
        return None
    from numadeck.runtime.drafting.loading import load_drafter

    def load_backend(checkpoint: Checkpoint, program: Program) -> Backend:
        assert plan is not None
        if checkpoint is not prepared.inspection.checkpoint:
            checkpoint.fetch(monitor)
        return create_backend(LoadRequest(checkpoint, program, plan, settings), monitor)

    draft = prepared.inspection.draft_for(settings, monitor)
    return load_drafter(draft, target, text.tokenizer, load_backend)


def _facts(backend: Backend, text: ModelText, seconds: float, monitor: Monitor) -> LoadFacts:
    try:
        sampling = parse_sampling(cast(SamplingKeywords, text.sampling_defaults))
    except SettingsError as error:
        monitor.warn(f"The model's sampling defaults are ignored: {error.cause}")
        sampling = Sampling()
    problems = backend.binding_problem, backend.pinning_problem
    efforts, effort = Prompter(text).efforts(monitor) if text.tokenizer else ((), None)
    return LoadFacts(
        load_s=seconds - backend.compile_seconds,
        has_tokenizer=text.tokenizer is not None,
        sampling=sampling,
        advice=advise(read_topology(), backend.plan.cpus, *problems),
        isa=backend.isa or None,
        compile_s=backend.compile_seconds,
        compile_mode=backend.compile_mode,
        fast_paths=backend.fast_paths,
        reasoning_efforts=efforts,
        reasoning_effort=effort,
    )
