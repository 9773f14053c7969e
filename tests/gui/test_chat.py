"""Each of the chat's actions, on the real window and engine."""

import math

import pytest
from PySide6.QtCore import QEvent, QMimeData, QPoint, QPointF, Qt, QUrl
from PySide6.QtGui import QDropEvent, QHelpEvent, QImage, QPainter, QPdfWriter
from PySide6.QtWidgets import QApplication, QFileDialog, QLineEdit

import numadeck
from numadeck.records.history import History
from numadeck_gui.chat.token_view import describe_token
from numadeck_gui.shell.preferences import read_preferences
from numadeck_gui.widgets.controls import Button
from tests.support.scripted import THINKING_TEMPLATE, scripted_model


def loaded(launch, model, **settings):
    app = launch(model, **settings)
    app.load()
    return app, app.window.tasks.chat


def pick(app, button, start):
    button.menu().aboutToShow.emit()
    [action] = [each for each in button.menu().actions() if each.text().startswith(start)]
    assert action.isEnabled()
    action.trigger()
    app.settle()


def counted(app):
    meter = app.window.tasks.chat.meter
    app.until(lambda: not meter.is_counting)
    return meter.used


def test_turns_are_copied_regenerated_edited_and_continued(launch):
    app, chat = loaded(launch, scripted_model("Alpha", " **beta**", " gamma", " delta."))
    chat.sampling.fields["seed"].control.setValue(7)
    app.say("First", max_tokens=2)
    assert app.reply().body.plain_text() == "Alpha beta"
    app.click(app.reply().resume)
    assert chat.turns[0].reply.text == "Alpha **beta** gamma delta."
    app.click(app.reply().copy)
    assert QApplication.clipboard().text() == "Alpha **beta** gamma delta."
    app.click(app.reply().explain)
    assert all(fact in app.reply().details.text() for fact in ("q8_0", "seed 7", "tok/s"))
    app.say("Second")
    assert not app.reply().resume.isVisible()

    chat.sampling.fields["max_tokens"].control.setValue(1)
    app.click(app.reply(0).regenerate)
    [view] = chat.transcript.views
    assert (view.version.text(), app.reply().body.plain_text()) == ("2 / 2", "Alpha")
    app.click(view.earlier)
    assert [turn.prompt for turn in chat.turns] == ["First", "Second"]
    app.click(chat.transcript.views[0].later)
    assert len(chat.turns) == 1
    app.click(chat.transcript.views[0].earlier)

    chat.composer.setPlainText("A draft")
    app.click(chat.transcript.views[1].edit)
    assert chat.composer.toPlainText() == "Second"
    app.click(chat.cancel_edit)
    assert chat.composer.toPlainText() == "A draft"
    app.click(chat.transcript.views[1].edit)
    app.say("Changed")
    assert [view.prompt.toPlainText() for view in chat.transcript.views] == ["First", "Changed"]
    assert (chat.transcript.views[1].version.text(), chat.composer.toPlainText()) == (
        "2 / 2",
        "A draft",
    )
    assert not any("First" in repr(run) or "Alpha" in repr(run) for run in History().runs())


def test_a_stopped_reply_keeps_its_text_and_speed(launch):
    endless = scripted_model("On ", "and ", loops=True, context=32768)
    app, chat = loaded(launch, endless, context=32768)
    chat.ask("Go on")
    app.until(lambda: chat.turns[0].reply.text and chat.transcript.views)
    app.click(chat.stop)
    assert app.reply().footnote.text().startswith("Stopped · ")
    assert "tok/s" in app.reply().footnote.text()
    assert app.reply().resume.isEnabled()


def test_reasoning_is_folded_timed_and_switched(launch):
    chain = "<think>", "Let me", " see.", "</think>", "Blue."
    app, chat = loaded(launch, scripted_model(*chain, chat_template=THINKING_TEMPLATE))
    assert chat.reasoning.box.isChecked()
    app.say("Why?", max_tokens=2)
    app.click(app.reply().resume)
    app.click(app.reply().resume)
    reply, view = chat.turns[0].reply, app.reply()
    assert (reply.reasoning, view.body.plain_text()) == ("Let me see.", "Blue.")
    assert reply.reasoning_s > 0
    assert view.fold.accessibleName().startswith("Reasoned for")
    assert not view.reasoning.isVisible()
    app.click(view.fold)
    assert view.reasoning.plain_text() == "Let me see."

    chat.reasoning.box.click()
    app.say("Again")
    assert (chat.turns[1].reply.reasoning, chat.turns[1].reply.text) == ("", "Blue.")
    assert not app.reply().fold.isVisible()


def test_a_full_context_is_counted_and_never_clipped_unasked(launch):
    app, chat = loaded(launch, scripted_model("Yes", " indeed."), context=256)
    assert not chat.reasoning.isVisible()
    for number in range(3):
        app.say(f"{number}" * 40)
    before = counted(app)
    chat.composer.setPlainText("x" * 70)
    assert counted(app) == before + 70 > 256
    assert chat.offer.isVisible()
    app.click(chat.send)
    assert (len(chat.turns), chat.composer.toPlainText()) == (3, "x" * 70)

    counted(app)
    app.click(chat.offer.drop)
    expected = counted(app)
    assert not chat.offer.isVisible()
    app.click(chat.send)
    assert chat.turns[-1].reply.stats.prompt_tokens == expected <= 192
    assert len(chat.transcript.views) == 4
    app.click(chat.transcript.views[chat.dialogue.conversation.left_out].restore)
    counted(app)
    app.click(chat.offer.enlarge)
    app.say("More")
    assert chat.meter.context == 512 > chat.turns[-1].reply.stats.prompt_tokens > 256

    chat.composer.setPlainText("y" * 300)
    counted(app)
    app.click(chat.offer.new_chat)
    assert (chat.turns, chat.composer.toPlainText()) == ([], "y" * 300)


def write_pdf(path, text):
    with QPainter(writer := QPdfWriter(str(path))) as painter:
        if text:
            painter.drawText(200, 200, text)
        else:
            painter.drawImage(0, 0, QImage(8, 8, QImage.Format.Format_Mono))
    del writer
    return path


def drop(app, *paths):
    data = QMimeData()
    data.setUrls([QUrl.fromLocalFile(str(path)) for path in paths])
    action, button, keys = (
        Qt.DropAction.CopyAction,
        Qt.MouseButton.LeftButton,
        Qt.KeyboardModifier.NoModifier,
    )
    app.window.tasks.chat.dropEvent(QDropEvent(QPointF(5, 5), action, data, button, keys))
    app.settle()


def test_files_are_dropped_or_pasted_and_counted(launch, tmp_path):
    app, chat = loaded(launch, scripted_model("Read."))
    (source := tmp_path / "main.py").write_text("print('Grüße')\r\n", encoding="utf-16")
    app.click(chat.attach)
    dialog = chat.findChild(QFileDialog)
    dialog.findChild(QLineEdit, "fileNameEdit").setText(str(source))
    dialog.accept()
    drop(app, write_pdf(tmp_path / "paper.pdf", "Lighthouse"))
    assert [(file.name, file.text.strip(), file.tokens) for file in chat.tray.files] == [
        ("main.py", "print('Grüße')", 17),
        ("paper.pdf", "Lighthouse", 10),
    ]
    (tmp_path / "empty.txt").write_text(" \n")
    (tmp_path / "cut.pdf").write_bytes((tmp_path / "paper.pdf").read_bytes()[:300])
    (tmp_path / "program").write_bytes(b"\x7fELF\x02\x01\x01" + bytes(range(256)) * 9)
    (tmp_path / "large.log").write_bytes(b"x" * (5 << 20))
    write_pdf(tmp_path / "scan.pdf", "")
    for name, reason in {
        "scan.pdf": "has no text",
        "empty.txt": "has no text",
        "cut.pdf": "damaged",
        "program": "not a text file",
        "large.log": "the limit is",
    }.items():
        drop(app, tmp_path / name)
        [(cause, _)] = app.messages()
        assert name in cause
        assert reason in cause

    QApplication.clipboard().setText("word " * 200_000)
    chat.composer.paste()
    app.settle()
    assert (chat.tray.files[-1].tokens, chat.composer.toPlainText()) == (1_000_000, "")
    assert counted(app) > 1_000_000
    assert not chat.offer.enlarge.isEnabled()
    app.click([each for each in chat.tray.findChildren(Button) if each.isVisible()][-1])
    expected = counted(app)
    app.click(chat.send)
    assert [file.name for file in chat.turns[0].attachments] == ["main.py", "paper.pdf"]
    assert chat.turns[0].reply.stats.prompt_tokens == expected > 27 + 50
    assert "paper.pdf · 10 tokens" in chat.transcript.views[0].prompt.toPlainText()


def test_presets_hold_the_system_prompt_and_the_sampling(launch):
    app, chat = loaded(launch, scripted_model("Aye."))
    settings = chat.sampling
    app.click(chat.toggle)
    bare = counted(app)
    settings.system.setPlainText("Be a sailor.\nBe brief.")
    settings.fields["top_k"].control.setValue(5)
    app.enter(settings.name, "Sailor")
    assert counted(app) > bare + 22
    settings.system.clear()
    settings.fields["top_k"].control.setValue(0)
    assert settings.presets.value == ""
    settings.presets.activated.emit(1)
    assert (settings.presets.value, settings.fields["top_k"].control.number()) == ("Sailor", 5)
    app.say("Hi")
    assert chat.turns[0].reply.system_prompt == "Be a sailor.\nBe brief."
    app.until(lambda: "Sailor" in read_preferences().presets)
    settings.presets.activated.emit(1)
    app.click(settings.forget)
    app.until(lambda: not read_preferences().presets)


def test_drafted_tokens_are_shaded(launch):
    model = scripted_model("One", " two", " three", " four. ", loops=True)
    app, chat = loaded(launch, model, draft="lookup")
    app.say("Count", max_tokens=200)
    pick(app, chat.shading, "By what was drafted")
    [box] = app.reply().tokens.boxes
    assert box.toPlainText() == "One two three four. " * 50
    assert (
        sum(note.was_drafted for note in box.notes) == chat.turns[0].reply.stats.accepted_tokens > 0
    )
    assert not box.notes[0].was_drafted


def test_probabilities_are_the_models_and_two_formats_answer_together(launch, tiny):
    app, chat = loaded(launch, tiny.path, quant="fp32", kv="fp32")
    chat.sampling.fields["temperature"].control.setValue(0)
    pick(app, chat.compare, "With q4_0")
    assert app.state.model_format == "fp32"
    app.say("Hello", max_tokens=24)
    left, right = (view.turn for view in chat.transcript.views[0].replies)
    for turn, quant in ((left, "fp32"), (right, "q4_0")):
        with numadeck.load(tiny.path, quant=quant, kv="fp32", threads=1) as model:
            hello = [{"role": "user", "content": "Hello"}]
            pieces = list(model.chat(hello, temperature=0, max_tokens=24, logprobs=0))
        assert (turn.reply.formats, turn.reply.text) == (
            quant,
            "".join(p.text for p in pieces).strip(),
        )
    app.click(app.reply(lane=1).keep)
    assert chat.turns == [right]

    pick(app, chat.shading, "By each token")
    [box] = app.reply(lane=1).tokens.boxes
    app.until(box.height)
    logprobs = [each.logprob for piece in pieces for each in piece.logprobs]
    first = box.notes[0]
    assert any(
        first.probability == pytest.approx(math.exp(sum(logprobs[:n])), abs=1e-4)
        for n in range(1, 5)
    )
    assert len({each.background().color().name() for each in box.document().allFormats()}) > 1
    point = QPoint(3, 8)
    assert box.explain(QHelpEvent(QEvent.Type.ToolTip, point, point)) == describe_token(first)
    assert len(first.alternatives) == 4

    pick(app, chat.compare, "Stop comparing")
    app.say("Again")
    assert len(chat.transcript.views[-1].replies) == 1
    assert app.messages() == []


def test_one_control_gives_the_chat_the_charts_room(launch):
    app, chat = loaded(launch, scripted_model("One", " two", " three"))
    app.say("Hi")
    board, height = app.window.dashboard, chat.height()
    app.click(app.window.room)
    app.until(lambda: chat.height() > height + 150)
    assert (board.isVisible(), board.strip.isVisible()) == (False, True)
    assert board.decode.figure in board.strip.accessibleDescription()
    app.click(app.window.room)
    app.until(lambda: chat.height() == height)


@pytest.mark.slow
def test_smollm3_reasons_unless_it_is_told_not_to(launch):
    app, chat = loaded(launch, "HuggingFaceTB/SmolLM3-3B", quant="q4_0", context=1024, threads=None)
    chat.sampling.fields["temperature"].control.setValue(0)
    app.say("What is 2 + 3?", max_tokens=24)
    assert (bool(chat.turns[0].reply.reasoning), chat.turns[0].reply.text) == (True, "")
    chat.reasoning.box.click()
    app.click(app.reply().regenerate)
    assert (chat.turns[0].reply.reasoning, "5" in chat.turns[0].reply.text) == ("", True)
