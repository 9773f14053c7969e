import json
import os
import shutil
import signal

import numpy as np
import pytest
from msgspec.structs import replace
from PySide6.QtGui import QColor

from numadeck.settings import DEFAULT_MODEL
from numadeck_gui.shell import theme
from tests.support.tiny_models import tiny_model


def pixels_of(widget, colour):
    image = widget.grab().toImage()
    words = np.frombuffer(image.constBits(), np.uint32)
    return int((words == QColor(colour).rgb()).sum())


def test_the_real_model_goes_from_load_to_a_reply_with_curves(launch):
    app = launch()
    window, chat, board = app.window, app.window.tasks.chat, app.window.dashboard
    assert window.model.address.text() == DEFAULT_MODEL
    assert window.model.family.text().startswith("Llama · 135M parameters")
    assert not chat.send.isEnabled()
    window.device.threads.setValue(1)
    app.session.measure_bandwidth()
    app.load()
    chat.sampling.fields["temperature"].control.setValue(0)
    app.say("What is the capital of France?", max_tokens=32)

    assert "Paris" in app.reply().body.plain_text()
    assert f"{board.decode.figure} " in app.reply().footnote.text()
    app.until(lambda: board.throughput_chart.curve.xData is not None)
    app.until(lambda: len(board.throughput_chart.curve.xData) > 1)
    assert pixels_of(board.throughput_chart.view, theme.DARK.accent) > 3
    assert pixels_of(board.memory_chart.view, theme.blend(theme.DARK.node(0), 0.3)) > 100
    assert "bandwidth" in board.throughput_chart.note.text()
    assert [mark.label for mark in app.state.telemetry.marks] == ["load q8_0", "run"]
    assert app.messages() == []

    assert window.focusWidget() is chat.composer
    chart, share = board.throughput_chart, app.state.ceiling_share
    measured = app.state.bandwidth.total_bytes_per_second
    for wanted, is_doubted in ((0.5, False), (1.5, True)):
        pretended = measured * share / wanted
        app.state.bandwidth = replace(app.state.bandwidth, total_bytes_per_second=pretended)
        board.refresh()
        assert board.share.figure.startswith(f"{wanted:.0%} of")
        assert chart.measure.isVisible() == ("was faster" in board.share.toolTip()) == is_doubted
    app.click(chart.measure)
    assert app.state.bandwidth.total_bytes_per_second != pretended


def missing(tiny, folder):
    return folder / "nowhere", "nowhere"


def unsupported(tiny, folder):
    shutil.copytree(tiny.path, folder := folder / "model")
    config = {**tiny.config, "architectures": ["MambaForCausalLM"], "model_type": "mamba"}
    (folder / "config.json").write_text(json.dumps(config))
    return folder, "Mamba"


def broken(tiny, folder):
    shutil.copytree(tiny.path, folder := folder / "model")
    os.truncate(weights := folder / "model.safetensors", weights.stat().st_size // 2)
    return folder, "model.safetensors"


def test_each_bad_input_gets_one_message_and_the_window_goes_on(launch, tiny, tmp_path_factory):
    app = launch(tiny.path, context=64)
    for make in (missing, unsupported, broken):
        model, named = make(tiny, tmp_path_factory.mktemp("bad"))
        app.enter(app.window.model.address, model)
        assert named in app.window.toolbar.load.toolTip()
        [(cause, remedy)] = app.messages()
        assert named in cause
        assert remedy

    app.enter(app.window.model.address, tiny.path)
    app.load()
    app.say(prompt := "far too long " * 50)
    [(cause, _)] = app.messages()
    assert "context of 64" in cause
    assert app.window.tasks.chat.composer.toPlainText() == prompt
    app.say("Hi")
    assert app.messages() == []
    assert [turn.prompt for turn in app.window.tasks.chat.turns] == ["Hi"]


def test_the_first_token_is_timed_while_its_reply_still_runs(launch):
    app = launch()
    app.load()
    chat = app.window.tasks.chat
    chat.composer.setPlainText("Tell a very long story.")
    chat.send.click()
    app.until(lambda: app.window.dashboard.first_token.figure)
    assert app.session.requests.work
    app.click(chat.stop)


def test_a_killed_engine_is_explained_and_restarts_with_one_click(launch, tiny):
    app = launch(tiny.path, quant="q4_0")
    app.load()
    app.say("Remember me")
    os.kill(app.session.requests.worker.client.pid, signal.SIGKILL)
    app.until(lambda: app.state.ended)
    [(cause, _)] = app.messages()
    assert "SIGKILL" in cause

    app.click(app.window.banner.action)
    assert app.messages() == []
    assert app.state.model_format == "q4_0"
    app.say("Again")
    assert [turn.prompt for turn in app.window.tasks.chat.turns] == ["Remember me", "Again"]


def test_each_task_has_its_display(launch, tiny):
    app = launch(tiny.path, task="embed")
    tab = app.window.tasks
    app.load()
    app.say("one\ntwo\none")
    vectors = tab.view.display.vectors
    assert app.window.tabs.tabText(0) == "Embed"
    assert vectors[0] @ vectors[2] == pytest.approx(1, abs=1e-4)
    assert vectors[0] @ vectors[1] < 0.999
    assert pixels_of(tab, theme.DARK.accent) > 100

    app.session.edit(model=tiny_model("llama", tokenizer=True, task="classify").path, task="auto")
    app.load()
    app.say("text")
    assert sum(json.loads(tab.view.display.as_text()).values()) == pytest.approx(1, abs=1e-4)
    assert pixels_of(tab, theme.DARK.accent) > 100

    app.session.edit(model=tiny_model("llama", tokenizer=True, task="reward").path, task="reward")
    app.load()
    app.say("<b>text</b>")
    assert "<b>text</b>" in tab.view.display.tokens.toPlainText()
    assert float(tab.view.display.score.text()) == round(tab.view.display.reward.score, 3)
    assert app.window.focusWidget() is tab.view.composer
    for wanted in ("Copy as JSON", "Reward by token"):
        app.window.focusPreviousChild()
        assert app.window.focusWidget().accessibleName() == wanted


def test_shards_are_shown_as_shards_and_drafts_are_charted(launch, tiny):
    app = launch(tiny.path, nodes=(0, 0), threads=2, draft="lookup")
    window = app.window
    window.tabs.setCurrentWidget(window.placement)
    colour = theme.DARK.node(0)
    assert pixels_of(window.placement.tensors, colour) == 0
    app.load()
    app.until(lambda: app.state.proof)
    assert pixels_of(window.placement.tensors, colour) > 1000
    assert "2 shards on 1 node" in window.toolbar.status.text()
    assert window.placement.tensors.keys()[1].text == "Shard 1 on node 0"
    assert window.dashboard.acceptance_chart.isVisible()


def test_the_torch_backend_replies_as_the_native_one_does(launch, tiny):
    app = launch(tiny.path, device="cpu", quant="fp32", kv="fp32")
    window, chat = app.window, app.window.tasks.chat
    chat.sampling.fields["temperature"].control.setValue(0)
    app.load()
    app.say("Hello")
    native_reply = chat.turns[0].reply.text
    app.click(chat.new_chat)

    app.session.edit(backend="torch")
    app.load()
    app.say("Hello")
    assert chat.turns[0].reply.text == native_reply != ""
    assert "CPU, torch" in window.toolbar.status.text()
    assert not window.device.form.fields["placement"].control.isEnabled()
    window.tabs.setCurrentWidget(window.placement)
    app.settle()
    assert "torch places the memory" in window.placement.verdict.text()
    assert app.messages() == []
