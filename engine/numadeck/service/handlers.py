"""What each command does. A new command needs its message, its result and a function here."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from msgspec.structs import replace

from numadeck.checkpoints.hub.client import search_repos
from numadeck.checkpoints.library import scan_library
from numadeck.checkpoints.stored.sentence_modules import sigmoid
from numadeck.errors import FitError
from numadeck.hardware import compiling, device_report
from numadeck.loading.choosing import fit_choices
from numadeck.loading.library import with_support
from numadeck.loading.rating import rate_models
from numadeck.protocol import commands, events
from numadeck.protocol.events import Result
from numadeck.protocol.results import LabelScore
from numadeck.runtime import tasks
from numadeck.runtime.scheduler import shared_scheduler
from numadeck.service import chat, demo, workbench
from numadeck.service.idle_torch import idle_torch_bytes, with_idle_torch
from numadeck.service.job import Job
from numadeck.service.share import describe_host
from numadeck.service.state import EngineState
from numadeck.tuning.bench import run_bench
from numadeck.units import format_bytes

# These want the machine to themselves, so served requests wait for them.
_EXCLUSIVE = (
    commands.MeasureQuality,
    commands.ProbeBandwidth,
    commands.MeasureMachine,
    commands.DeviceAction,
    commands.ClearCompileCache,
)
# These load or unload, which the server's library must not do at the same time.
_CHANGING = commands.Load, commands.Unload, commands.Tune, commands.Sweep, commands.RecordRace


def handle(state: EngineState, job: Job) -> Result:
    with ExitStack() as holds:
        if isinstance(job.command, _CHANGING):
            holds.enter_context(
                state.models.changing(job, loads=isinstance(job.command, commands.Load))
            )
        if isinstance(job.command, _EXCLUSIVE):
            holds.enter_context(shared_scheduler().held(job))
        return _HANDLERS[type(job.command)](state, job, job.command)


def _describe_machine(state: EngineState, job: Job, command: commands.DescribeMachine) -> Result:
    from numadeck.service.machine import describe_machine

    return events.MachineDescribed(describe_machine(command.settings))


def _list_library(state: EngineState, job: Job, command: commands.ListLibrary) -> Result:
    return events.LibraryListed(tuple(map(with_support, scan_library(command.folders, job))))


def _search_hub(state: EngineState, job: Job, command: commands.SearchHub) -> Result:
    return events.LibraryListed(tuple(map(with_support, search_repos(command.text, job))))


def _rate_models(state: EngineState, job: Job, command: commands.RateModels) -> Result:
    for rating in rate_models(command.models, command.settings, job, state.credit()):
        job.emit(events.ModelRated(rating))
    return events.Done()


def _watch(state: EngineState, job: Job, command: commands.Watch) -> Result:
    state.watcher.switch(command.id, command.is_on)
    return events.Done()


def _plan(state: EngineState, job: Job, command: commands.Plan) -> Result:
    settings = command.settings
    preview = state.preview(settings, job)
    if command.other_head:
        with suppress(FitError):  # A weight budget may be too small for that head.
            other = state.preview(replace(settings, head_quant=command.other_head), job)
            pairs = zip(preview.review.formats, other.review.formats, strict=True)
            formats = tuple(own if own.quant == settings.quant else its for own, its in pairs)
            preview = replace(preview, review=replace(preview.review, formats=formats))
    return events.Planned(with_idle_torch(preview), idle_torch_bytes(preview))


def _fit_choices(state: EngineState, job: Job, command: commands.FitChoices) -> Result:
    for fit in fit_choices(command.choices, command.settings, job, state.credit()):
        job.emit(events.ChoiceFitted(fit))
    return events.Done()


def _load(state: EngineState, job: Job, command: commands.Load) -> Result:
    runner = state.load(command.settings, job, command.beside_as)
    return events.Loaded(with_idle_torch(runner.preview), runner.facts)


def _unload(state: EngineState, job: Job, command: commands.Unload) -> Result:
    state.unload(job, command.model)
    return events.Done()


def _embed(state: EngineState, job: Job, command: commands.Embed) -> Result:
    vectors = tasks.embed(state.models.require(command.model), command.texts, job)
    return events.Embedded(tuple(map(tuple, vectors.tolist())))


def _classify(state: EngineState, job: Job, command: commands.Classify) -> Result:
    return events.Classified(tasks.classify(state.models.require(command.model), command.text, job))


def _rerank(state: EngineState, job: Job, command: commands.Rerank) -> Result:
    runner, documents = state.models.require(command.model), command.documents
    logits = tasks.rerank_logits(runner, command.query, documents, job)
    scores = map(LabelScore, documents, logits.tolist(), sigmoid(logits).tolist())
    return events.Classified(tuple(scores))


def _score_reward(state: EngineState, job: Job, command: commands.ScoreReward) -> Result:
    return events.Rewarded(tasks.reward(state.models.require(command.model), command.text, job))


def _bench(state: EngineState, job: Job, command: commands.Bench) -> Result:
    runner = state.models.require(command.model)
    report = run_bench(runner, command.workload, job)
    workbench.recorder_for(job).bench(runner, report)
    return events.Benched(report)


def _prove_placement(state: EngineState, job: Job, command: commands.ProvePlacement) -> Result:
    return events.PlacementProved(state.models.require(command.model).prove_placement())


def _probe_bandwidth(state: EngineState, job: Job, command: commands.ProbeBandwidth) -> Result:
    from numadeck.backends.bandwidth import measure_bandwidth

    return events.BandwidthProbed(measure_bandwidth(command.devices, job))


def _device_action(state: EngineState, job: Job, command: commands.DeviceAction) -> Result:
    device = command.device
    match command.action:
        case "free_cache":
            device_report.free_cache(device)
            return events.Done(f"Freed the cache of {device}.")
        case "reset_peak":
            device_report.reset_peak(device)
            return events.Done(f"Reset the peak of {device}.")
        case "memory_cap":
            device_report.set_memory_cap(device, command.fraction)
            return events.Done(f"Capped {device} at {command.fraction:.0%} of its memory.")
        case "snapshot":
            device_report.save_snapshot(device, command.path)
            return events.Done(f"Saved {command.path}.")


def _clear_compile_cache(
    state: EngineState, job: Job, command: commands.ClearCompileCache
) -> Result:
    return events.Done(f"Freed {format_bytes(compiling.clear_compile_cache())}.")


def _export(state: EngineState, job: Job, command: commands.Export) -> Result:
    from numadeck.export.writing import export_model

    runner = state.models.require(command.model)
    return events.Exported(export_model(runner, command.path, command.overwrite, job))


def _describe_host(state: EngineState, job: Job, command: commands.DescribeHost) -> Result:
    return describe_host(command, job)


def _run_share(state: EngineState, job: Job, command: commands.RunShare) -> Result:
    state.share.run(job, command)


def _introduce(state: EngineState, job: Job, command: commands.Introduce) -> Result:
    state.share.directory.add(command.key, command.value)
    return events.Done()


def _prove_share(state: EngineState, job: Job, command: commands.ProveShare) -> Result:
    return events.PlacementProved(state.share.prove_placement())


def _control_server(state: EngineState, job: Job, command: commands.Query) -> Result:
    if isinstance(command, commands.StartServer):
        state.hosting.start(command, state.meter)
    elif isinstance(command, commands.StopServer):
        state.hosting.stop(job.emit)
    return events.ServerDescribed(state.hosting.status())


_HANDLERS: dict[type[commands.Command], Callable[[EngineState, Job, Any], Result]] = {
    commands.DescribeMachine: _describe_machine,
    commands.ListLibrary: _list_library,
    commands.Export: _export,
    commands.StartServer: _control_server,
    commands.StopServer: _control_server,
    commands.DescribeServer: _control_server,
    commands.Plan: _plan,
    commands.FitChoices: _fit_choices,
    commands.Load: _load,
    commands.Unload: _unload,
    commands.Chat: chat.chat,
    commands.Generate: chat.generate,
    commands.CountTokens: chat.count_tokens,
    commands.CountText: chat.count_text,
    commands.Embed: _embed,
    commands.Classify: _classify,
    commands.Rerank: _rerank,
    commands.ScoreReward: _score_reward,
    commands.Bench: _bench,
    commands.MeasureQuality: workbench.measure_quality,
    commands.Tune: workbench.search,
    commands.Sweep: workbench.run_sweep,
    commands.Trace: workbench.trace,
    commands.MeasureMachine: workbench.measure_machine,
    commands.Watch: _watch,
    commands.RateModels: _rate_models,
    commands.SearchHub: _search_hub,
    commands.RecordRace: demo.record_race,
    commands.AskTogether: demo.ask_together,
    commands.ProvePlacement: _prove_placement,
    commands.ProbeBandwidth: _probe_bandwidth,
    commands.DeviceAction: _device_action,
    commands.ClearCompileCache: _clear_compile_cache,
    commands.DescribeHost: _describe_host,
    commands.RunShare: _run_share,
    commands.Introduce: _introduce,
    commands.ProveShare: _prove_share,
}
