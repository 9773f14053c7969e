"""What the stage asks of a scene, and what scenes share."""

from collections.abc import Callable
from typing import Any

from PySide6.QtCore import Qt, Signal
from PySide6.QtGui import QFont, QTextCursor
from PySide6.QtWidgets import QPlainTextEdit, QWidget

from numadeck.protocol.commands import Command
from numadeck.protocol.events import Event, Failed
from numadeck_gui.formatting import short_name
from numadeck_gui.link.requests import was_cancelled
from numadeck_gui.link.session import Session
from numadeck_gui.shell import theme
from numadeck_gui.shell.theme import TextStyle

LIVE, REPLAY = "Live", "Replay"
FRAME_MS = 33


def sized(style: TextStyle, pixels: float) -> QFont:
    font = QFont(theme.font(style))
    font.setPixelSize(max(round(pixels), 1))
    return font


class FlowingText(QPlainTextEdit):
    def __init__(self, name: str) -> None:
        super().__init__(readOnly=True, tabChangesFocus=True, undoRedoEnabled=False)
        self.setObjectName("page")
        self.setVerticalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.setAccessibleName(name)

    def extend(self, text: str) -> None:
        self.moveCursor(QTextCursor.MoveOperation.End)
        self.insertPlainText(text)
        self.ensureCursorVisible()


class Scene(QWidget):
    changed = Signal()  # Its words, or whether it plays.
    ended = Signal()
    failed = Signal(str, str)
    warned = Signal(str)

    name = ""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session
        self.caption = self.badge = ""
        self.is_playing = False
        self._number: int | None = None

    @property
    def subject(self) -> str:
        return short_name(self.session.state.settings.model)

    def play(self) -> None:
        """Ends, sooner or later, in `finish`."""
        raise NotImplementedError

    def play_unattended(self) -> None:
        self.play()

    def set_zoom(self, zoom: float) -> None:
        raise NotImplementedError

    def stop(self) -> None:
        if self._number is not None:
            self.session.requests.cancel(self._number)

    def say(self, caption: str, badge: str = "") -> None:
        self.caption, self.badge = caption, badge
        self.changed.emit()

    def finish(self) -> None:
        was_playing, self.is_playing = self.is_playing, False
        self.say(self.caption, "" if self.badge == LIVE else self.badge)
        if was_playing:
            self.ended.emit()

    def send(
        self,
        command: Command,
        title: str,
        on_event: Callable[[Event], None],
        on_end: Callable[[Any], None],
    ) -> None:
        """`on_end` gets the result or the failure."""

        def end(result: object) -> None:
            self._number = None
            if isinstance(result, Failed) and not was_cancelled(result):
                self.failed.emit(result.cause, result.remedy)
            on_end(result)

        self._number = self.session.send(
            command, end, title=title, on_event=on_event, on_failure=end
        )
