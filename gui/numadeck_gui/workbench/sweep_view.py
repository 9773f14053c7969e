"""The Sweep tab: speed against one or two things that vary."""

from functools import partial

from msgspec.structs import replace
from PySide6.QtWidgets import QWidget

from numadeck.errors import SettingsError
from numadeck.protocol import commands, events
from numadeck.protocol.events import Event, Failed
from numadeck.protocol.sweep_report import SweepReport, SweepRequest, parse_axis
from numadeck.settings import SETTINGS
from numadeck.settings.readers import OneOf, Switch
from numadeck_gui.formatting import joined, short_name
from numadeck_gui.link.requests import was_cancelled
from numadeck_gui.link.session import Session
from numadeck_gui.widgets.controls import Button, Choice, Entry, Field, Option, set_available
from numadeck_gui.widgets.layout import STRETCH, EmptyState, column, frame, row, stack
from numadeck_gui.widgets.notice import Notice
from numadeck_gui.widgets.table import Figure, Table
from numadeck_gui.widgets.text import Line
from numadeck_gui.workbench import wording
from numadeck_gui.workbench.sweep_chart import SweepChart
from numadeck_gui.workbench.workload_fields import WorkloadFields

_TITLES = {"threads": "Threads", "depth": "Depth", "users": "Users", "prefill": "Prompt tokens"}
_TITLES |= {name: setting.title for name, setting in SETTINGS.items()}
_USUAL = {
    "depth": "0, 512, 1024, 2048",
    "users": "1, 2, 4, 8, 16",
    "prefill": "16, 64, 256, 1024",
    "quant": "q8_0, q5_k, q4_0",
    "head_quant": "q8_0, q4_0",
    "batch": "32, 64, 128, 256",
    "draft": "auto, lookup",
}
_VALUES = "Separated by commas, or by | if the values hold commas themselves."


class SweepView(QWidget):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session
        self.report: SweepReport | None = None
        self._number: int | None = None
        options = [Option(name, title) for name, title in _TITLES.items()]
        self.first, self.second = Choice(options), Choice((Option("", "Nothing else"), *options))
        self.first_values, self.second_values = Entry("A, B, C"), Entry("A, B")
        self.start = Button("Sweep", self._start_or_stop, kind="primary")
        self.start.setMinimumWidth(96)
        for choice, values in self._axes():
            choice.edited.connect(partial(self._suggest, values))
        controls = row(
            (Field("Vary", self.first, "It runs across the charts."), 2),
            (Field("Over", self.first_values, _VALUES), 3),
            (Field("With a curve for each", self.second), 2),
            (Field("Of", self.second_values, _VALUES), 3),
            column(STRETCH, self.start),
        )
        self.workload, self.notice, self.empty = WorkloadFields(session), Notice(), EmptyState()
        self.charts = SweepChart("Decode", "decode_tps"), SweepChart("Prefill", "prefill_tps")
        self.table, self.summary = Table("Points"), Line()
        charts = row(*((chart, 1) for chart in self.charts))
        self._pages = stack(self.empty, frame(column((charts, 9), (self.table, 5), self.summary)))
        parts = controls, self.workload, self.notice, (self._pages, 1)
        self.setLayout(column(*parts, margins=(12, 10, 12, 12)))
        session.changed.connect(self._refresh)
        session.requests.work_changed.connect(self._refresh)
        self._suggest(self.first_values, "threads")

    def open_report(self, report: SweepReport) -> None:
        if self._number is None:
            self._finish(report)

    def _axes(self) -> list[tuple[Choice, Entry]]:
        return [(self.first, self.first_values), (self.second, self.second_values)]

    def _suggest(self, values: Entry, name: str) -> None:
        state, reader = self._session.state, SETTINGS[name].reader if name in SETTINGS else None
        cpus = len(state.topology.limits.cpus) if state.topology else 2
        nodes = [str(node) for node in state.topology.cpu_nodes] if state.topology else ["0"]
        counts = {cpus, max(1, cpus * 3 // 4), *(1 << bits for bits in range(cpus.bit_length()))}
        known = _USUAL | {
            "threads": ", ".join(map(str, sorted(counts))),
            "nodes": " | ".join(",".join(nodes[: at + 1]) for at in range(len(nodes))),
            "model": f"{state.settings.model}, ",
        }
        choices = reader.choices if isinstance(reader, OneOf) else ()
        listed = (
            "off, on"
            if isinstance(reader, Switch)
            else ", ".join(c for c in choices if c != "auto")
        )
        values.setText(known.get(name, listed))
        self._refresh()

    def _start_or_stop(self) -> None:
        session = self._session
        if self._number is not None:
            session.requests.cancel(self._number)
            return
        texts = [f"{c.value}={values.text()}" for c, values in self._axes() if c.value]
        try:
            request = SweepRequest(tuple(map(parse_axis, texts)), session.preferences.workload)
        except SettingsError as error:
            self.notice.report_error(error)
            return
        self.notice.hide()
        session.mark("sweep")
        self._number = session.send(
            commands.Sweep(session.state.settings, request),
            lambda event: self._finish(event.report),
            title=f"Sweeping {short_name(session.state.settings.model)}",
            on_event=self._follow,
            on_failure=self._fail,
        )
        self._show(None)
        self.start.setFocus()

    def _follow(self, event: Event) -> None:
        if isinstance(event, events.SweepUpdated):
            self._show(event.report)

    def _fail(self, failure: Failed) -> None:
        if not was_cancelled(failure):
            self.notice.report_error(failure)
        self._finish(self.report)

    def _finish(self, report: SweepReport | None) -> None:
        self._number = None
        is_cut_short = report and report.outcome == "running"
        self._show(replace(report, outcome="cancelled") if report and is_cut_short else report)

    def _show(self, report: SweepReport | None) -> None:
        self.report = report
        self._pages.setCurrentIndex(int(bool(report and report.points)))
        self._refresh()
        if report is None:
            return
        for chart in self.charts:
            chart.show_report(report)
        axes, points = report.request.axes, report.points
        rows = [
            (
                Figure(
                    at,
                    joined(
                        *(f"{a.name} {v}" for a, v in zip(axes, point.values, strict=True)),
                        point.note,
                    ),
                ),
                wording.estimate_cell(point.decode_tps),
                wording.number_cell(point.ceiling_tps),
                wording.estimate_cell(point.prefill_tps),
            )
            for at, point in enumerate(points)
        ]
        self.table.show_rows(("Point", "Decode, tok/s", "Ceiling", "Prefill, tok/s"), rows)
        missed = sum(bool(point.note) for point in points)
        self.summary.show_text(
            joined(
                report.model,
                f"{len(points)} of {report.request.size} points",
                f"{missed} could not be measured" if missed else "",
                "cancelled" if report.outcome == "cancelled" else "",
                "± is one standard error",
            ),
            "warning" if missed else "muted",
        )

    def _refresh(self) -> None:
        session, is_running = self._session, self._number is not None
        self.start.relabel("Stop" if is_running else "Sweep")
        hint = "Stop, and keep what was measured (Esc)" if is_running else "Unloads the model first"
        set_available(self.start, "" if is_running else session.obstacle_to_work, hint)
        for control in (self.first, self.second, self.first_values, self.workload):
            control.setEnabled(not is_running)
        self.second_values.setEnabled(not is_running and bool(self.second.value))
        self.empty.show_text(
            "Measuring the first point…" if is_running else "See how speed follows a setting",
            f"Sweep times {short_name(session.state.settings.model)} at each value, and draws the "
            "curves as they come,\nwith the ceiling that memory sets and the knee where gains end.",
        )
