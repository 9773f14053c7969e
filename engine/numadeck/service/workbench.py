"""The commands that measure quality, search settings and record a race."""

from msgspec.structs import replace

from numadeck.errors import FitError, SettingsError
from numadeck.formats import FORMATS
from numadeck.loading.heap import release_free_memory
from numadeck.protocol import commands, events
from numadeck.protocol.events import Result
from numadeck.protocol.race_report import Lane
from numadeck.protocol.tune_report import TuneReport
from numadeck.service.idle_torch import holds_torch
from numadeck.service.job import Job
from numadeck.service.state import EngineState
from numadeck.settings.sampling import Sampling
from numadeck.tuning import quality, race, tune
from numadeck.tuning.recording import Recorder


def recorder_for(job: Job) -> Recorder:
    return Recorder(job, lambda run: job.emit(events.RunRecorded(run)))


def measure_quality(state: EngineState, job: Job, command: commands.MeasureQuality) -> Result:
    report, prepared = quality.measure_quality(
        command.settings, job, command.text, command.text_name, command.tokens
    )
    recorder_for(job).quality(prepared.preview, report)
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


def record_race(state: EngineState, job: Job, command: commands.RecordRace) -> Result:
    if not command.formats:
        raise SettingsError("The race has no formats.", "Choose at least one.")
    sampling = Sampling(max_tokens=command.max_tokens, temperature=0)
    plain = replace(command.settings, head_quant="auto", weight_budget=None, overcommit=False)
    lanes: list[Lane] = []
    for quant in command.formats:
        settings = replace(
            plain, quant=quant, calibrate=plain.calibrate and FORMATS[quant].error > 0
        )
        try:
            runner = state.load_unlisted(settings, job)
        except FitError as error:
            if not lanes and quant == command.formats[-1]:
                raise
            job.warn(f"{quant} is left out of the race. {error.cause}")
            continue
        try:
            lane = race.record_lane(runner, quant, command.prompt, sampling, recorder_for(job), job)
        finally:
            state.close(runner, job)
        lanes.append(lane)
        job.emit(events.LaneRecorded(lane))
    return events.RaceRecorded(tuple(lanes))
