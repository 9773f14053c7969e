"""The workbench's tabs, menu and actions, each built when it is first wanted."""

from collections.abc import Callable
from functools import cached_property, partial

from PySide6.QtGui import QShowEvent
from PySide6.QtWidgets import QSizePolicy, QTabWidget, QWidget

from numadeck.protocol import events
from numadeck.protocol.runs import Run
from numadeck.records.history import History
from numadeck.settings import Settings
from numadeck_gui.demo.stage import Demo
from numadeck_gui.link.session import Session
from numadeck_gui.link.watch import ActivityWatch
from numadeck_gui.widgets.controls import Button, set_available
from numadeck_gui.widgets.layout import column, frame, row, tab_in_reading_order
from numadeck_gui.workbench.bench import BenchButton, BenchOptions
from numadeck_gui.workbench.disk import Disk
from numadeck_gui.workbench.history_view import HistoryView
from numadeck_gui.workbench.profiles import ProfileMenu
from numadeck_gui.workbench.quality_view import QualityView
from numadeck_gui.workbench.sweep_view import SweepView
from numadeck_gui.workbench.trace_view import TraceView
from numadeck_gui.workbench.tune_view import TuneView


class LazyTab(QWidget):
    def __init__(self, build: Callable[[], QWidget]) -> None:
        super().__init__()
        self._build = build
        self.is_built = False
        self._layout = column()
        self.setLayout(self._layout)
        # Its view is large, and must not squeeze the dashboard that other tabs show.
        self.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Ignored)

    def showEvent(self, event: QShowEvent) -> None:
        if not self.is_built:
            self.is_built, view = True, self._build()
            self._layout.addWidget(view)
            view.show()
            self._layout.activate()
            tab_in_reading_order(self)


class Workbench:
    def __init__(
        self,
        session: Session,
        watch: ActivityWatch,
        window: QWidget,
        tabs: QTabWidget,
        profile_button: Button,
        room_button: Button,
    ) -> None:
        self._session, self._window, self._tabs = session, window, tabs
        self._watch, self.disk = watch, Disk()
        self.pages = {
            "Trace": LazyTab(lambda: self.trace),
            "Sweep": LazyTab(lambda: self.sweep),
            "Tune": LazyTab(lambda: self.tune),
            "Quality": LazyTab(lambda: self.quality),
            "History": LazyTab(lambda: self.history),
        }
        self.profiles = ProfileMenu(window, session, self.disk)
        profile_button.setMenu(self.profiles)
        self.bench = BenchButton(session)
        self.open_options = Button("⋯", lambda: self.bench_options.present(), kind="link")
        set_available(self.open_options, "", "What Bench measures")
        self.open_options.setAccessibleName("Bench options")
        self.open_demo = Button("Demo", lambda: self.demo.present(), kind="link")
        set_available(self.open_demo, "", "Races and live scenes, full screen (F5)")
        corner = room_button, 6, self.bench, self.open_options, 6, self.open_demo
        tabs.setCornerWidget(frame(row(*corner, spacing=2, margins=(0, 6, 10, 5))))
        self.shortcuts: dict[str, Callable[[], object]] = {
            "Ctrl+B": self.bench.click,
            "Ctrl+S": lambda: self.profiles.dialog.ask_for_name(),
            "Ctrl+P": lambda: self.profiles.dialog.browse(),
            "F5": self.open_demo.click,
        }
        session.requests.noticed.connect(self._notice)

    @cached_property
    def bench_options(self) -> BenchOptions:
        return BenchOptions(self._window, self._session, self.bench)

    @cached_property
    def trace(self) -> TraceView:
        return TraceView(self._session, self.disk)

    @cached_property
    def sweep(self) -> SweepView:
        return SweepView(self._session)

    @cached_property
    def tune(self) -> TuneView:
        return TuneView(self._session, self._apply)

    @cached_property
    def quality(self) -> QualityView:
        return QualityView(self._session, self.disk)

    @cached_property
    def history(self) -> HistoryView:
        return HistoryView(self._session, self.disk, self._open_details)

    @cached_property
    def demo(self) -> Demo:
        return Demo(self._window, self._session, self._watch, self.disk)

    def _apply(self, settings: Settings) -> None:
        self._session.load_tuned(settings)
        self._tabs.setCurrentIndex(0)

    def _open_details(self, run: Run) -> None:
        if run.tune:
            self._tabs.setCurrentWidget(self.pages["Tune"])
            self.tune.open_report(run.tune)
        elif run.sweep:
            self._tabs.setCurrentWidget(self.pages["Sweep"])
            self.sweep.open_report(run.sweep)

    def _notice(self, event: events.Event) -> None:
        if isinstance(event, events.RunRecorded):
            if self._session.state.remote:  # The engine saved it only on its own machine.
                save = partial(History().save, event.run)
                self.disk.run(save, lambda _: None, lambda error: self._session.warn(str(error)))
            if self.pages["History"].is_built:
                self.history.note_new_run()
