"""The files that go with the next message."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path

from msgspec.structs import replace
from PySide6.QtCore import QMimeData, Signal
from PySide6.QtWidgets import QFileDialog, QWidget

from numadeck.errors import NumadeckError, PromptError
from numadeck.protocol.commands import CountText
from numadeck.protocol.events import Counted, Failed
from numadeck.records.conversation import Attachment
from numadeck.text_files import MOST_BYTES
from numadeck_gui.chat.attaching import read_attachment
from numadeck_gui.chat.turn_view import describe_attachment
from numadeck_gui.formatting import joined
from numadeck_gui.link.session import Session
from numadeck_gui.widgets.controls import Button
from numadeck_gui.widgets.dialog import ask_for_path
from numadeck_gui.widgets.layout import clear, frame, grid, row
from numadeck_gui.widgets.text import Line
from numadeck_gui.workbench.disk import Disk

_LONGEST_PASTE = 10_000  # Characters. A text box is slow with more, so they are attached instead.
_MOST_FILES = 12
_COLUMNS = 3


def files_in(data: QMimeData) -> list[str]:
    return [url.toLocalFile() for url in data.urls() if url.isLocalFile()]


class Tray(QWidget):
    changed = Signal()
    failed = Signal(object)

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session, self.disk = session, Disk()
        self.files: list[Attachment] = []
        self._reading: list[str] = []
        self._counting: set[Attachment] = set()
        self._model = session.state.model
        self._grid = grid((), _COLUMNS)
        self._grid.setSpacing(4)
        self._grid.setContentsMargins(0, 0, 0, 0)
        self.setLayout(self._grid)
        self.hide()
        session.changed.connect(self._follow_model)

    @property
    def is_reading(self) -> bool:
        return bool(self._reading)

    @property
    def is_counting(self) -> bool:
        return bool(self._counting)

    def choose(self) -> None:
        ask_for_path(self, "Attach files", QFileDialog.FileMode.ExistingFiles, self.add_file)

    def take(self, data: QMimeData) -> bool:
        """What is dropped or pasted, unless it is text that the message's box can hold."""
        if paths := files_in(data):
            for path in paths:
                self.add_file(path)
        elif len(text := data.text()) > MOST_BYTES:
            cause = f"The text has {len(text):,} characters, and the limit is {MOST_BYTES:,}."
            self.failed.emit(PromptError(cause, "Paste a part of it."))
        elif len(text) <= _LONGEST_PASTE:
            return False
        elif self._has_room():
            self.show_files([*self.files, Attachment("Pasted text", text)])
        return True

    def add_file(self, path: str) -> None:
        if self._has_room():
            self._reading.append(name := Path(path).name)
            read = partial(self._was_read, name)
            self.disk.run(partial(read_attachment, Path(path)), read, read)
            self.show_files(self.files)

    def show_files(self, files: Iterable[Attachment]) -> None:
        self.files = list(files)
        clear(self._grid)
        for at, chip in enumerate([*map(self._chip, self.files), *map(self._chip, self._reading)]):
            self._grid.addWidget(chip, *divmod(at, _COLUMNS))
        for column in range(_COLUMNS):
            self._grid.setColumnStretch(column, 1)
        self.setVisible(bool(self.files or self._reading))
        for file in self.files:
            if file.tokens is None and file not in self._counting and self._session.state.can_chat:
                self._counting.add(file)
                self._session.requests.ask(CountText(file.text), partial(self._counted, file))
        self.changed.emit()

    def _has_room(self) -> bool:
        if is_full := len(self.files) + len(self._reading) >= _MOST_FILES:
            cause = f"A message takes at most {_MOST_FILES} attachments."
            self.failed.emit(PromptError(cause, "Send the others with the next one."))
        return not is_full

    def _chip(self, file: Attachment | str) -> QWidget:
        if isinstance(file, str):
            return frame(row((Line(f"Reading {file}…"), 1), margins=(8, 4, 8, 4)), "inset")
        # The count comes first where a long name leaves no room for both.
        name = file.name if len(file.name) <= 22 else f"{file.name[:12]}…{file.name[-9:]}"
        line = Line()
        whole = joined(describe_attachment(file), file.text[:300])
        line.show_text(
            describe_attachment(replace(file, name=name)),
            "warning" if file.remark else "text",
            whole,
        )
        remove = Button(
            f"Remove {file.name}", partial(self._remove, file), kind="quiet", icon="close"
        )
        return frame(row((line, 1), remove, spacing=2, margins=(8, 1, 2, 1)), "inset")

    def _remove(self, file: Attachment) -> None:
        self.show_files(each for each in self.files if each is not file)

    def _was_read(self, name: str, result: Attachment | NumadeckError) -> None:
        self._reading.remove(name)
        if isinstance(result, NumadeckError):
            self.failed.emit(result)
        self.show_files([*self.files, result] if isinstance(result, Attachment) else self.files)

    def _counted(self, file: Attachment, result: Counted | Failed) -> None:
        self._counting.discard(file)
        if isinstance(result, Counted) and file in self.files:
            counted = replace(file, tokens=result.prompt_tokens)
            self.show_files(counted if each is file else each for each in self.files)

    def _follow_model(self) -> None:
        if (model := self._session.state.model) is not self._model:
            self._model = model
            self.show_files(replace(file, tokens=None) for file in self.files)
