"""The commands that measure: quality, the search, sweeps, traces and the machine itself."""

from numadeck.backends.bandwidth import bandwidth_if_possible
from numadeck.loading.heap import release_free_memory
from numadeck.protocol import commands, events
from numadeck.protocol.events import Result
from numadeck.protocol.sweep_report import SweepReport
from numadeck.protocol.tune_report import TuneReport
from numadeck.runtime.scheduler import shared_scheduler
from numadeck.service.idle_torch import holds_torch
from numadeck.service.job import Job
from numadeck.service.state import EngineState
from numadeck.tuning import quality, sweep, tune
from numadeck.tuning.probing import machine_speeds
from numadeck.tuning.recording import Recorder
from numadeck.tuning.trace import run_trace


def recorder_for(job: Job) -> Recorder:
    return Recorder(job, lambda run: job.emit(events.RunRecorded(run)))


def measure_quality(state: EngineState, job: Job, command: commands.MeasureQuality) -> Result:
    report, prepared = quality.measure_quality(
        command.settings, job, command.text, command.text_name, command.tokens
    )
    recorder_for(job).quality(prepared.preview, report, command.tokens, command.text is not None)
    del prepared
    release_free_memory()  # Or it would stay on top of the loaded model's promised peak.
    return events.QualityMeasured(report)


def search(state: EngineState, job: Job, command: commands.Tune) -> Result:
    recorder = recorder_for(job)

    def publish(report: TuneReport) -> None:
        job.emit(events.TuneUpdated(report))
        recorder.tune(command.settings, report)

    state.preview(command.settings, job)  # Wrong settings must not cost the loaded model.
    state.unload(job)
    report = tune.tune(command.settings, command.request, job, publish, state.meter)
    release_free_memory()
    return events.Tuned(report, wants_restart=holds_torch() and state.hosting.status() is None)


def run_sweep(state: EngineState, job: Job, command: commands.Sweep) -> Result:
    def publish(report: SweepReport) -> None:
        job.emit(events.SweepUpdated(report))

    # Wrong values must not cost the loaded model.
    first = state.preview(sweep.itinerary(command.settings, command.request)[0].settings, job)
    state.unload(job)
    bandwidth, recorder = bandwidth_if_possible(first.device.names, job), recorder_for(job)
    settings, request = command.settings, command.request
    report = sweep.sweep(settings, request, bandwidth, recorder, job, publish, state.meter)
    release_free_memory()
    return events.Swept(report)


def trace(state: EngineState, job: Job, command: commands.Trace) -> Result:
    runner = state.models.require(command.model)
    with shared_scheduler().held(job):
        bandwidth = command.bandwidth or bandwidth_if_possible(runner.preview.device.names, job)
    report = run_trace(runner, command.depth, command.tokens, bandwidth, job)
    recorder_for(job).trace(runner, report)
    return events.Traced(report)


def measure_machine(state: EngineState, job: Job, command: commands.MeasureMachine) -> Result:
    machine_speeds(command.settings, job, again=command.again)
    return events.Done()
