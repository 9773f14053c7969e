"""Opens the window."""

import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from numadeck.service.remote import Remote
from numadeck.settings import Settings
from numadeck_gui.display import check_display

if TYPE_CHECKING:
    from numadeck_gui.window import Window


def main(settings: Settings | None = None, host: Remote | None = None) -> int:
    """Run until the window is closed. Without `settings`, the last ones come back."""
    check_display()
    # Only now is it known that Qt's libraries are there to import.
    from PySide6.QtWidgets import QApplication

    from numadeck_gui.window import open_window

    application = QApplication.instance() or QApplication(sys.argv[:1])
    QApplication.setApplicationName("numadeck")
    window = open_window(settings, host)
    with _closing_on_signals(window):
        status = application.exec()
    window.session.close()
    window.session.requests.join()
    return status


@contextmanager
def _closing_on_signals(window: "Window") -> Iterator[None]:
    """Python runs a signal's handler only when it runs at all, so the signal must wake Qt."""
    from PySide6.QtCore import QSocketNotifier

    reader, writer = socket.socketpair()
    with reader, writer:
        writer.setblocking(False)
        notifier = QSocketNotifier(reader.fileno(), QSocketNotifier.Type.Read)
        notifier.activated.connect(lambda: reader.recv(64))
        signal.set_wakeup_fd(writer.fileno())
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: window.close())
        try:
            yield
        finally:
            signal.set_wakeup_fd(-1)
            notifier.setEnabled(False)
