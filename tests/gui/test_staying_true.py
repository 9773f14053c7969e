"""What the window shows and offers follows what is so."""

import os
import shutil
import signal
from pathlib import Path

import pytest
from msgspec.structs import replace
from PySide6.QtCore import Qt

from numadeck.protocol import commands
from numadeck_gui.link import requests
from numadeck_gui.shell import theme


def engine_pid(app):
    return app.session.requests.worker.client.pid


def press(app, widget, key):
    widget.activateWindow()
    app.until(widget.isActiveWindow)
    app.qtbot.keyClick(widget, key, Qt.KeyboardModifier.ControlModifier)


def picture(icon):
    return icon.pixmap(16).toImage()


def test_a_silent_engine_shows_no_work_or_speed_and_can_be_replaced(launch, tiny, monkeypatch):
    monkeypatch.setattr(requests, "_SILENCE_MS", 1200)
    app = launch(tiny.path)
    window, board = app.window, app.window.dashboard
    app.load()
    window.tasks.chat.sampling.fields["temperature"].control.setValue(0)
    app.say("Hello")
    app.click(window.tasks.chat.toggle)
    app.until(lambda: board.decode.figure)  # A busy machine can pass for this short a silence.

    def freeze_while_generating():
        os.kill(engine_pid(app), signal.SIGSTOP)
        window.tasks.chat.ask("Go on")
        app.qtbot.waitUntil(lambda: window.footer.message.text() != "Generating", timeout=20_000)

    freeze_while_generating()
    assert window.toolbar.status.text() == "The engine is not answering"
    assert [tile.figure for tile in (board.decode, board.prefill, board.memory)] == [""] * 3
    os.kill(frozen := engine_pid(app), signal.SIGCONT)
    app.settle()
    app.until(lambda: board.decode.figure and not window.silence.isVisible())

    freeze_while_generating()
    app.click(window.silence.action)
    assert engine_pid(app) != frozen
    assert app.state.model
    assert window.tasks.chat.composer.toPlainText() == "Go on"
    assert not window.silence.isVisible()
    assert app.messages() == []


def test_the_demo_has_its_keys_and_icons_and_leaves_nothing_loading(launch, tiny):
    app = launch(tiny.path, context=64)
    window = app.window
    window.tabs.setCurrentWidget(window.placement)
    app.click(window.workbench.open_demo)
    demo = window.workbench.demo
    demo.race.prompt.setText("Hi")
    demo.start.click()
    while_recording = picture(demo.start.icon())
    app.settle()
    app.until(lambda: not demo.race.is_playing)
    assert demo.race.cards["q4_0"].lane
    assert window.placement.verdict.text().startswith("Planned for")
    assert while_recording == picture(theme.icon("stop", "#ffffff"))
    assert picture(demo.start.icon()) == picture(theme.icon("load", "#ffffff"))
    press(app, demo, Qt.Key.Key_T)
    assert theme.current() is theme.LIGHT

    app.session.move(None, app.session.requests.start_worker(None))
    assert not any(card.lane for card in demo.race.cards.values())  # They are another machine's.
    press(app, demo, Qt.Key.Key_Q)
    assert not window.isVisible()


def test_tunes_choices_are_labelled_and_stay_with_their_format_and_model(launch, tiny):
    app = launch(tiny.path, kv="fp32")
    window, own = app.window, app.state.settings
    chips = window.quantization.formats.chips
    plain_size = chips["q8_0"].face.detail
    app.session.load_tuned(replace(own, quant="q4_0", head_quant="q4_0", kv="q8_0", batch=64))
    app.settle()
    assert "q4_0 · head q4_0" in window.toolbar.status.text()
    assert window.quantization.marker.text() == "tuned: batch, head quant, kv, quant"
    assert chips["q8_0"].face.detail == plain_size
    app.close()

    app = launch()
    app.click(app.window.quantization.formats.chips["q8_0"])
    assert app.state.settings == replace(own, quant="q8_0", kv="q8_0", batch=64)
    app.session.edit(context=32, overcommit=True)
    app.enter(app.window.model.address, "random:small")
    assert app.state.settings == replace(own, model="random:small", quant="q8_0", context=32)


def test_nothing_offers_to_load_a_refused_model_until_it_is_mended(launch, tiny, tmp_path):
    app = launch(tmp_path / "later")
    window = app.window
    starters = window.toolbar.load, window.workbench.bench, app.visit("Tune").start
    for button in (*starters, app.visit("Quality").start):
        assert not button.isEnabled()
        assert "later" in button.toolTip()
    shutil.copytree(tiny.path, tmp_path / "later")
    app.click(window.model.notice.action)
    assert all(button.isEnabled() for button in starters)

    app.enter(window.device.nodes, "zero")
    assert "zero" in window.toolbar.load.toolTip()
    app.click(window.device.notice.action)
    assert window.toolbar.load.isEnabled()

    app.enter(window.model.address, tmp_path / "nowhere")
    window.model.address.setFocus()
    window.model.address.setText(str(tiny.path))  # Typed, but not yet entered.
    load = window.toolbar.load
    place = load.mapTo(window, load.rect().center())
    app.qtbot.mouseClick(window.windowHandle(), Qt.MouseButton.LeftButton, pos=place)
    app.settle()
    assert app.state.model_settings.model == str(tiny.path)


def test_no_view_keeps_what_has_ended_and_no_key_clears_what_is_hidden(launch, tiny):
    app = launch(tiny.path)
    window = app.window
    app.load()
    app.say("Keep me")
    app.session.edit(task="embed")
    app.load()
    press(app, window, Qt.Key.Key_N)
    assert window.tasks.chat.turns

    window.tabs.setCurrentWidget(window.serve)
    window.serve.port.setValue(window.serve.port.minimum())
    window.serve.start.click()
    app.until(lambda: window.serve.status)
    window.serve.traffic.show_status(replace(window.serve.status, running=1))
    window.serve.stop.click()
    app.until(lambda: not window.serve.status)
    assert window.serve.traffic.running.figure.text() == "0"

    os.kill(engine_pid(app), signal.SIGKILL)
    app.until(lambda: app.state.ended)
    app.session.edit(quant="fp32")
    assert not window.quantization.verdict.isVisible()  # It was the fit of another format.


@pytest.mark.slow
def test_torch_leaves_with_the_search_or_else_counts_in_the_promise(launch, tiny):
    app = launch(tiny.path)
    promised = app.state.preview.review.fit

    def holds_torch():
        return "libtorch" in Path(f"/proc/{engine_pid(app)}/maps").read_text()

    app.session.send(commands.Load(replace(app.state.settings, backend="torch")), lambda _: None)
    app.load()
    assert holds_torch()
    fit = app.state.model.preview.review.fit
    assert fit.peak_bytes == app.state.preview.review.fit.peak_bytes > promised.peak_bytes
    assert "torch" in app.window.quantization.verdict.text()

    tune = app.visit("Tune")
    tune.budget.setValue(2)
    app.click(tune.start)
    app.click(tune.apply)
    winner = tune.report.winner
    assert holds_torch() == (winner.setup["backend"] == "torch")
    assert app.state.model.preview.review.fit.peak_bytes == winner.peak_bytes
    assert app.messages() == []
