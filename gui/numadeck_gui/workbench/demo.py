"""Demo mode: record one reply in each format, then replay them side by side."""

import math
import time
from functools import partial

from PySide6.QtCore import Qt, QTimer
from PySide6.QtGui import QKeySequence, QShortcut
from PySide6.QtWidgets import QCheckBox, QDialog, QLabel, QLineEdit, QSizePolicy, QWidget

from numadeck.protocol import commands, events
from numadeck.protocol.events import Event, Failed
from numadeck.protocol.runs import describe_machine
from numadeck.settings import Quant
from numadeck_gui.formatting import joined, short_name
from numadeck_gui.link.requests import was_cancelled
from numadeck_gui.link.session import Session
from numadeck_gui.link.silence import SilenceNotice
from numadeck_gui.shell import theme
from numadeck_gui.widgets.controls import Button, Choice, Option, set_available
from numadeck_gui.widgets.layout import clear, column, row
from numadeck_gui.widgets.notice import Notice
from numadeck_gui.widgets.text import Label
from numadeck_gui.workbench.lane_card import LaneCard, sized

_FORMATS: dict[Quant, bool] = {"fp32": False, "bf16": True, "q8_0": True, "q4_0": True}
_PACES = (Option(1, "Real time"), Option(2, "2× slower"), Option(4, "4× slower"))
_PROMPT = "Tell a short story about a lighthouse keeper who finds a message in a bottle."
_ZOOMS = (0.7, 0.85, 1.0, 1.2, 1.45, 1.75, 2.1, 2.5)
_FRAME_MS = 25


class Demo(QDialog):
    def __init__(self, parent: QWidget, session: Session) -> None:
        super().__init__(parent, Qt.WindowType.Window)
        self.setWindowTitle("numadeck demo")
        self._session = session
        self.cards: dict[str, LaneCard] = {}
        self._number: int | None = None
        self._started = 0.0
        self._model = session.state.settings.model
        self._zoom = _ZOOMS.index(1.0 if self.screen().size().height() < 1000 else 1.45)
        self.timer = QTimer(self, interval=_FRAME_MS)
        self.timer.timeout.connect(self._play)
        self.title, self.machine = Label(wrap=True), Label(tone="muted", wrap=True)
        self.badge, self.caption = Label("Replay", tone="warning"), Label(tone="muted", wrap=True)
        self.notice, self._logo, self._lanes = Notice(), QLabel(), row(spacing=14)
        heading = row(
            self._logo, (column(self.title, self.machine, spacing=0), 1), self.badge, spacing=16
        )
        notices = SilenceNotice(session), self.notice
        parts = heading, *notices, (self._lanes, 1), self.caption, self._build_controls()
        self.setLayout(column(*parts, spacing=14, margins=(28, 22, 28, 18)))
        for keys, step in (("Ctrl++", 1), ("Ctrl+=", 1), ("Ctrl+-", -1)):
            QShortcut(QKeySequence(keys), self).activated.connect(partial(self.zoom, step))
        QShortcut(QKeySequence("F5"), self).activated.connect(self.replay.click)
        for signal in (session.changed, session.requests.work_changed):
            signal.connect(self._follow_model)
        session.moved.connect(self._clear_lanes)
        self._clear_lanes()

    def present(self) -> None:
        self.resize(self.screen().size())  # For a display without a window manager.
        self.showFullScreen()
        self.activateWindow()
        self._refresh()
        self.start.setFocus()

    def reject(self) -> None:
        self.timer.stop()
        if self._number is not None:
            self._session.requests.cancel(self._number)
        super().reject()

    def zoom(self, steps: int) -> None:
        self._zoom = min(max(self._zoom + steps, 0), len(_ZOOMS) - 1)
        zoom = math.sqrt(_ZOOMS[self._zoom])  # The lanes get most of the growth.
        self._logo.setPixmap(theme.logo().pixmap(round(52 * zoom)))
        self.title.setFont(sized("title", 30 * zoom))
        self.badge.setFont(sized("heading", 24 * zoom))
        for label in (self.machine, self.caption):
            label.setFont(sized("body", 15 * zoom))
        for card in self.cards.values():
            card.set_zoom(_ZOOMS[self._zoom])

    def _build_controls(self) -> QWidget:
        self.prompt = QLineEdit(_PROMPT)
        self.prompt.setAccessibleName("Prompt")
        self.formats = {quant: QCheckBox(quant) for quant in _FORMATS}
        for quant, box in self.formats.items():
            box.setChecked(_FORMATS[quant])
            box.toggled.connect(self._clear_lanes)
        self.start = Button("Race", self._start_or_stop, kind="primary", icon="load")
        self.prompt.returnPressed.connect(self.start.click)
        self.replay = Button("Replay", self._replay)
        self.pace = Choice(_PACES)
        self.pace.setAccessibleName("Pace of the replay")
        self.pace.edited.connect(self.replay.click)
        zooms = [Button(sign, partial(self.zoom, step)) for sign, step in (("−", -1), ("+", 1))]
        for button, name in zip(zooms, ("Zoom out (Ctrl+-)", "Zoom in (Ctrl++)"), strict=True):
            button.setAccessibleName(name)
            set_available(button, "", name)
        controls = QWidget()
        race = row((self.prompt, 1), 4, *self.formats.values(), 4, self.start, spacing=10)
        self.pace.setSizePolicy(QSizePolicy.Policy.Fixed, QSizePolicy.Policy.Fixed)
        view = row(self.replay, self.pace, *zooms, Button("Leave", self.reject))
        controls.setLayout(row((race, 1), 12, view))
        return controls

    def _chosen_formats(self) -> tuple[Quant, ...]:
        return tuple(quant for quant, box in self.formats.items() if box.isChecked())

    def _clear_lanes(self) -> None:
        self.timer.stop()
        clear(self._lanes)
        self.cards = {quant: LaneCard(quant) for quant in self._chosen_formats()}
        for card in self.cards.values():
            self._lanes.addWidget(card, 1)
        self.badge.hide()
        self.caption.setText(
            "Race unloads the model, then loads each format in turn and records its reply."
        )
        self.zoom(0)
        self._refresh()

    def _follow_model(self) -> None:
        """A recording is never shown under another model's name."""
        model = self._session.state.settings.model
        if model != self._model and self._number is None:
            self._model = model
            self._clear_lanes()
        self._refresh()

    def _refresh(self) -> None:
        state, is_recording = self._session.state, self._number is not None
        self.title.setText(short_name(self._model))
        if topology := state.topology:
            self.machine.setText(joined("numadeck", describe_machine(topology)))
        reason = self._session.obstacle_to_work or ("" if self.cards else "Choose a format.")
        set_available(self.start, "" if is_recording else reason)
        self.start.relabel(*(("Stop", "stop") if is_recording else ("Race", "load")))
        has_lanes = any(card.lane for card in self.cards.values()) and not is_recording
        set_available(self.replay, "" if has_lanes else "Nothing is recorded yet.", "F5")
        for control in (self.prompt, *self.formats.values()):
            control.setEnabled(not is_recording)

    def _start_or_stop(self) -> None:
        session, settings = self._session, self._session.state.settings
        if self._number is not None:
            session.requests.cancel(self._number)
            return
        self.notice.hide()
        self._clear_lanes()
        self.caption.setText("Recording. Each format has the machine to itself.")
        for card in self.cards.values():
            card.show_status("Waiting")
        self._number = session.send(
            commands.RecordRace(
                settings, self.prompt.text().strip() or _PROMPT, self._chosen_formats()
            ),
            self._finish,
            title="Recording the race",
            on_event=self._follow,
            on_failure=self._finish,
        )
        self._refresh()
        self.start.setFocus()

    def _follow(self, event: Event) -> None:
        match event:
            case events.LoadStarted():
                self.cards[event.preview.settings.quant].show_status("Loading and recording…")
            case events.LaneRecorded():
                self.cards[event.lane.quant].lane = event.lane
                self.cards[event.lane.quant].show_status("Recorded")
            case events.Progress() if event.unit == "bytes" and event.total:
                self.caption.setText(f"{event.stage}: {event.done / event.total:.0%}")
            case events.Progress():
                self.caption.setText(f"{event.stage}…")
            case events.Warned():
                self.notice.report(event.text, tone="warning")

    def _finish(self, result: events.RaceRecorded | Failed) -> None:
        self._number = None
        if isinstance(result, Failed) and not was_cancelled(result):
            self.notice.report(result.cause, result.remedy)
        for card in self.cards.values():
            card.show_status("Recorded" if card.lane else "Not recorded")
        self.caption.setText("The recording was stopped.")
        self._refresh()
        if self.isVisible():
            self.replay.click()

    def _replay(self) -> None:
        lanes = [card.lane for card in self.cards.values() if card.lane]
        lanes.sort(key=lambda lane: lane.stats.decode_tps)
        for card in self.cards.values():
            card.slowest, card.is_fastest = lanes[0], card.lane is lanes[-1] and len(lanes) > 1
            card.rewind(max(lane.moments[-1].tokens for lane in lanes))
        pace = _PACES[self.pace.currentIndex()]
        shown = "in real time" if pace.value == 1 else pace.text
        self.caption.setText(
            f"A replay. The formats were recorded one at a time and are shown together, {shown}."
        )
        self.badge.show()
        self._started = time.monotonic()
        self.timer.start()

    def _play(self) -> None:
        time_s = (time.monotonic() - self._started) / _PACES[self.pace.currentIndex()].value
        finished = [card.play_to(time_s) for card in self.cards.values()]
        if all(finished):
            self.timer.stop()
