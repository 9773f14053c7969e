"""The Trace tab: where a token's time goes, and what would help."""

from functools import partial
from pathlib import Path

from PySide6.QtWidgets import QFileDialog, QWidget

from numadeck.errors import NumadeckError
from numadeck.protocol import commands, events
from numadeck.protocol.events import Failed
from numadeck.protocol.figures import plain_number
from numadeck.protocol.trace_report import DEFAULT_TOKENS, MOST_TOKENS, TraceReport
from numadeck.records.trace_export import export_trace
from numadeck_gui.formatting import joined, rate, short_name
from numadeck_gui.link.loading_first import LoadingFirst
from numadeck_gui.link.requests import was_cancelled
from numadeck_gui.link.session import Session
from numadeck_gui.widgets.controls import Button, Field, Number, set_available
from numadeck_gui.widgets.dialog import ask_for_path
from numadeck_gui.widgets.layout import STRETCH, EmptyState, clear, column, frame, row, stack
from numadeck_gui.widgets.notice import Notice
from numadeck_gui.widgets.text import Label, Line
from numadeck_gui.workbench.disk import Disk
from numadeck_gui.workbench.timeline import Timeline
from numadeck_gui.workbench.token_bar import TokenBar

_MOST_FINDINGS = 2


class TraceView(QWidget):
    def __init__(self, session: Session, disk: Disk) -> None:
        super().__init__()
        self._session, self._disk = session, disk
        self.report: TraceReport | None = None
        self.cached, self.tokens = Number(0, 1 << 24, 512), Number(1, MOST_TOKENS, 16)
        self.tokens.set_value(DEFAULT_TOKENS)
        self.start = Button("Trace", LoadingFirst(session, self._trace).start, kind="primary")
        self.start.setMinimumWidth(96)
        self.export = Button("Export…", self._ask_where)
        self.subject = Line(style="body")
        controls = row(
            (Field("Depth", self.cached, "Tokens already in the cache."), 1),
            (Field("Tokens", self.tokens, "How many to time."), 1),
            (column(STRETCH, self.subject, 6), 4),
            column(STRETCH, self.export),
            column(STRETCH, self.start),
        )
        self.notice, self.empty = Notice(), EmptyState()
        self.figure, self.speed = Label(style="figure", tone="accent"), Label(tone="muted")
        self.findings, self.bar, self.timeline = column(spacing=2), TokenBar(), Timeline()
        figures = column(STRETCH, self.figure, self.speed, STRETCH, spacing=0)
        verdict = frame(
            row(figures, (self.findings, 1), spacing=18, margins=(14, 8, 12, 8)), "inset"
        )
        self._pages = stack(self.empty, frame(column(verdict, self.bar, (self.timeline, 1))))
        self.setLayout(column(controls, self.notice, (self._pages, 1), margins=(12, 10, 12, 12)))
        session.changed.connect(self._refresh)
        session.requests.work_changed.connect(self._refresh)
        self._refresh()

    def export_to(self, name: str) -> None:
        assert self.report is not None
        path = Path(name if name.lower().endswith(".json") else f"{name}.json")
        write = partial(export_trace, self.report, path)
        self._disk.run(write, lambda _: self._session.log(f"Exported {path}"), self._report_error)

    def _ask_where(self) -> None:
        mode = QFileDialog.FileMode.AnyFile
        ask_for_path(self, "Export a Chrome trace", mode, self.export_to, "numadeck-trace.json")

    def _trace(self) -> None:
        session, state = self._session, self._session.state
        self.notice.hide()
        session.mark("trace")
        session.send(
            commands.Trace(int(self.cached.value()), int(self.tokens.value()), state.bandwidth),
            partial(self._show, joined(state.model_name, state.model_formats)),
            title=f"Tracing {state.model_name}",
            on_failure=self._report_error,
        )

    def _report_error(self, error: NumadeckError | Failed) -> None:
        if not (isinstance(error, Failed) and was_cancelled(error)):
            self.notice.report_error(error)

    def _show(self, subject: str, event: events.Traced) -> None:
        self.report = report = event.report
        self.subject.show_text(f"Traced: {subject}")
        self.figure.setText(f"{plain_number(report.token_s * 1e3)} ms")
        self.speed.setText(f"a token, or {rate(1 / report.token_s)}")
        clear(self.findings)
        for finding in report.findings[:_MOST_FINDINGS]:
            self.findings.addWidget(Label(finding.cause, "strong", wrap=True))
            self.findings.addWidget(Label(finding.remedy, tone="muted", wrap=True))
        for finding in report.findings:
            self._session.log(f"{finding.cause} {finding.remedy}", "muted")
        self.bar.show_report(report)
        self.timeline.show_report(report, self._session.state.topology)
        self._pages.setCurrentIndex(1)

    def _refresh(self) -> None:
        session = self._session
        set_available(self.start, session.obstacle_to_work, "Load these settings, and time a reply")
        hint = "As Chrome trace JSON, for Perfetto or chrome://tracing"
        set_available(self.export, "" if self.report else "Nothing has been traced yet.", hint)
        self.empty.show_text(
            "See where the time goes",
            f"Trace times every operation of {short_name(session.state.settings.model)} on every "
            "worker,\nand says what limits its speed and which setting would help.",
        )
