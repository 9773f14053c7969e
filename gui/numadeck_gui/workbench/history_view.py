"""The History tab: past runs to compare, reuse and export."""

import time
from collections.abc import Callable
from functools import partial
from itertools import starmap
from pathlib import Path

from PySide6.QtCore import QBuffer, Qt
from PySide6.QtGui import QImage, QShortcut, QShowEvent
from PySide6.QtWidgets import QFileDialog, QLineEdit, QMenu, QWidget

from numadeck.monitor import WarningCollector
from numadeck.protocol.runs import Run, RunKind
from numadeck.records.history import History
from numadeck.records.history_export import export_runs
from numadeck.records.report import MOST_RUNS, write_report
from numadeck.storage import write_atomically
from numadeck_gui.formatting import counted, formats_label, joined, short_name
from numadeck_gui.link.session import Session
from numadeck_gui.shell import theme
from numadeck_gui.timers import single_shot
from numadeck_gui.widgets.controls import Button, Choice, Option, set_available
from numadeck_gui.widgets.dialog import ask_for_path
from numadeck_gui.widgets.layout import EmptyState, column, frame, row, stack
from numadeck_gui.widgets.notice import Notice
from numadeck_gui.widgets.table import Figure, Row
from numadeck_gui.widgets.text import Line
from numadeck_gui.workbench import wording
from numadeck_gui.workbench.comparison import Comparison
from numadeck_gui.workbench.disk import Disk
from numadeck_gui.workbench.keyed_table import KeyedTable
from numadeck_gui.workbench.overlay_chart import RUN_NAMES, SERIES, OverlayChart

PAGE = 100
_HEADERS = ("Model", "Run", "Format", "Decode", "Prefill", "Memory", "KL", "When")
_RELOAD_MS = 250
_PICTURE_SCALE = 2
_BARS = Option("bars", "Compare")


class HistoryView(QWidget):
    """Reads only the newest page, and only while it can be seen."""

    def __init__(self, session: Session, disk: Disk, open_details: Callable[[Run], None]) -> None:
        super().__init__()
        self._session, self._disk, self._open_details = session, disk, open_details
        self.runs: dict[str, Run] = {}
        self._limit, self._series = PAGE, _BARS.value
        self._kind: RunKind | None = None
        self._follows_newest = True
        self.reload_timer = single_shot(self, _RELOAD_MS, self._reload)
        self.notice, self.empty = Notice(), EmptyState()
        controls = self._build_controls()
        self._pages = stack(self.empty, self._build_results())
        self.setLayout(column(controls, self.notice, (self._pages, 1), margins=(12, 12, 12, 12)))

    def note_new_run(self) -> None:
        if self.isVisible() and not self.reload_timer.isActive():
            self.reload_timer.start()

    def showEvent(self, event: QShowEvent) -> None:
        self._reload()  # Another window or the command line may have added runs.

    def export_to(self, suffix: str, name: str, *, everything: bool = False) -> None:
        path = Path(name if name.lower().endswith(suffix) else name + suffix)
        runs = self._chosen()
        matching = partial(History().runs, self._kind, self.search.text().strip())
        picture = self._picture() if suffix == ".png" else None

        def write() -> None:
            if suffix == ".html":
                write_report(runs[:MOST_RUNS], path)
            elif picture is None:
                export_runs(matching() if everything else runs, path)
            else:
                buffer = QBuffer()
                picture.save(buffer, "PNG")  # type: ignore[call-overload]
                write_atomically(path, bytes(buffer.data().data()))

        def tell(_: None) -> None:
            self._session.log(f"Exported {path}")
            if suffix == ".html" and len(runs) > MOST_RUNS:
                self._session.warn(
                    f"The report has only the first {MOST_RUNS} of {len(runs)} runs."
                )

        self._disk.run(write, tell, self.notice.report_error)

    def _build_controls(self) -> QWidget:
        self.search = QLineEdit(placeholderText="Filter by model")
        self.search.setAccessibleName("Filter by model")
        self.search.textChanged.connect(lambda: self._filter(self._kind))
        self.kind = Choice((Option(None, "All runs"), *starmap(Option, RUN_NAMES.items())))
        self.kind.setAccessibleName("Kind of run")
        self.kind.edited.connect(self._filter)
        self.series = Choice()
        self.series.setAccessibleName("What the chart shows")
        self.series.edited.connect(self._choose_series)
        self.export = Button("Export runs", icon="chevron-down")
        menu = QMenu(self.export)
        self._exports = [
            menu.addAction(text, partial(self._ask_where, suffix, everything))
            for text, suffix, everything in (
                ("Selected runs as a report (HTML)…", ".html", False),
                ("The chart as PNG…", ".png", False),
                ("Selected runs as JSON…", ".json", False),
                ("Selected runs as CSV…", ".csv", False),
                ("All matching runs as JSON…", ".json", True),
                ("All matching runs as CSV…", ".csv", True),
            )
        ]
        self.export.setMenu(menu)
        return frame(row((self.search, 3), (self.kind, 1), (self.series, 1), self.export))

    def _build_results(self) -> QWidget:
        self.chart, self.comparison = OverlayChart(), Comparison()
        self._charts = stack(self.comparison, self.chart)
        self.table = KeyedTable("Runs", several=True)
        self.table.picked.connect(self._picked)
        self.detail = Line()
        self.older = Button("Show older", self._show_older, kind="link")
        self.trials = Button("Show its trials", self._show_trials, kind="link")
        self.use = Button("Use its settings", self._use_settings, kind="link")
        self.delete = Button("Delete…", self._ask_to_delete, kind="link")
        shortcut = QShortcut(Qt.Key.Key_Delete, self.table, self.delete.click)
        shortcut.setContext(Qt.ShortcutContext.WidgetShortcut)
        footer = row((self.detail, 1), self.older, self.trials, self.use, self.delete, spacing=4)
        return frame(column((self._charts, 5), (self.table, 4), footer))

    def _filter(self, kind: RunKind | None) -> None:
        self._kind, self._limit = kind, PAGE
        self.reload_timer.start()

    def _show_older(self) -> None:
        self._limit *= 2
        self._reload()

    def _reload(self) -> None:
        problems, model = WarningCollector(), self.search.text().strip()
        read = partial(History().runs, self._kind, model, self._limit, problems)
        self._disk.run(read, partial(self._show, problems), self.notice.report_error)

    def _show(self, problems: WarningCollector, runs: list[Run]) -> None:
        if problems.warnings:
            title = f"Left out as damaged: {counted(len(problems.warnings), 'run')}."
            self.notice.report(title, problems.warnings[0], tone="warning")
        self.runs = {run.id: run for run in runs}
        self.table.show_keyed(_HEADERS, {run.id: _row(run) for run in runs})
        if runs and (self._follows_newest or not self.table.chosen):
            series = next((name for name in SERIES if name in runs[0].samples), "")
            alike = [run.id for run in runs if series in run.samples]
            self.table.choose(alike[:3] or [runs[0].id])
        self.older.setVisible(len(runs) + len(problems.warnings) >= self._limit)
        self._pages.setCurrentIndex(int(bool(runs)))
        if self._kind or self.search.text().strip():
            self.empty.show_text("No run matches", "Change the filter to see the others.")
        else:
            self.empty.show_text(
                "No runs yet",
                "Replies, benchmarks, searches and quality measurements are kept here.",
            )
        self._show_choice()

    def _chosen(self) -> list[Run]:
        return [self.runs[key] for key in self.table.chosen]

    def _picked(self) -> None:
        self._follows_newest = False
        if self.notice.action.isVisible():
            self.notice.hide()  # Its question was about the earlier selection.
        self._show_choice()

    def _choose_series(self, series: str) -> None:
        self._series = series
        self._show_choice()

    def _show_choice(self) -> None:
        runs = self._chosen()
        present = [name for name in SERIES if any(name in run.samples for run in runs)]
        has_rates = any("decode_tps" in run.metrics or "prefill_tps" in run.metrics for run in runs)
        options = [_BARS] * (has_rates or not present)
        options += [Option(name, f"Samples: {SERIES[name].title}") for name in present]
        series = next((o.value for o in options if o.value == self._series), options[0].value)
        self.series.set_options(options)
        self.series.set_value(series)
        self._charts.setCurrentIndex(int(series != _BARS.value))
        if series == _BARS.value:
            self.comparison.show_runs(runs)
        else:
            self.chart.show_runs(runs, series)
        for action, needs in zip(
            self._exports, [runs] * 4 + [list(self.runs.values())] * 2, strict=True
        ):
            action.setEnabled(bool(needs))
        one = runs[0] if len(runs) == 1 else None
        set_available(self.use, "" if one else "Select one run.", "Put them in the panels")
        set_available(self.delete, "" if runs else "Select some runs.")
        self.trials.setVisible(bool(one and (one.tune or one.sweep)))
        self.trials.relabel("Show its curves" if one and one.sweep else "Show its trials")
        if one:
            setup = wording.describe_setup(one.setup)
            self.detail.show_text(joined(setup, one.machine, f"numadeck {one.version}"))
        else:
            self.detail.show_text(
                f"{len(runs):,} of {counted(len(self.runs), 'run')} (Ctrl or Shift selects more)"
            )

    def _show_trials(self) -> None:
        self._open_details(self._chosen()[0])

    def _use_settings(self) -> None:
        self._session.use_settings(self._chosen()[0].settings)
        self._session.log("The run's settings are in the panels. Press Load to use them")

    def _ask_to_delete(self) -> None:
        ids = list(self.table.chosen)
        question, action = f"Delete {counted(len(ids), 'run')}?", partial(self._delete, ids)
        self.notice.report(
            question, "This cannot be undone.", tone="warning", action=("Delete", action)
        )
        self.notice.action.setFocus()

    def _delete(self, ids: list[str]) -> None:
        self.notice.hide()
        self.table.setFocus()
        self._disk.run(partial(History().delete, ids), lambda _: None, self.notice.report_error)
        self._reload()

    def _ask_where(self, suffix: str, everything: bool) -> None:
        then = partial(self.export_to, suffix, everything=everything)
        ask_for_path(self, "Export", QFileDialog.FileMode.AnyFile, then, f"numadeck-runs{suffix}")

    def _picture(self) -> QImage:
        chart = self.chart if self.chart.isVisible() else self.comparison
        picture = QImage(chart.size() * _PICTURE_SCALE, QImage.Format.Format_RGB32)
        picture.setDevicePixelRatio(_PICTURE_SCALE)
        picture.fill(theme.current().surface)
        chart.render(picture)
        return picture


def _row(run: Run) -> Row:
    metrics = run.metrics
    return (
        short_name(run.model),
        RUN_NAMES[run.kind],
        formats_label(run.setup.get("quant", "–"), run.settings),
        wording.number_cell(metrics.get("decode_tps")),
        wording.number_cell(metrics.get("prefill_tps")),
        wording.bytes_cell(metrics.get("peak_bytes")),
        wording.number_cell(metrics.get("kl")),
        Figure(run.time_s, time.strftime("%Y-%m-%d %H:%M", time.localtime(run.time_s))),
    )
