import shutil

import psutil
import pytest
from PySide6.QtWidgets import QFileDialog

from numadeck.records.history import History
from numadeck_gui.link.watch import ActivityWatch
from numadeck_gui.panels.paths import RemotePathDialog
from numadeck_gui.shell.preferences import read_preferences
from tests.gui.driving import PATIENCE_MS, window_process
from tests.serving.test_remote import has_ended

pytestmark = pytest.mark.slow


def remote_engines():
    return [
        process
        for process in psutil.Process().children(recursive=True)
        if (process.as_dict(["cmdline"])["cmdline"] or [])[-2:] == ["numadeck", "engine"]
    ]


def connect(app, address, program):
    app.click(app.window.toolbar.machine)
    dialog = app.window.toolbar.connect_dialog
    dialog.program.setText(program)
    app.enter(dialog.address, address)
    app.until(lambda: not dialog.isVisible() or dialog.notice.isVisible())
    app.settle()
    return dialog


def test_connect_work_there_lose_the_link_and_come_back(launch, tiny, sshd):
    shutil.copytree(tiny.path, sshd.folder / "models" / "faraway")
    app = launch(tiny.path, quant="q4_0")
    window, at_home = app.window, app.state.settings
    app.load()
    app.say("Here")
    local = psutil.Process(app.session.requests.worker.client.pid)

    assert "has no program" in connect(app, sshd.address, "~/absent").notice.cause.text()
    assert app.state.model
    assert local.is_running()

    app.session.preferences.visit(sshd.remote)
    app.session.preferences.of(sshd.remote).settings = at_home  # The default would need the hub.
    dialog = connect(app, sshd.address, sshd.remote.program)
    assert sshd.address in window.windowTitle()
    assert sshd.address[:20] in window.toolbar.machine.text()
    assert not app.state.telemetry.marks
    app.until(lambda: has_ended(local))

    window.model.open_folder()
    assert not window.findChildren(QFileDialog)
    app.enter(window.findChild(RemotePathDialog).path, "~/models/faraway")  # Its home, not ours.
    assert app.state.preview.summary.family == "Llama"
    app.click(window.model.browse)
    window.model.library.add_folder("~/models")
    app.until(lambda: f"1 model on {sshd.address}" in window.model.library.subtitle.text())
    app.load()
    app.say("There")
    [engine] = remote_engines()
    app.until(lambda: app.state.telemetry.work)
    assert app.state.telemetry.latest.resident_bytes == pytest.approx(engine.memory_info().rss, 0.2)

    sshd.cut()
    app.until(lambda: app.state.ended and has_ended(engine))
    [(cause, _)] = app.messages()
    assert f"link to {sshd.address} was lost" in cause
    assert window.banner.action.text() == "Reconnect"
    app.click(window.banner.action)
    assert app.state.model_name == "faraway"

    [engine] = remote_engines()
    app.click(window.toolbar.machine)
    app.click(dialog.back)
    app.until(lambda: app.state.remote is None and has_ended(engine))
    app.settle()
    assert app.state.preview.settings == at_home
    assert [turn.prompt for turn in window.tasks.chat.turns] == ["Here", "There"]
    app.close()
    saved = read_preferences()
    assert (saved.model_folders, saved.of(sshd.remote).model_folders) == ((), ("~/models",))


def test_the_instruments_work_there_and_their_runs_are_kept_here(launch, tiny, sshd):
    app = launch(tiny.path, context=512)
    app.session.preferences.visit(sshd.remote)
    app.session.preferences.of(sshd.remote).settings = app.state.settings
    connect(app, sshd.address, sshd.remote.program)
    app.session.measure_machine()
    app.settle()
    assert "≈" in app.window.quantization.formats.chips["q4_0"].face.detail
    trace = app.visit("Trace")
    app.click(trace.start)
    assert trace.report.lanes

    app.window.tabs.setCurrentWidget(placement := app.window.placement)
    app.until(lambda: app.session.requests.is_idle)
    app.click(placement.reply)
    app.until(lambda: app.session.findChild(ActivityWatch).readings)
    sweep = app.visit("Sweep")
    sweep.first_values.setText("1")
    app.click(sweep.start)
    assert [(run.kind, run.proof.proven) for run in History().runs()] == [
        ("sweep", True),
        ("trace", True),
    ]
    assert remote_engines()


def test_the_command_takes_a_host_and_leaves_no_engine_there(tiny, sshd, qtbot):
    host = "--host", sshd.address, "--remote-program", sshd.remote.program
    with window_process(tiny.path, *host) as window:
        qtbot.waitUntil(lambda: bool(remote_engines()), timeout=PATIENCE_MS)
        [engine] = remote_engines()
        window.terminate()
        assert window.wait() == 0
    qtbot.waitUntil(lambda: has_ended(engine), timeout=PATIENCE_MS)
