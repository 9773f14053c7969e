"""What the window can do, and how the engine's answers change the state."""

import copy
import logging
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from PySide6.QtCore import QObject, Signal

from numadeck.errors import NumadeckError, SettingsError, StorageError
from numadeck.protocol import commands, events
from numadeck.protocol.bench_report import BenchReport
from numadeck.protocol.events import Event, Failed
from numadeck.protocol.preview import Preview
from numadeck.protocol.remote import Remote
from numadeck.protocol.results import ReplyStats
from numadeck.settings import Settings
from numadeck.units import format_bytes
from numadeck_gui.formatting import duration, setting_names, short_name
from numadeck_gui.link.requests import Request, Requests, was_cancelled
from numadeck_gui.link.worker import Worker
from numadeck_gui.model.carrying_over import apply_edit, before_tuning, differences
from numadeck_gui.model.state import LogEntry, LogTone, State, machine_name
from numadeck_gui.model.telemetry import Telemetry
from numadeck_gui.shell.preferences import Preferences
from numadeck_gui.shell.preferences_file import PreferencesFile
from numadeck_gui.timers import single_shot

_PLAN_DELAY_MS = 60
_MEASURE_INTERVAL_MS = 1000
_LONGEST_LOG_ENTRY = 20_000
# These load models of their own, and the engine's memory is not the same afterwards.
_EXPERIMENTS = commands.Tune, commands.Sweep, commands.RecordRace, commands.MeasureQuality


class Session(QObject):
    """Views read `state`, listen to these signals and call these methods, and know no other."""

    changed = Signal()  # Settings, machine, plan, model or engine.
    moved = Signal()  # The engine is now on another machine.
    placement_changed = Signal()
    measured = Signal()  # At most once a second, and not while idle.
    estimates_changed = Signal()
    logged = Signal()
    preferences_changed = Signal()  # Whoever changes them emits it, and the window saves them.
    warned = Signal(str)
    failed = Signal(object)  # A `Failed` that has no place of its own.

    def __init__(
        self, preferences: Preferences, file: PreferencesFile, remote: Remote | None
    ) -> None:
        super().__init__()
        self.preferences, self._file, self._file_problem = preferences, file, ""
        kept = preferences.of(remote)
        self.state = State(kept.settings, remote, untuned=kept.untuned)
        self.requests = Requests(remote, self)
        self.requests.noticed.connect(self._notice)
        self.requests.silence_changed.connect(self._note_silence)
        self._plan_timer = single_shot(self, _PLAN_DELAY_MS, self._plan)
        self._measure_timer = single_shot(self, _MEASURE_INTERVAL_MS, self.measured.emit)
        self._plan_number = self._machine_number = 0
        self._lost_settings: Settings | None = None
        self._lost_meanwhile: events.HostLost | None = None  # While another model was to load.
        self._is_restarting = False
        self._awaits_first_plan = True
        self._speeds_are_final = False  # A reply's or a bench's own outrank late samples.
        self.start_engine()

    @property
    def obstacle_to_work(self) -> str:
        """Why a measurement of the present settings cannot start now, if it cannot."""
        return self.obstacle_to_engine or self.state.obstacle_to_settings

    @property
    def obstacle_to_engine(self) -> str:
        if self.state.ended:
            return "The engine has stopped."
        return f"{work.title} is not finished yet." if (work := self.requests.work) else ""

    @property
    def obstacle_to_load(self) -> str:
        return "A model is loading." if self.state.is_loading else self.state.obstacle_to_settings

    @property
    def obstacle_to_probe(self) -> str:
        return "Other work would disturb the measurement." if self.requests.work else ""

    def send(
        self,
        command: commands.Command,
        on_result: Callable[[Any], None],
        *,
        title: str = "",
        on_event: Callable[[Event], None] | None = None,
        on_failure: Callable[[Failed], None] | None = None,
    ) -> int:
        """Send any command. Failures are logged, and shown in the banner without `on_failure`."""

        def succeed(result: events.Result) -> None:
            self._tidy_after(command)
            on_result(result)

        def fail(failure: Failed) -> None:
            self._tidy_after(command)
            if not was_cancelled(failure):
                self.log(f"{failure.cause} {failure.remedy}".strip(), "bad")
            elif title:
                self.log(f"{title}: cancelled")
            (on_failure or self._report)(failure)

        return self.requests.send(command, Request(succeed, fail, on_event, title))

    def log(self, text: str, tone: LogTone = "text") -> None:
        entry, log = LogEntry(time.time(), text[:_LONGEST_LOG_ENTRY], tone), self.state.log
        if tone != "bad" or not log or log[-1].text != entry.text:
            log.append(entry)
        if tone != "muted":
            self.state.news = entry if tone == "text" else None
        self.logged.emit()

    def warn(self, text: str) -> None:
        self.log(text, "warning")
        self.warned.emit(text)

    def report_error(self, error: NumadeckError) -> None:
        self.log(str(error), "bad")
        self.failed.emit(Failed.from_error(error))

    def save_preferences(self) -> None:
        """Write them on the worker's thread, because a disk can keep its caller waiting."""
        self.requests.worker.call(partial(self._write, copy.deepcopy(self.preferences)))

    def edit(self, **values: object) -> None:
        """Change settings, given as values or as text."""
        state = self.state
        try:
            settings, untuned = apply_edit(values, state.settings, state.untuned)
        except SettingsError as error:
            state.rejected_edit = Failed.from_error(error)
            self.changed.emit()
            return
        if undone := state.tuned & differences(state.settings, settings) - values.keys():
            self.log(f"Took back what Tune chose for {setting_names(undone)}")
        self.use_settings(settings, untuned)

    def use_settings(self, settings: Settings, untuned: Settings | None = None) -> None:
        state, kept = self.state, self.preferences.of(self.state.remote)
        if settings.model != state.settings.model or (state.ended and settings != state.settings):
            state.preview = state.refusal = None
        state.settings, state.untuned = kept.settings, kept.untuned = settings, untuned
        self.preferences_changed.emit()
        self.retry()

    def retry(self) -> None:
        """Forget a rejected edit, and ask again about a refusal: its cause may have passed."""
        self.state.rejected_edit = None
        self.replan()

    def replan(self) -> None:
        if self.state.ended is None:
            self.state.is_planning, self._plan_number = True, 0
            self._plan_timer.start()
        self.changed.emit()

    def start_engine(self) -> None:
        """Start, or start again after the engine's death with the model that was lost."""
        self.state.ended = None
        self.replan()
        if self.preferences.measure_bandwidth and self.state.bandwidth is None:
            self.measure_bandwidth()
        if self._lost_settings == self.state.settings:
            self.load()

    def restart_engine(self) -> None:
        """Replace an engine that does not answer, and load its model again."""
        self._is_restarting = True
        self.requests.end_engine()

    def move(self, remote: Remote | None, worker: Worker) -> None:
        """Go on with this worker's engine, and forget what was known of the old machine."""
        state = self.state
        self.requests.adopt(worker)
        self.preferences.visit(remote)
        self.preferences_changed.emit()
        kept = self.preferences.of(remote)
        state.remote, state.settings, state.untuned = remote, kept.settings, kept.untuned
        state.machine = state.bandwidth = state.preview = state.refusal = state.rejected_edit = None
        state.lost = None
        state.telemetry, self._lost_settings, self._is_restarting = Telemetry(), None, False
        self._awaits_first_plan = True
        self._forget_model()
        self.log(f"The engine now runs on {machine_name(remote)}")
        self.start_engine()
        self.moved.emit()
        self.placement_changed.emit()

    def load(self) -> None:
        state, settings = self.state, self.state.settings
        state.is_loading, self._lost_meanwhile = True, None
        state.ended = state.lost = self._lost_settings = None
        self.send(
            commands.Load(settings),
            partial(self._loaded, settings),
            title=f"Loading {short_name(settings.model)}",
            on_failure=self._load_failed,
        )
        self.changed.emit()

    def load_if_possible(self) -> None:
        """For a button, whose click may have entered a value that was rejected."""
        if not self.obstacle_to_load:
            self.load()

    def load_tuned(self, settings: Settings) -> None:
        state = self.state
        state.telemetry.clear_work()  # The trials' speeds would bury this model's.
        self.use_settings(settings, before_tuning(state.untuned or state.settings, settings))
        self.load()

    def unload(self) -> None:
        self.mark("unload")
        self.send(commands.Unload(), lambda _: self.replan(), title="Unloading")

    def measure_bandwidth(self) -> None:
        preview = self.state.model.preview if self.state.model else self.state.preview
        devices = preview.device.names if preview else ()
        self.send(
            commands.ProbeBandwidth(devices), self._probed, title="Measuring memory bandwidth"
        )

    def measure_machine(self, *, again: bool = True) -> None:
        """For the estimates of the present device and backend."""
        command = commands.MeasureMachine(self.state.settings, again)
        self.send(command, self._machine_measured, title="Measuring this machine")

    def _machine_measured(self, event: events.Done) -> None:
        self.replan()
        self.estimates_changed.emit()

    def prove_placement(self) -> None:
        model = self.state.model
        if model and model.preview.review.plan.is_provable and not self.state.lost:
            self.state.is_proving = True
            self.send(commands.ProvePlacement(), self._proved, on_failure=self._proved)

    def mark(self, label: str) -> None:
        """Put a marker on the charts."""
        self.state.telemetry.mark(label)

    def note_first_token(self, seconds: float | None) -> None:
        if seconds != self.state.first_token_s:
            self.state.first_token_s = seconds
            self.measured.emit()

    def note_reply(self, stats: ReplyStats) -> None:
        state = self.state
        state.first_token_s, state.prefill_tps = stats.first_token_s, stats.prefill_tps
        if stats.decode_tps:
            state.decode_tps, state.replies = stats.decode_tps, 1
        self._speeds_are_final = True
        self.measured.emit()

    def note_search(self, event: events.Tuned) -> None:
        """The trials' memory figures hold for a fresh engine, and this one has no model to lose."""
        if event.wants_restart and self.requests.is_idle:
            self.log("Restarting the engine, to free the memory that torch took", "muted")
            self.requests.end_engine()

    def note_bench(self, report: BenchReport) -> None:
        state = self.state
        state.decode_tps, state.prefill_tps = report.decode_tps, report.prefill_tps
        state.replies = report.workload.users
        state.first_token_s, self._speeds_are_final = None, True
        self.measured.emit()

    def close(self) -> None:
        self._plan_timer.stop()
        self._measure_timer.stop()
        self.requests.close()

    def _write(self, preferences: Preferences) -> None:
        try:
            self._file.save(preferences)
            self._file_problem = ""
        except StorageError as error:
            if str(error) != self._file_problem:  # Not again for every change.
                self._file_problem = str(error)
                logging.getLogger("numadeck").warning(error)  # The window may be gone by now.
                self.warned.emit(str(error))

    def _tidy_after(self, command: commands.Command) -> None:
        if isinstance(command, _EXPERIMENTS):
            self._end_incoming()
            self.replan()

    def _end_incoming(self) -> None:
        self.state.incoming = None
        if self.state.model is None:
            self.state.loaded_weights = set()

    def _note_silence(self, is_silent: bool) -> None:
        self.state.is_silent = is_silent
        self.changed.emit()
        self.measured.emit()

    def _report(self, failure: Failed) -> None:
        if not was_cancelled(failure):
            self.failed.emit(failure)

    def _plan(self) -> None:
        state = self.state
        settings, untuned = state.settings, state.untuned
        other_head = untuned.head_quant if untuned and "head_quant" in state.tuned else None
        self._machine_number = self.send(commands.DescribeMachine(settings), self._described)
        self._plan_number = self.send(
            commands.Plan(settings, other_head), self._planned, on_failure=self._planned
        )

    def _described(self, event: events.MachineDescribed) -> None:
        # Queries run side by side, so an older one can answer last.
        if event.id == self._machine_number or self.state.machine is None:
            self.state.machine = event.machine
            self.changed.emit()

    def _planned(self, event: events.Planned | Failed) -> None:
        if event.id == self._plan_number:
            state = self.state
            state.is_planning = False
            if isinstance(event, events.Planned):
                state.preview, state.refusal = event.preview, None
                state.idle_torch_bytes = event.idle_torch_bytes
                self._measure_if_new(event.preview)
            elif event.setting or event.kind not in ("CancelledError", "EngineError"):
                state.preview, state.refusal = None, event
            else:
                self._drop_outdated_plan()
                self._report(event)
            self.changed.emit()

    def _measure_if_new(self, preview: Preview) -> None:
        """Not on torch, which could never be unloaded again."""
        is_first, self._awaits_first_plan = self._awaits_first_plan, False
        is_first = is_first and not preview.device.abilities.imports_torch
        is_unknown = not any(option.estimate for option in preview.review.formats)
        if is_first and is_unknown and self.preferences.measure_bandwidth:
            self.measure_machine(again=False)

    def _drop_outdated_plan(self) -> None:
        state = self.state
        if state.preview is None or state.preview.settings != state.settings:
            state.preview = state.refusal = None

    def _loaded(self, settings: Settings, event: events.Loaded) -> None:
        state, facts, review = self.state, event.facts, event.preview.review
        state.is_loading, state.incoming = False, None
        if state.model_settings and state.model_settings.model != settings.model:
            state.telemetry.clear_work()  # Another model's speeds would set the chart's scale.
        state.telemetry.begin_model()
        state.model, state.model_settings = event, settings
        state.loaded_weights = {weight.name for weight in review.plan.weights}
        compiled = f", then compiled for {duration(facts.compile_s)}" if facts.compile_s else ""
        self.log(
            f"Loaded {short_name(settings.model)} as {state.model_formats} "
            f"({format_bytes(review.fit.weight_bytes)}) in {duration(facts.load_s)}{compiled}"
        )
        self.prove_placement()
        known = {"cpu", *state.bandwidth.devices} if state.bandwidth else {"cpu"}
        if self.preferences.measure_bandwidth and not known.issuperset(event.preview.device.names):
            self.measure_bandwidth()  # No accelerator was known when the window opened.
        self.replan()
        self.measured.emit()

    def _load_failed(self, failure: Failed) -> None:
        self.state.is_loading = False
        self._end_incoming()
        self.replan()  # The plan may have been made when there was a file, or more room.
        self._report(failure)
        if self._lost_meanwhile and self.state.model:
            self._lose(self._lost_meanwhile)

    def _probed(self, event: events.BandwidthProbed) -> None:
        self.state.bandwidth = event.bandwidth
        self.log(f"Memory reads at {event.bandwidth.total_bytes_per_second / 1e9:.3g} GB/s")
        self.placement_changed.emit()
        self.measured.emit()

    def _proved(self, event: events.PlacementProved | Failed) -> None:
        state = self.state
        state.is_proving = False
        if isinstance(event, events.PlacementProved):
            state.proof = event.proof if state.model else None
        elif state.model:
            self._report(event)
        self.placement_changed.emit()

    def _notice(self, event: Event) -> None:
        state = self.state
        match event:
            case events.Sample():
                self._sampled(event)
            case events.Log():
                self.log(event.text, "muted")
            case events.Warned():
                self.warn(event.text)
            case events.LoadStarted():
                state.incoming = event.preview
                self.mark(f"load {event.preview.review.choices['quant'].value}")
                self.changed.emit()
            case events.WeightsLoaded():
                state.loaded_weights.update(event.names)
                self.placement_changed.emit()
            case events.ModelUnloaded(is_main=True):
                self._forget_model()
            case events.ServerChanged() if event.status.running or event.finished:
                self._speeds_are_final = False
                if event.finished:
                    self.note_first_token(event.finished[-1].first_token_s)
            case events.HostLost():
                self._lose(event)
            case events.EngineEnded():
                self._ended(event)

    def _sampled(self, sample: events.Sample) -> None:
        state = self.state
        # Without a model, the speeds are those of a search's trials.
        if state.model and (self.requests.work or not self._speeds_are_final):
            if sample.decode_tps:
                state.decode_tps, state.replies = sample.decode_tps, sample.replies
            state.prefill_tps = sample.prefill_tps or state.prefill_tps
        state.host_times |= {
            each.host: each for each in sample.hosts if each.step_s and state.model
        }
        if state.telemetry.add(sample) and not self._measure_timer.isActive():
            self._measure_timer.start()

    def _forget_model(self) -> None:
        state = self.state
        if state.model and state.model_settings:
            self.log(f"Unloaded {short_name(state.model_settings.model)}")
        state.model = state.proof = state.incoming = None
        state.first_token_s = state.decode_tps = state.prefill_tps = None
        self._speeds_are_final = False
        state.loaded_weights, state.host_times = set(), {}
        self.changed.emit()
        self.measured.emit()

    def _lose(self, event: events.HostLost) -> None:
        """The layers that are here are of no use alone."""
        self.log(f"{event.cause} {event.remedy}", "bad")
        if self.state.is_loading:
            self._lost_meanwhile = event
            return
        self.state.lost = event if event.is_main else self.state.lost
        self.send(commands.Unload(event.model), lambda _: None, title="Unloading")
        self.changed.emit()

    def _ended(self, event: events.EngineEnded) -> None:
        state = self.state
        state.lost = None
        had_model, state.model, state.telemetry.latest = state.model is not None, None, None
        self._lost_settings = state.model_settings if had_model else None
        is_restarting, self._is_restarting = self._is_restarting, False
        self._forget_model()
        if is_restarting:
            self.log("Restarted the engine")
            self.start_engine()
            return
        if event.to_cancel:
            if had_model:
                self.warn(f"{event.cause} {event.remedy}")
            self.replan()
            return
        self._plan_timer.stop()
        if state.is_planning:
            self._drop_outdated_plan()
        state.ended, state.is_planning = event, False
        self.log(f"{event.cause} {event.remedy}".strip(), "bad")
        self.changed.emit()
