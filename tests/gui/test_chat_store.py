"""Conversations are kept, found, shared and exported."""

import contextlib
import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from PySide6.QtCore import Qt
from PySide6.QtWidgets import QFileDialog, QLineEdit

from benchmarks.conversations import conversation_of
from numadeck.errors import StorageError
from numadeck.folders import user_folder
from numadeck.records.chat_store import ChatStore
from numadeck.records.history import History
from tests.support.scripted import scripted_model

SAMPLE = Path(__file__).with_name("samples") / "chats-1.sqlite"


def titles(app):
    shelf = app.window.tasks.chat.shelf
    app.until(lambda: not shelf.is_reading and not app.window.tasks.chat.archive.disk.pending)
    return [entry.title for entry in shelf.titles.entries]


def choose(app, title):
    shelf = app.window.tasks.chat.shelf
    place = shelf.list.visualRect(shelf.titles.index(titles(app).index(title))).center()
    app.qtbot.mouseClick(shelf.list.viewport(), Qt.MouseButton.LeftButton, pos=place)
    app.settle()


@pytest.fixture
def model():
    return scripted_model("Große", " Antwort.")


def test_chats_are_listed_searched_renamed_exported_deleted_and_restored(launch, model, tmp_path):
    app = launch(model)
    chat, shelf = app.window.tasks.chat, app.window.tasks.chat.shelf
    app.load()
    app.say(apples := "# About <b>ÄPFEL</b> 100%")
    app.click(chat.new_chat)
    app.say("About pears")
    app.click(chat.chats)
    assert titles(app) == ["About pears", apples]
    for words, found in (
        ("äpfel GROSSE", [apples]),
        ("%", [apples]),
        ("'; --", []),
        ("about", titles(app)),
    ):
        shelf.search.setText(words)
        assert titles(app) == found

    choose(app, apples)
    assert chat.transcript.views[0].prompt.toPlainText() == apples
    shelf.rename.trigger()
    app.enter(shelf.list.findChild(QLineEdit), "Fruit")
    app.until(lambda: titles(app) == ["About pears", "Fruit"])
    for kind, name in (("JSON", "chat.json"), ("Markdown", "chat.md")):
        shelf.exports[kind].trigger()
        [dialog] = [each for each in shelf.findChildren(QFileDialog) if each.isVisible()]
        dialog.findChild(QLineEdit, "fileNameEdit").setText(str(tmp_path / name))
        dialog.accept()
        app.settle()
    exported = json.loads((tmp_path / "chat.json").read_text())
    assert (exported["title"], exported["turns"][0]["reply"]["text"]) == ("Fruit", "Große Antwort.")
    page = MarkdownIt().render((tmp_path / "chat.md").read_text())
    assert "<p># About &lt;b&gt;ÄPFEL&lt;/b&gt; 100%</p>" in page
    assert "<p>Große Antwort.</p>" in page

    id = chat.dialogue.conversation.id
    shelf.delete.trigger()
    app.settle()
    assert (titles(app), chat.turns) == (["About pears"], [])
    assert "ÄPFEL".encode() not in ChatStore().path.read_bytes()
    app.click(shelf.undo.action)
    assert chat.turns[0].prompt == apples
    assert ChatStore().notes([chat.turns[0].id])[chat.turns[0].id][0].text == "Große"
    app.close()
    assert launch(model).window.tasks.chat.dialogue.conversation.id == id


def test_a_temporary_chat_saves_nothing(launch, model):
    app = launch(model)
    chat = app.window.tasks.chat
    app.load()
    app.click(chat.chats)
    app.click(chat.shelf.temporary)
    chat.sampling.system.setPlainText("Secret system")
    app.say("Secret prompt")
    app.click(app.reply().regenerate)
    app.click(chat.transcript.views[0].earlier)
    app.close()
    home = user_folder("data").parent
    assert not any(b"Secret" in each.read_bytes() for each in home.rglob("*") if each.is_file())
    assert History().runs() == []


def test_two_windows_share_the_store_and_even_a_conversation(launch, model):
    first, second = launch(model), launch(model)
    for app in (first, second):
        app.load()
        app.click(app.window.tasks.chat.chats)
    first.say("From the first")
    second.until(lambda: second.window.tasks.chat.shelf.titles.entries)
    choose(second, "From the first")
    second.say("From the second")
    first.until(lambda: len(first.window.tasks.chat.turns) == 2)
    first.say("And again")
    [listed] = ChatStore().listed()
    prompts = [turn.prompt for turn in ChatStore().read(listed.id).path()]
    assert prompts == ["From the first", "From the second", "And again"]


def test_killing_the_window_or_the_engine_mid_reply_loses_no_finished_turn(launch):
    endless = scripted_model("On ", "and ", loops=True, context=32768)
    command = [sys.executable, "-m", "tests.gui.scripts", "die_in_a_reply", str(endless)]
    assert subprocess.run(command, timeout=300, check=False).returncode == -signal.SIGKILL

    app = launch(endless, context=32768)
    chat = app.window.tasks.chat
    assert [(turn.prompt, turn.reply.ending) for turn in chat.turns] == [
        ("Short", "length"),
        ("Long", "unfinished"),
    ]
    assert app.reply().footnote.text().startswith("Interrupted")
    app.load()
    chat.sampling.fields["max_tokens"].control.setValue(0)
    chat.ask("Longer")
    app.until(lambda: chat.turns[-1].reply.text)
    os.kill(app.session.requests.worker.client.pid, signal.SIGKILL)
    app.until(lambda: app.state.ended)
    app.settle()
    stored = ChatStore().read(chat.dialogue.conversation.id).path()
    assert [turn.reply.ending for turn in stored] == ["length", "unfinished", "failed"]
    assert stored[-1].reply.text == chat.turns[-1].reply.text


def test_a_long_conversation_shows_its_end_and_the_rest_on_request(launch, model):
    conversation = conversation_of((f"Question {at}", f"Answer {at}") for at in range(500))
    ChatStore().save(conversation, [], {})
    app = launch(model)
    transcript = app.window.tasks.chat.transcript
    app.window.tasks.chat.dialogue.open(conversation.id)
    app.settle()
    bar = transcript.verticalScrollBar()
    app.until(lambda: bar.value() == bar.maximum() > 0)
    assert (len(transcript.views), app.reply().body.plain_text()) == (8, "Answer 499")
    bar.triggerAction(bar.SliderAction.SliderToMinimum)
    app.settle()
    assert [view.prompt.toPlainText() for view in transcript.views] == [
        f"Question {at}" for at in range(484, 500)
    ]


def test_the_first_stores_sample_opens_whole(tmp_path):
    store = ChatStore(Path(shutil.copy(SAMPLE, tmp_path)))
    [listed] = store.listed("lighthouse")
    conversation = store.read(listed.id)
    assert (conversation.title, conversation.system_prompt, conversation.left_out) == (
        "Sample",
        "Be brief.",
        1,
    )
    first, second = conversation.path()
    assert [len(conversation.versions(turn)) for turn in (first, second)] == [1, 2]
    assert (first.attachments[0].name, first.attachments[0].tokens) == ("notes.txt", 4)
    assert (second.reply.reasoning, second.reply.reasoning_s) == ("It turns.", 1.5)
    assert (second.reply.sampling.seed, second.reply.stats.decode_tps) == (7, 120.0)
    assert store.notes([second.id])[second.id][0].alternatives == (("Light", 0.5), ("A", 0.25))


def test_a_newer_store_is_left_alone_and_the_chat_goes_on(launch, model):
    (path := ChatStore().path).parent.mkdir(parents=True)
    with contextlib.closing(sqlite3.connect(shutil.copy(SAMPLE, path))) as database:
        database.execute("PRAGMA user_version = 2")
    before = path.read_bytes()
    with pytest.raises(StorageError, match="newer numadeck"):
        ChatStore().listed()
    app = launch(model)
    app.load()
    app.say("Hi")
    [(cause, _)] = app.messages()
    assert "newer numadeck" in cause
    assert (app.reply().body.plain_text(), path.read_bytes()) == ("Große Antwort.", before)
