"""Opens the window."""

import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from numadeck.protocol.remote import Remote
from numadeck.settings import Settings
from numadeck_gui.shell.display import check_display


def main(
    settings: Settings | None = None, host: Remote | None = None, *, demo: bool = False
) -> int:
    """Run until the window is closed. Without `settings`, the last ones come back."""
    check_display()
    # Only now is it known that Qt's libraries are there to import.
    from PySide6.QtWidgets import QApplication

    from numadeck_gui.shell.window import open_window

    application = QApplication.instance() or QApplication(sys.argv[:1])
    QApplication.setApplicationName("numadeck")
    with _closing_on_signals():
        window = open_window(settings, host)
        if demo:
            window.workbench.demo.present(looping=True)
        status = application.exec()
    window.session.close()
    window.session.requests.join()
    return status


@contextmanager
def _closing_on_signals() -> Iterator[None]:
    """Python runs a signal's handler only when it runs at all, so the signal must wake Qt."""
    from PySide6.QtCore import QSocketNotifier, QTimer
    from PySide6.QtWidgets import QApplication

    def close_soon(*_: object) -> None:
        QTimer.singleShot(0, QApplication.closeAllWindows)  # The window may be half built.

    reader, writer = socket.socketpair()
    with reader, writer:
        writer.setblocking(False)
        notifier = QSocketNotifier(reader.fileno(), QSocketNotifier.Type.Read)
        notifier.activated.connect(lambda: reader.recv(64))
        signal.set_wakeup_fd(writer.fileno())
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, close_soon)
        try:
            yield
        finally:
            signal.set_wakeup_fd(-1)
            notifier.setEnabled(False)
