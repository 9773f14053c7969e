"""The race: each entrant's reply is recorded alone, and then all are replayed side by side."""

import time
from functools import partial

from PySide6.QtCore import QTimer
from PySide6.QtGui import QShowEvent
from PySide6.QtWidgets import QLineEdit, QMenu, QSizePolicy

from numadeck.protocol import commands, events
from numadeck.protocol.events import Event
from numadeck.protocol.race_report import Entrant
from numadeck.records.profiles import Profile, ProfileEntry, list_profiles
from numadeck_gui.demo.entrants import MOST_LANES, Group, groups
from numadeck_gui.demo.lane_card import LaneCard
from numadeck_gui.demo.scene import FRAME_MS, LIVE, REPLAY, Scene
from numadeck_gui.formatting import short_name
from numadeck_gui.link.session import Session
from numadeck_gui.model.prompts import PROMPTS
from numadeck_gui.widgets.controls import Button, Choice, Option, set_available
from numadeck_gui.widgets.layout import clear, column, row
from numadeck_gui.workbench.disk import Disk

_PACES = (Option(1, "Real time"), Option(2, "2× slower"), Option(4, "4× slower"))
_LINE_UP = 3
_WHY_NOT = {"Placements": "needs several nodes", "Saved profiles": "save two first"}


class Race(Scene):
    name = "Race"

    def __init__(self, session: Session, disk: Disk) -> None:
        super().__init__(session)
        self._disk = disk
        self.cards: dict[str, LaneCard] = {}
        self._entrants: Group = {}  # Whom the cards stand for.
        self._profiles: list[Profile] = []
        self._names = list(self._groups()["Formats"])[:_LINE_UP]
        self._recording: LaneCard | None = None
        self._started, self._zoom = 0.0, 1.0
        self.timer = QTimer(self, interval=FRAME_MS)
        self.timer.timeout.connect(self._advance)
        self.prompt = QLineEdit(PROMPTS[0])
        self.prompt.setAccessibleName("Prompt")
        self.line_up = Choice()
        self.line_up.setAccessibleName("Line-up")
        self.line_up.edited.connect(
            lambda group: self.enter(list(self._groups()[group])[:_LINE_UP])
        )
        self.entrants = Button("Entrants", icon="chevron-down")
        self.menu = QMenu(self.entrants)
        self.menu.aboutToShow.connect(self._fill_menu)
        self.entrants.setMenu(self.menu)
        self.replay, self.pace = Button("Replay", self._replay), Choice(_PACES)
        self.pace.setAccessibleName("Pace of the replay")
        self.pace.edited.connect(self.replay.click)
        self.pace.setSizePolicy(QSizePolicy.Policy.Fixed, QSizePolicy.Policy.Fixed)
        self._lanes = row(spacing=14)
        controls = (self.prompt, 4), (self.line_up, 1), self.entrants, 10, self.replay, self.pace
        self.setLayout(column((self._lanes, 1), row(*controls), spacing=12))
        session.changed.connect(self._follow_settings)
        session.moved.connect(self._clear_lanes)
        session.measured.connect(self._show_speed)
        self.changed.connect(self._refresh)
        self._follow_settings()

    @property
    def subject(self) -> str:
        models = dict.fromkeys(short_name(each.model) for each in self._entrants.values())
        return " against ".join(models) or super().subject

    def showEvent(self, event: QShowEvent) -> None:
        self._disk.run(
            list_profiles, self._use_profiles, lambda error: self.warned.emit(str(error))
        )

    def enter(self, names: list[str]) -> None:
        self._names = names[-MOST_LANES:]
        self._follow_settings()

    def play(self) -> None:
        self._clear_lanes()
        for card in self.cards.values():
            card.show_status("Waiting")
        entrants = tuple(Entrant(name, settings) for name, settings in self._entrants.items())
        command = commands.RecordRace(entrants, self.prompt.text().strip() or PROMPTS[0])
        self.is_playing = True
        self.send(command, "Recording the race", self._follow, self._recorded)
        self.say("Recording. Each entrant has the machine to itself.", LIVE)

    def play_unattended(self) -> None:
        """Recording again would fill the history, round after round."""
        (self._replay if self._has_lanes() else self.play)()

    def stop(self) -> None:
        super().stop()
        self.timer.stop()
        self.finish()

    def set_zoom(self, zoom: float) -> None:
        self._zoom = zoom
        for card in self.cards.values():
            card.set_zoom(zoom)

    def _groups(self) -> dict[str, Group]:
        return groups(self.session.state, self._profiles)

    def _use_profiles(self, entries: list[ProfileEntry]) -> None:
        self._profiles = [entry.profile for entry in entries if entry.profile]
        self._follow_settings()

    def _fill_menu(self) -> None:
        self.menu.clear()
        for group in filter(None, self._groups().values()):
            self.menu.addSeparator()
            for name in group:
                action = self.menu.addAction(name.replace("&", "&&"), partial(self._toggle, name))
                action.setCheckable(True)
                action.setChecked(name in self._entrants)

    def _toggle(self, name: str) -> None:
        others = [each for each in self._entrants if each != name]
        self.enter(others if name in self._entrants and others else [*others, name])

    def _follow_settings(self) -> None:
        """A recording is never shown under other settings' names."""
        known, chosen = self._groups(), self.line_up.currentIndex()
        self.line_up.set_options(
            Option(name, name, "" if len(group) > 1 else _WHY_NOT[name])
            for name, group in known.items()
        )
        self.line_up.setCurrentIndex(max(chosen, 0))
        everyone = {name: own for group in known.values() for name, own in group.items()}
        entrants = {name: everyone[name] for name in self._names if name in everyone}
        if entrants != self._entrants and self._number is None:
            self._entrants = entrants
            self._clear_lanes()

    def _clear_lanes(self) -> None:
        if self.timer.isActive():
            self.stop()
        clear(self._lanes)
        self._recording, models = None, {each.model for each in self._entrants.values()}
        self.cards = {
            name: LaneCard(name, short_name(own.model) if len(models) > 1 else "")
            for name, own in self._entrants.items()
        }
        for card in self.cards.values():
            self._lanes.addWidget(card, 1)
        self.set_zoom(self._zoom)
        self.say("Play unloads the model, then loads each entrant in turn and records its reply.")

    def _has_lanes(self) -> bool:
        return self._number is None and any(card.lane for card in self.cards.values())

    def _refresh(self) -> None:
        set_available(self.replay, "" if self._has_lanes() else "Nothing is recorded yet.", "F5")
        for control in (self.prompt, self.line_up, self.entrants):
            control.setEnabled(self._number is None)

    def _show_speed(self) -> None:
        sample = self.session.state.telemetry.latest
        if self._recording and self._recording.tokens and sample and sample.decode_tps:
            self._recording.show_speed(sample.decode_tps)

    def _follow(self, event: Event) -> None:
        match event:
            case events.LaneStarted():
                self._recording = self.cards[event.name]
                self._recording.show_status("Loading…")
            case events.Text() if self._recording:
                self._recording.stream(event.text, event.tokens)
            case events.LaneRecorded():
                self.cards[event.lane.name].keep(event.lane)
                self._recording = None
            case events.Progress() if self._recording and event.unit == "bytes" and event.total:
                self._recording.show_status(f"{event.stage}: {event.done / event.total:.0%}")
            case events.Warned():
                self.warned.emit(event.text)

    def _recorded(self, result: object) -> None:
        self._recording = None
        for card in self.cards.values():
            card.show_status("Recorded" if card.lane else "Not recorded")
        if self.is_playing and self._has_lanes():
            self._replay()
        else:
            self.say("The recording was stopped.")
            self.finish()

    def _replay(self) -> None:
        lanes = [card.lane for card in self.cards.values() if card.lane]
        lanes.sort(key=lambda lane: lane.stats.decode_tps)
        for card in self.cards.values():
            card.slowest, card.is_fastest = lanes[0], card.lane is lanes[-1] and len(lanes) > 1
            card.rewind(max(lane.moments[-1].tokens for lane in lanes))
        shown = "in real time" if self.pace.value == 1 else self.pace.currentText()
        self.is_playing, self._started = True, time.monotonic()
        self.timer.start()
        self.say(
            f"A replay. The replies were recorded one at a time and are shown together, {shown}.",
            REPLAY,
        )

    def _advance(self) -> None:
        time_s = (time.monotonic() - self._started) / self.pace.value
        finished = [card.play_to(time_s) for card in self.cards.values()]
        if all(finished):
            self.stop()
