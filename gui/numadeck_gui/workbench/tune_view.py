"""The Tune tab: ask for a goal, watch the trials arrive, apply one."""

from collections.abc import Callable

from msgspec.structs import replace
from PySide6.QtGui import QShowEvent
from PySide6.QtWidgets import QWidget

from numadeck.protocol import commands, events
from numadeck.protocol.events import Event, Failed
from numadeck.protocol.figures import BALANCED_KL, BEST_KL, describe_kl
from numadeck.protocol.shapes import random_source
from numadeck.protocol.tune_report import Trial, TuneReport, TuneRequest
from numadeck.settings import Settings
from numadeck.units import format_bytes
from numadeck_gui.formatting import counted, duration, joined, rate, short_name
from numadeck_gui.link.requests import was_cancelled
from numadeck_gui.link.session import Session
from numadeck_gui.timers import single_shot
from numadeck_gui.widgets.controls import Button, Choice, Field, Number, Option, set_available
from numadeck_gui.widgets.layout import STRETCH, EmptyState, column, frame, row, stack
from numadeck_gui.widgets.notice import Notice
from numadeck_gui.widgets.table import Figure
from numadeck_gui.widgets.text import Label, Line, tip
from numadeck_gui.workbench import wording
from numadeck_gui.workbench.keyed_table import KeyedTable
from numadeck_gui.workbench.trial_chart import TrialChart, goal_speed

_GOALS = (
    Option("decode", "Fastest decode"),
    Option("prefill", "Fastest prefill"),
    Option("users", "Most for many users"),
    Option("memory", "Least memory"),
)
_OWN = Option("own", "Your own floor")
_PRIORITIES = (
    Option("fastest", "Fastest"),
    Option("balanced", "Balanced"),
    Option("best", "Best quality"),
    _OWN,
)
_FLOORS = {"fastest": None, "balanced": BALANCED_KL, "best": BEST_KL}
_HEADERS = ("Settings", "Result", "Decode, tok/s", "Prefill, tok/s", "Memory", "KL")
_RESULTS = (
    "Best",
    "Tie",
    "Too noisy to tell",
    "Frontier",
    "Beaten",
    "Below floor",
    "Skipped",
    "Failed",
)
_OUTCOMES = {
    "running": "searching",
    "complete": "finished",
    "out_of_time": "the budget is spent",
    "cancelled": "cancelled",
}
_REDRAW_MS = 1000  # The trials are being timed on the same cores.


class TuneView(QWidget):
    def __init__(self, session: Session, apply: Callable[[Settings], None]) -> None:
        super().__init__()
        self._session, self._apply_settings = session, apply
        self.report: TuneReport | None = None
        self._earlier: TuneReport | None = None  # Comes back if a search measures nothing.
        self._number: int | None = None
        self._redraw = single_shot(self, _REDRAW_MS, self._show_report)
        self.start = Button("Tune", self._start_or_stop, kind="primary")
        self.start.setMinimumWidth(96)
        self.notice = Notice()
        self.empty = EmptyState()
        self._pages = stack(self.empty, self._build_results())
        controls = row(*((field, 1) for field in self._build_fields()), column(STRETCH, self.start))
        self.setLayout(column(controls, self.notice, (self._pages, 1), margins=(12, 10, 12, 12)))
        session.changed.connect(self._refresh)
        session.moved.connect(lambda: self._finish(None))
        session.requests.work_changed.connect(self._refresh)
        self._refresh()

    @property
    def is_running(self) -> bool:
        return self._number is not None

    def open_report(self, report: TuneReport) -> None:
        """Show a search from the history, where one that was killed still counts as running."""
        if not self.is_running:
            self.table.choose(())
            self._finish(report)

    def showEvent(self, event: QShowEvent) -> None:
        self._show_report()

    def _build_fields(self) -> list[Field]:
        request = self._session.preferences.tune
        self.goal = Choice(_GOALS)
        self.cap = Number(1, 1 << 24, 64, blank="None")
        self.floor = Number(0.0001, 100, 0.01, 4, blank="None")
        self.budget = Number(1, 86_400, 15)
        self.cap.start, self.floor.start = 1024, BALANCED_KL
        self.priority, self.users = Choice(_PRIORITIES), Number(2, 256)
        unchosen = "balanced" if request.max_kl is None else _OWN.value
        kept = self._session.preferences.tune_priority
        self.priority.set_value(kept if kept in (*_FLOORS, _OWN.value) else unchosen)
        self.users.set_value(request.users)
        for choice in (self.goal, self.priority):
            choice.edited.connect(self._refresh)
        self.goal.set_value(request.goal)
        self.cap.set_value(request.memory_cap and request.memory_cap / 2**20)
        self.floor.set_value(request.max_kl)
        self.budget.set_value(request.budget_s)
        floor_hint = "The most KL divergence from the source weights that a winner may have."
        self._floor_field = Field("KL at most", self.floor, floor_hint)
        self._users_field = Field("Users", self.users, "How many get replies at once.")
        return [
            Field("Goal", self.goal, "What the winner is best at."),
            self._users_field,
            Field("Priority", self.priority),
            self._floor_field,
            Field("Memory cap, MiB", self.cap, "Plans that peak above this are skipped."),
            Field("Time budget, seconds", self.budget, "It starts after any download."),
        ]

    def _build_results(self) -> QWidget:
        self.figure = Label(style="figure", tone="accent")
        self.headline, self.detail = Line(style="strong", tone="text"), Line(style="body")
        self.apply = Button("Apply", self._apply, kind="primary", icon="load")
        self.loss = Line(style="body")
        words = column(self.headline, self.detail, self.loss, spacing=1)
        verdict = row(self.figure, (words, 1), self.apply, spacing=16, margins=(14, 9, 12, 9))
        self.charts = TrialChart("memory"), TrialChart("quality")
        self.table = KeyedTable("Trials")
        self.table.picked.connect(self._show_choice)
        self.table.activated.connect(self.apply.click)
        for chart in self.charts:
            chart.picked.connect(self._pick)
        self.summary = Line()
        charts = row(*((chart, 1) for chart in self.charts))
        return frame(column(frame(verdict, "inset"), (charts, 8), (self.table, 7), self.summary))

    def _start_or_stop(self) -> None:
        session = self._session
        if self._number is not None:
            session.requests.cancel(self._number)
            return
        cap, goal, users = self.cap.number(), self.goal.value, int(self.users.value())
        memory_cap = int(cap * 2**20) if cap else None
        request = TuneRequest(goal, self.budget.value(), memory_cap, self._floor(), users)
        session.preferences.tune, session.preferences.tune_priority = request, self.priority.value
        session.preferences_changed.emit()
        self.notice.hide()
        session.mark("tune")
        self._number = session.send(
            commands.Tune(session.state.settings, request),
            self._tuned,
            title=f"Tuning {short_name(session.state.settings.model)}",
            on_event=self._follow,
            on_failure=self._fail,
        )
        self._earlier, self.report = self.report, None
        self.table.choose(())
        self._show_report()
        self.start.setFocus()

    def _floor(self) -> float | None:
        if self.priority.value == _OWN.value:
            return self.floor.number()
        return None if self._lacks_quality() else _FLOORS[self.priority.value]

    def _lacks_quality(self) -> bool:
        state = self._session.state
        is_random = random_source(state.settings.model) is not None
        return is_random or bool(state.preview and state.preview.summary.task != "generate")

    def _describe_floor(self) -> str:
        if (floor := self._floor()) is not None:
            return f"The winner may have a KL of {floor:g}: {describe_kl(floor)}."
        if self._lacks_quality():
            return "This model has no quality to measure, so the fastest wins."
        return "The fastest wins, whatever it loses in quality."

    def _follow(self, event: Event) -> None:
        if isinstance(event, events.TuneUpdated):
            self.report = event.report
            if not self._redraw.isActive():
                self._redraw.start()

    def _tuned(self, event: events.Tuned) -> None:
        report = event.report
        best = f"Best: {wording.describe_setup(report.winner.setup)}" if report.winner else ""
        self._session.log(joined(f"Tuned {report.model}", best or "no trial met the limits"))
        self._session.note_search(event)
        self._finish(report if report.trials else self._earlier)

    def _fail(self, failure: Failed) -> None:
        if not was_cancelled(failure):
            self.notice.report_error(failure)
        self._finish(self.report or self._earlier)

    def _finish(self, report: TuneReport | None) -> None:
        is_cut_short = report and report.outcome == "running"
        self.report = replace(report, outcome="cancelled") if report and is_cut_short else report
        self._number = None
        self._redraw.stop()
        self._show_report()

    def _refresh(self) -> None:
        state, is_running = self._session.state, self.is_running
        self.start.relabel("Stop" if is_running else "Tune")
        if state.ended:
            self.notice.hide()  # The banner explains it.
        hint = "Stop, and keep what was measured (Esc)" if is_running else "Unloads the model first"
        set_available(self.start, "" if is_running else self._session.obstacle_to_work, hint)
        for control in (self.goal, self.users, self.priority, self.cap, self.floor, self.budget):
            control.setEnabled(not is_running)
        self._floor_field.setVisible(self.priority.value == _OWN.value)
        self._users_field.setVisible(self.goal.value == "users")
        self.priority.setToolTip(tip(self._describe_floor()))
        trial = self._trial()
        reason = "" if trial and trial.decode_tps else "Select a trial that was measured."
        set_available(self.apply, self._session.obstacle_to_engine or reason, "Load these settings")
        if is_running:
            self.empty.show_text("Measuring the first trial…", "It starts from your settings.")
        else:
            self.empty.show_text(
                f"Find the best settings for {short_name(state.settings.model)}",
                "Tune tries formats, threads, nodes, placements, drafting, KV types, batch sizes "
                "and backends,\nand measures the speed, memory and quality of each.\n\n"
                + self._describe_floor(),
            )

    def _show_report(self) -> None:
        if not self.isVisible():
            return
        self._pages.setCurrentIndex(int(bool(self.report and self.report.trials)))
        if report := self.report:
            names = wording.tell_apart([trial.setup for trial in report.trials])
            rows = {
                trial.number: (
                    name,
                    _result(report, trial),
                    wording.estimate_cell(trial.decode_tps),
                    wording.estimate_cell(trial.prefill_tps),
                    wording.bytes_cell(trial.peak_bytes),
                    wording.number_cell(trial.kl.value if trial.kl else None),
                )
                for trial, name in zip(report.trials, names, strict=True)
            }
            ranked = sorted(report.trials, key=lambda trial: _rank(report, trial))
            self.table.show_keyed(_HEADERS, {trial.number: rows[trial.number] for trial in ranked})
            spent = f"{counted(len(rows), 'trial')} in {duration(report.seconds)}"
            outcome = _OUTCOMES[report.outcome]
            self.summary.show_text(joined(report.model, spent, outcome, "± is one standard error"))
        self._show_choice()

    def _trial(self) -> Trial | None:
        """The one that Apply loads: the selected, or else the best."""
        if self.report is None:
            return None
        return self.report.trials[self.table.chosen[0]] if self.table.chosen else self.report.winner

    def _pick(self, number: int) -> None:
        self.table.choose([number])
        self.table.scrollTo(self.table.currentIndex())
        self._show_choice()

    def _show_choice(self) -> None:
        self._refresh()
        if (report := self.report) is None:
            return
        trial = self._trial()
        for chart in self.charts:
            chart.show_report(report, trial.number if trial and self.table.chosen else None)
        self.loss.setVisible(bool(trial and trial.kl))
        if trial and trial.kl:
            self.loss.show_text(
                _loss(trial), "warning" if trial.kl.value > BALANCED_KL else "muted"
            )
        if trial is None:
            self.figure.setText("–")
            self.headline.show_text(f"No trial meets the limits{' yet' * self.is_running}")
            self.detail.show_text("Select one to see why. A higher cap or floor lets more pass.")
            return
        speed, is_memory = goal_speed(report, trial), report.request.goal == "memory"
        figure = format_bytes(trial.peak_bytes) if is_memory else rate(speed.value if speed else 0)
        self.figure.setText(figure or "–")
        so_far = " so far" * (self.is_running and trial.number == report.best)
        setup = wording.describe_setup(trial.setup)
        self.headline.show_text(f"{_result(report, trial).text}{so_far}: {setup}")
        self.detail.show_text(trial.note or _standing(report, trial))

    def _apply(self) -> None:
        if trial := self._trial():
            self._apply_settings(trial.settings)


def _result(report: TuneReport, trial: Trial) -> Figure:
    holds = (
        trial.number == report.best,
        trial.number in report.ties,
        trial.number in report.unsettled,
        trial.number in report.frontier and trial.status == "ok",
        *(trial.status == status for status in ("ok", "below_floor", "skipped", "failed")),
    )
    return Figure(holds.index(True), _RESULTS[holds.index(True)])


def _rank(report: TuneReport, trial: Trial) -> tuple[float, float]:
    speed = goal_speed(report, trial)
    merit = -speed.value if speed and report.request.goal != "memory" else trial.peak_bytes
    return _result(report, trial).number, merit


def _standing(report: TuneReport, trial: Trial) -> str:
    """Against the first trial, which holds the settings that the search began with."""
    first, gain = report.trials[0], "The settings you began with"
    if trial is not first:
        speeds = goal_speed(report, trial), goal_speed(report, first)
        parts = [f"{trial.peak_bytes / first.peak_bytes:.0%} of the memory"]
        if speeds[0] and speeds[1]:
            parts.insert(0, f"{speeds[0].value / speeds[1].value:.2f}× the speed")
        gain = f"{' and '.join(parts)} you began with"
    ties = ""
    if trial.number == report.best and report.ties:
        ties = f"ties with {counted(len(report.ties), 'other')}"
    elif trial.number in report.ties:
        ties = "within noise of the best"
    elif trial.number in report.unsettled:
        ties = "too noisy to tell from the best; a longer budget would settle it"
    return joined(gain, ties)


def _loss(trial: Trial) -> str:
    change = trial.perplexity_change
    return joined(
        f"Quality: {describe_kl(trial.kl.value)}" if trial.kl else "",
        f"same top token {trial.top1.value:.0%}" if trial.top1 else "",
        "" if change is None else f"perplexity {change:+.1%}",
    )
