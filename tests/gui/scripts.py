"""Runs the window in a process of its own, through its real entry point."""

import os
import signal
import sys

from PySide6.QtCore import QLocale, Qt, QTimer
from PySide6.QtTest import QTest
from PySide6.QtWidgets import QApplication, QPushButton

from numadeck.settings import Settings
from numadeck_gui.app import main
from numadeck_gui.shell.preferences import Preferences, read_preferences, write_preferences
from numadeck_gui.shell.window import Window


def close_during(window, stage):
    session = window.session
    while session.state.machine is None:
        yield
    print(session.requests.worker.client.pid)
    window.toolbar.load.click()
    while stage == "download" and not window.footer.message.text().startswith("Download"):
        yield
    if stage == "run":
        while session.state.model is None:
            yield
        window.tasks.chat.ask("Go on")
    assert session.requests.work
    window.close()


def die_in_a_reply(window):
    chat, session = window.tasks.chat, window.session
    session.edit(context=32768)
    session.load()
    for prompt, tokens in (("Short", 4), ("Long", 0)):
        while session.requests.work:
            yield
        chat.sampling.fields["max_tokens"].control.setValue(tokens)
        chat.ask(prompt)
    while not (chat.turns[-1].reply.text and read_preferences().conversation):
        yield
    assert chat.running
    os.kill(os.getpid(), signal.SIGKILL)


def inspect_layout(window):
    window.showNormal()
    window.resize(1366, 768)
    window.tasks.chat.toggle.click()
    while window.session.state.preview is None or window.session.state.machine is None:
        yield
    yield
    print("ratio", window.devicePixelRatio())
    box, read = window.tasks.chat.sampling.fields["temperature"].control, []
    for typed in ("0,25", "0.5"):
        box.selectAll()
        QTest.keyClicks(box, typed)
        QTest.keyClick(box, Qt.Key.Key_Return)
        read.append(window.session.preferences.sampling.temperature)
    print("temperature", *read)
    has_room = window.sidebar.verticalScrollBar().maximum() == 0
    print("fits", has_room and window.size().toTuple() == (1366, 768))
    buttons = [each for each in window.findChildren(QPushButton) if each.isVisible()]
    print("clipped", [each.text() for each in buttons if each.width() < each.sizeHint().width()])
    window.close()


def inspect_desktop(window):
    session = window.session
    while session.state.preview is None or session.requests.work:
        yield
    window.toolbar.load.click()
    while session.requests.work or not window.isActiveWindow():
        yield
    print("on screen", window.screen().availableGeometry().contains(window.frameGeometry()))
    print("panels fit", window.sidebar.verticalScrollBar().maximum() == 0)
    window.tasks.chat.toggle.click()
    box = window.tasks.chat.sampling.stop
    box.setText("Kept")
    box.setFocus()
    QTest.keyClick(window.windowHandle(), Qt.Key.Key_U, Qt.KeyboardModifier.ControlModifier)
    print("Ctrl+U", session.requests.work is not None, box.text())
    window.close()


def advance():
    try:
        next(steps, None)
    except Exception:
        application.exit(1)
        raise


def script(name, *arguments):
    [window] = [each for each in application.topLevelWidgets() if isinstance(each, Window)]
    yield from globals()[name](window, *arguments)


if __name__ == "__main__":
    write_preferences(Preferences(measure_bandwidth=False))
    application = QApplication([])
    QLocale.setDefault(QLocale("de_DE"))
    steps = script(*sys.argv[1:-1])
    timer = QTimer(interval=50, timeout=advance)
    timer.start()
    sys.exit(main(Settings(model=sys.argv[-1], threads=1)))
