"""The demo's window: one scene at a time, or all of them in a loop."""

import math
from functools import partial

from PySide6.QtCore import Qt
from PySide6.QtGui import QKeySequence, QShortcut
from PySide6.QtWidgets import QDialog, QLabel, QLayout, QStackedLayout, QWidget

from numadeck.protocol.events import Failed
from numadeck.protocol.runs import describe_machine
from numadeck_gui.demo.pouring import Pouring
from numadeck_gui.demo.race import Race
from numadeck_gui.demo.scene import LIVE, REPLAY, Scene, sized
from numadeck_gui.demo.talking import AtWork, Crowd
from numadeck_gui.formatting import joined
from numadeck_gui.link.session import Session
from numadeck_gui.link.silence import SilenceNotice
from numadeck_gui.link.watch import ActivityWatch
from numadeck_gui.shell import theme
from numadeck_gui.timers import single_shot
from numadeck_gui.widgets.controls import Button, set_available
from numadeck_gui.widgets.layout import STRETCH, column, row
from numadeck_gui.widgets.notice import Notice
from numadeck_gui.widgets.text import Label
from numadeck_gui.workbench.disk import Disk

_ZOOMS = (0.7, 0.85, 1.0, 1.2, 1.45, 1.75, 2.1, 2.5)
_PAUSE_MS = 4000  # For reading the end of a scene.


class Demo(QDialog):
    def __init__(self, parent: QWidget, session: Session, watch: ActivityWatch, disk: Disk) -> None:
        super().__init__(parent, Qt.WindowType.Window)
        self.setWindowTitle("numadeck demo")
        self._session = session
        self._zoom = _ZOOMS.index(1.0 if self.screen().size().height() < 1000 else 1.45)
        self.pouring, self.at_work = Pouring(session), AtWork(session, watch)
        self.crowd, self.race = Crowd(session), Race(session, disk)
        self.scenes: tuple[Scene, ...] = self.pouring, self.at_work, self.crowd, self.race
        self.scene: Scene = self.race
        self.pause = single_shot(self, _PAUSE_MS, self._play_next)
        self.title, self.machine = Label(wrap=True), Label(tone="muted", wrap=True)
        self.badge, self.live_badge = Label(REPLAY, tone="warning"), Label(LIVE, tone="good")
        self.caption = Label(tone="muted", wrap=True)
        self.notice, self._logo, self._pages = Notice(), QLabel(), QStackedLayout()
        heading = row(
            self._logo,
            (column(self.title, self.machine, spacing=0), 1),
            self.badge,
            self.live_badge,
            spacing=16,
        )
        parts = heading, SilenceNotice(session), self.notice, (self._pages, 1), self.caption
        self.setLayout(column(*parts, self._build_controls(), spacing=12, margins=(28, 20, 28, 16)))
        for scene in self.scenes:
            self._pages.addWidget(scene)
            scene.changed.connect(self._refresh)
            scene.ended.connect(self._go_on)
            scene.failed.connect(self.notice.report)
            scene.warned.connect(partial(self.notice.report, tone="warning"))
        self.race.prompt.returnPressed.connect(self.start.click)
        for keys, step in (("Ctrl++", 1), ("Ctrl+=", 1), ("Ctrl+-", -1)):
            QShortcut(QKeySequence(keys), self).activated.connect(partial(self.zoom, step))
        for at, tab in enumerate(self.tabs.values(), 1):
            QShortcut(QKeySequence(f"Ctrl+{at}"), self).activated.connect(tab.click)
        QShortcut(QKeySequence("F5"), self).activated.connect(self._again)
        for signal in (session.changed, session.requests.work_changed):
            signal.connect(self._refresh)
        session.failed.connect(self._report)
        self.show_scene(self.race)
        self.zoom(0)

    def present(self, *, looping: bool = False) -> None:
        self.resize(self.screen().size())  # For a display without a window manager.
        self.showFullScreen()
        self.activateWindow()
        self._refresh()
        self.start.setFocus()
        if looping:
            self.loop.click()

    def reject(self) -> None:
        self._halt()
        super().reject()

    def show_scene(self, scene: Scene) -> None:
        self.scene = scene
        self._pages.setCurrentWidget(scene)
        self._refresh()

    def zoom(self, steps: int) -> None:
        self._zoom = min(max(self._zoom + steps, 0), len(_ZOOMS) - 1)
        zoom = math.sqrt(_ZOOMS[self._zoom])  # The scenes get most of the growth.
        self._logo.setPixmap(theme.logo().pixmap(round(52 * zoom)))
        self.title.setFont(sized("title", 30 * zoom))
        for badge in (self.badge, self.live_badge):
            badge.setFont(sized("heading", 24 * zoom))
        for label in (self.machine, self.caption):
            label.setFont(sized("body", 15 * zoom))
        for scene in self.scenes:
            scene.set_zoom(_ZOOMS[self._zoom])

    def _build_controls(self) -> QLayout:
        self.tabs = {
            scene: Button(scene.name, partial(self._choose, scene)) for scene in self.scenes
        }
        self.start = Button("Play", self._start_or_stop, kind="primary", icon="load")
        self.loop = Button("Loop", self._switch_loop)
        set_available(self.loop, "", "Play all the scenes in turn, unattended")
        for button in (*self.tabs.values(), self.loop):
            button.setCheckable(True)
        zooms = [Button(sign, partial(self.zoom, step)) for sign, step in (("−", -1), ("+", 1))]
        for button, name in zip(zooms, ("Zoom out (Ctrl+-)", "Zoom in (Ctrl++)"), strict=True):
            button.setAccessibleName(name)
            set_available(button, "", name)
        leave = Button("Leave", self.reject)
        return row(
            *self.tabs.values(), 12, self.start, self.loop, STRETCH, *zooms, leave, spacing=6
        )

    def _halt(self) -> None:
        self.loop.setChecked(False)
        self.pause.stop()
        self.scene.stop()

    def _choose(self, scene: Scene) -> None:
        if scene is not self.scene:
            self._halt()
        self.show_scene(scene)

    def _start_or_stop(self) -> None:
        if self.scene.is_playing:
            self._halt()
        else:
            self.notice.hide()
            self.scene.play()

    def _again(self) -> None:
        if self.scene is self.race:
            self.race.replay.click()
        elif not self.scene.is_playing:
            self.start.click()

    def _switch_loop(self) -> None:
        self.pause.stop()
        if self.loop.isChecked() and not self.scene.is_playing:
            self._play_next()

    def _go_on(self) -> None:
        if self.loop.isChecked():
            self.pause.start()

    def _play_next(self) -> None:
        """Nobody is there to press a button, so whatever is in the way gets another try."""
        session = self._session
        if session.state.ended:
            session.start_engine()
        if session.state.refusal:
            session.retry()
        if session.obstacle_to_work or session.state.is_planning or self.scene.is_playing:
            self.pause.start()
            return
        self.notice.hide()
        self.show_scene(self.scenes[(self.scenes.index(self.scene) + 1) % len(self.scenes)])
        self.scene.play_unattended()

    def _report(self, failure: Failed) -> None:
        if self.isVisible():
            self.notice.report_error(failure)

    def _refresh(self) -> None:
        scene, session = self.scene, self._session
        self.title.setText(scene.subject)
        if topology := session.state.topology:
            self.machine.setText(joined("numadeck", describe_machine(topology)))
        obstacle = "" if scene.is_playing else session.obstacle_to_work
        self.caption.setText(obstacle if obstacle and not scene.badge else scene.caption)
        self.badge.setVisible(scene.badge == REPLAY)
        self.live_badge.setVisible(scene.badge == LIVE)
        set_available(self.start, obstacle)
        self.start.relabel(*(("Stop", "stop") if scene.is_playing else ("Play", "load")))
        for each, tab in self.tabs.items():
            tab.setChecked(each is scene)
