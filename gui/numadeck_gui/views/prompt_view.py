"""What the chat and the other tasks share: a display above a prompt box."""

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QWidget

from numadeck.protocol.events import Failed
from numadeck_gui.link.requests import was_cancelled
from numadeck_gui.link.session import Session
from numadeck_gui.views.composer import Composer
from numadeck_gui.widgets.controls import Button, set_available
from numadeck_gui.widgets.layout import Item, column, row, tab_in_reading_order
from numadeck_gui.widgets.notice import Notice


class PromptView(QWidget):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session
        self.notice = Notice()
        self.composer = Composer("Prompt")
        self.send = Button("Send", self._submit, kind="primary", icon="send")
        self.stop = Button("Stop", self._stop, icon="stop")
        for button in (self.send, self.stop):
            button.setFixedWidth(84)
            button.setObjectName("tall")
        self.composer.submitted.connect(self._submit)

    @property
    def running(self) -> int | None:
        """The number of this view's request."""
        raise NotImplementedError

    def arrange(self, *above: Item, left: Item = 0, right: Item = 0) -> None:
        bottom = Qt.AlignmentFlag.AlignBottom
        prompt = row((self.composer, 1), self.send, self.stop)
        for button in (self.send, self.stop):
            prompt.setAlignment(button, bottom)
        middle = column(*above, self.notice, prompt, spacing=6)
        self.setLayout(row(left, (middle, 1), right, spacing=10, margins=(10, 6, 10, 10)))
        tab_in_reading_order(self)
        self.session.changed.connect(self.refresh)
        self.refresh()

    def has_input(self) -> bool:
        return bool(self.composer.toPlainText().strip())

    def start(self, text: str) -> None:
        """Send the text to the model."""
        raise NotImplementedError

    def refresh(self) -> None:
        self.send.setVisible(self.running is None)
        self.stop.setVisible(self.running is not None)
        set_available(self.send, self.reason_against(), "Enter sends; Shift+Enter breaks a line.")

    def finish(self, failure: Failed | None = None) -> None:
        if failure and not was_cancelled(failure):
            self.notice.report_error(failure)
        self.refresh()

    def reason_against(self) -> str:
        state = self.session.state
        if state.is_loading:
            return "The model is still loading."
        if state.model is None:
            return "Load a model first."
        return (
            "" if state.model.facts.has_tokenizer else "This model has no tokenizer to read text."
        )

    def _submit(self) -> None:
        if not self.has_input() or self.running is not None:
            return
        if reason := self.reason_against():
            self.session.log(reason)
            return
        self.notice.hide()
        self.start(self.composer.toPlainText())
        self.refresh()

    def _stop(self) -> None:
        if self.running is not None:
            self.session.requests.cancel(self.running)
