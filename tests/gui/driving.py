"""Operates the window as a user does."""

import contextlib
import subprocess
import sys

from PySide6.QtCore import Qt

from numadeck_gui.link.loading_first import LoadingFirst
from numadeck_gui.widgets.notice import Notice

PATIENCE_MS = 300_000


@contextlib.contextmanager
def window_process(*arguments):
    """The real `numadeck gui`."""
    with subprocess.Popen([sys.executable, "-m", "numadeck", "gui", *arguments]) as window:
        try:
            yield window
        finally:
            window.kill()


class Driver:
    def __init__(self, window, qtbot):
        self.window, self.qtbot = window, qtbot
        self.session, self.state = window.session, window.session.state

    def until(self, condition):
        self.qtbot.waitUntil(lambda: bool(condition()), timeout=PATIENCE_MS)

    def settle(self):
        def is_idle():
            is_known = self.state.machine or self.state.ended
            is_busy = self.session.requests.work or self.window.workbench.disk.pending
            is_busy = is_busy or any(
                each.is_waiting for each in self.session.findChildren(LoadingFirst)
            )
            return is_known and not self.state.is_planning and not is_busy and not chat_is_busy()

        def chat_is_busy():
            chat = self.window.tasks.chat
            waits = chat.archive.disk.pending, chat.tray.disk.pending, chat.tray.is_counting
            return any(waits) or chat.transcript.is_drawing

        self.until(is_idle)

    def click(self, button):
        assert button.isVisible()
        assert button.isEnabled(), button.toolTip()
        self.qtbot.mouseClick(button, Qt.MouseButton.LeftButton)
        self.settle()

    def enter(self, box, text):
        box.setText(str(text))
        self.qtbot.keyClick(box, Qt.Key.Key_Return)
        self.settle()

    def visit(self, title):
        """Open a tab of the workbench, and give its view."""
        self.window.tabs.setCurrentWidget(self.window.workbench.pages[title])
        self.settle()
        return getattr(self.window.workbench, title.lower())

    def load(self):
        self.click(self.window.toolbar.load)

    def say(self, text, max_tokens=8):
        self.window.tasks.chat.sampling.fields["max_tokens"].control.setValue(max_tokens)
        self.window.tasks.view.composer.setPlainText(text)
        self.click(self.window.tasks.view.send)

    def reply(self, turn=-1, lane=0):
        return self.window.tasks.chat.transcript.views[turn].replies[lane]

    def messages(self):
        """The cause and remedy of every error on show."""
        notices = self.window.centralWidget().findChildren(Notice)
        shown = [each for each in notices if each.isVisible() and each.property("tone") == "bad"]
        return [(each.cause.text(), each.remedy.text()) for each in shown]

    def close(self):
        self.window.close()
        assert self.session.requests.worker.wait(PATIENCE_MS)
        self.session.requests.join()
