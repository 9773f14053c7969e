"""A failure or warning, shown where it happened."""

from collections.abc import Callable
from typing import Literal

from PySide6.QtWidgets import QFrame

from numadeck.errors import NumadeckError
from numadeck.protocol.events import Failed
from numadeck_gui.widgets.controls import Button
from numadeck_gui.widgets.layout import column, row
from numadeck_gui.widgets.text import Label, set_style_property, tip

_MOST_LINES = 4
_MOST_CHARACTERS = 420


class Notice(QFrame):
    """Cause and remedy, with an optional way out. Hidden while there is nothing to say."""

    def __init__(self) -> None:
        super().__init__()
        self.setObjectName("notice")
        self.cause = Label(style="strong", wrap=True)
        self.remedy = Label(wrap=True)
        self._act: Callable[[], object] = self.hide
        self.action = Button("", lambda: self._act(), kind="primary")
        self._close = Button("Dismiss", self.hide, kind="icon", icon="close")
        words = column(self.cause, self.remedy, spacing=2)
        self.setLayout(row((words, 1), self.action, self._close, margins=(11, 7, 8, 7)))
        self.hide()

    def report(
        self,
        cause: str,
        remedy: str = "",
        *,
        tone: Literal["bad", "warning"] = "bad",
        action: tuple[str, Callable[[], object]] | None = None,
        closable: bool = True,
    ) -> None:
        self._close.setVisible(closable)
        set_style_property(self, "tone", tone)
        self.cause.setText(_shortened(cause))
        self.remedy.setText(_shortened(remedy))
        self.remedy.setVisible(bool(remedy))
        self.setToolTip(tip(f"{cause}\n{remedy}".strip()[:4000]))
        self.action.setVisible(action is not None)
        if action:
            self.action.setText(action[0])
            self.action.setAccessibleName(action[0])
            self._act = action[1]
        self.show()

    def report_error(self, error: NumadeckError | Failed) -> None:
        self.report(error.cause, error.remedy)


def _shortened(text: str) -> str:
    short = "\n".join(text.splitlines()[:_MOST_LINES])[:_MOST_CHARACTERS]
    return text if short == text.rstrip("\n") else f"{short}… (the Log has the rest)"
