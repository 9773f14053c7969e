"""System settings that cost speed, each with its command. Nothing here runs a command."""

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QWidget

from numadeck.protocol.reports import Advice
from numadeck_gui.widgets.controls import copy_button
from numadeck_gui.widgets.layout import clear, column, frame, row
from numadeck_gui.widgets.text import Label, text_width


class AdviceList(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self.advice: tuple[Advice, ...] | None = None
        self._list = column(spacing=6)
        self.setLayout(self._list)

    def show_advice(self, advice: tuple[Advice, ...]) -> None:
        if advice == self.advice:
            return
        self.advice = advice
        clear(self._list)
        for each in advice:
            self._list.addWidget(_card(each))
        if not advice:
            text = "No system setting was seen to cost speed."
            self._list.addWidget(Label(text, tone="muted", wrap=True))


def _card(advice: Advice) -> QWidget:
    finding = Label(advice.finding, "strong", "warning", wrap=True)
    remedy = Label(advice.remedy, "small", "muted", wrap=True)
    heading = row((finding, 1))
    body = column(heading, remedy, spacing=4, margins=(11, 8, 8, 9))
    if advice.command:
        # Invisible word joiners keep a path on one line, so only the button may copy the command.
        command = Label(advice.command.replace("/", "/\u2060"), "code", wrap=True)
        command.setMinimumWidth(max(text_width(word, "code") for word in advice.command.split()))
        command.setTextInteractionFlags(Qt.TextInteractionFlag.NoTextInteraction)
        body.addWidget(command)
        heading.addWidget(copy_button(lambda: advice.command, "Copy the command", kind="icon"))
    return frame(body, "inset")
