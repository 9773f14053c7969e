"""Run by an installed copy's own Python: Load, Send, and print the reply."""

import json

from PySide6.QtTest import QTest
from PySide6.QtWidgets import QApplication

import numadeck
from numadeck_gui.shell.window import open_window


def settle():
    while not session.state.machine or session.state.is_planning or session.requests.work:
        assert not session.state.ended, session.state.ended
        QTest.qWait(50)


application = QApplication([])
window = open_window()
session, chat = window.session, window.tasks.chat
settle()
window.toolbar.load.click()
settle()
chat.sampling.fields["temperature"].control.setValue(0)
chat.composer.setPlainText("What is the capital of France?")
chat.send.click()
settle()
facts = {
    "reply": chat.turns[-1].reply.text,
    "package": numadeck.__file__,
    "platform": application.platformName(),
    "has_icon": not window.windowIcon().pixmap(32).isNull(),
}
window.close()
session.requests.worker.wait()
print(json.dumps(facts))
