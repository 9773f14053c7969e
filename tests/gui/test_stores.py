"""The History tab and the profiles."""

import csv
import json
import sqlite3
from contextlib import closing

import pytest
from PySide6.QtCore import Qt
from PySide6.QtGui import QImage

from numadeck.protocol.runs import Run
from numadeck.records.history import History
from numadeck.records.profiles import list_profiles, load_profile, save_profile
from numadeck.settings import Settings
from numadeck_gui.workbench.history_view import PAGE
from tests.gui.test_remote import connect


def save_runs(count, model="plain"):
    for at in range(count):
        samples = {"decode_tps": (at + 1.0, at + 2.0, at + 4.0)}
        settings, metrics = Settings(model, batch=at + 1), {"decode_tps": at + 2.0}
        setup, name = {"quant": "q8_0"}, f"{len(model):02}{at:04}"
        History().save(
            Run(name, "bench", at, model, False, settings, setup, "", "1", metrics, samples)
        )


def test_runs_are_overlaid_exported_and_deleted(launch, tiny, tmp_path):
    save_runs(4, "=<b>x")
    app = launch(tiny.path)
    history = app.visit("History")
    history.series.edited.emit("decode_tps")
    history.table.selectRow(0)
    app.qtbot.keyClick(history.table, Qt.Key.Key_Down, Qt.KeyboardModifier.ShiftModifier)
    drawn = [list(curve.getData()[1]) for curve in history.chart.curves if curve.isVisible()]
    assert drawn == [[4, 5, 7], [3, 4, 6]]

    for suffix in (".png", ".json", ".csv"):
        history.export_to(suffix, str(tmp_path / "runs"))
    history.export_to(".json", str(tmp_path / "all.json"), everything=True)
    history.export_to(".csv", str(tmp_path / "all.json" / "runs.csv"))
    app.settle()
    assert "cannot be written" in app.messages()[0][0]
    assert QImage(str(tmp_path / "runs.png")).width() == history.chart.width() * 2
    assert len(json.loads((tmp_path / "runs.json").read_text())["runs"]) == 2
    assert len(json.loads((tmp_path / "all.json").read_text())["runs"]) == 4
    with (tmp_path / "runs.csv").open(encoding="utf-8-sig") as file:
        assert [row["model"] for row in csv.DictReader(file)] == ["'=<b>x"] * 2

    app.click(history.delete)
    assert len(History().runs()) == 4
    app.click(history.notice.action)
    assert [run.time_s for run in History().runs()] == [1, 0]
    history.table.selectRow(1)
    app.click(history.use)
    assert app.state.settings == Settings("=<b>x", batch=1)


def test_the_history_is_read_by_the_page_and_a_lock_stalls_nothing(launch, tiny):
    save_runs(PAGE + 5)
    app = launch(tiny.path)
    with closing(sqlite3.connect(History().path)) as other:
        other.execute("BEGIN EXCLUSIVE")
        app.window.tabs.setCurrentWidget(app.window.workbench.pages["History"])
        app.session.edit(quant="q4_0")
        app.until(lambda: not app.state.is_planning)
        assert app.window.workbench.disk.pending
    history = app.visit("History")
    assert len(history.runs) == PAGE
    app.click(history.older)
    assert len(history.runs) == PAGE + 5
    assert not history.older.isVisible()
    history.search.setText("' OR 1=1 --")
    app.until(lambda: not history.runs)
    assert history.empty.title.text() == "No run matches"

    History().path.write_bytes(b"not a database" * 99)
    history.search.clear()
    app.until(app.messages)
    assert "damaged" in app.messages()[0][0]


def test_a_profile_is_saved_replaced_opened_and_deleted(launch, tiny):
    app = launch(tiny.path, quant="q4_0")
    menu, saved = app.window.workbench.profiles, app.state.settings
    dialog = menu.dialog
    dialog.ask_for_name()
    app.enter(dialog.name, "../out")
    assert "cannot be called" in dialog.notice.cause.text()
    app.enter(dialog.name, "R&D")
    assert load_profile("R&D").settings == saved

    app.session.edit(quant="fp32")
    dialog.ask_for_name()
    app.enter(dialog.name, "r&d")
    assert dialog.notice.action.text() == "Replace"
    assert load_profile("R&D").settings == saved
    dialog.reject()

    menu.aboutToShow.emit()
    app.settle()
    assert menu.actions()[-1].text().startswith("R&&D\t")
    menu.actions()[-1].trigger()
    app.settle()
    assert app.state.settings == saved

    dialog.browse()
    app.settle()
    app.click(dialog.delete)
    app.click(dialog.notice.action)
    assert list_profiles() == []


def test_damaged_newer_and_foreign_profiles_are_explained(launch, tiny):
    foreign = Settings(str(tiny.path), quant="q4_0", nodes=(998, 999))
    folder = save_profile("c", foreign, "a large server").parent
    contents = {"a": "version = ", "b": "version = 99\n[settings]\n"}
    for name, content in contents.items():
        (folder / f"{name}.toml").write_text(content)
    app = launch(tiny.path)
    dialog = app.window.workbench.profiles.dialog
    dialog.browse()
    app.settle()
    assert dialog.focusWidget() is dialog.table
    for row, words in enumerate(("left as it is", "newer numadeck", "nodes does not apply")):
        dialog.table.selectRow(row)
        assert words in dialog.about.text()
        assert dialog.use.isEnabled() == (row == 2)
    app.enter(dialog.name, "b")
    assert "newer numadeck" in dialog.notice.cause.text()
    assert {name: (folder / f"{name}.toml").read_text() for name in contents} == contents
    app.click(dialog.use)
    assert app.state.settings == Settings(str(tiny.path), quant="q4_0")
    assert "a large server" in app.window.banner.cause.text()


@pytest.mark.slow
def test_runs_on_another_machine_join_this_machines_history(launch, sshd):
    app = launch("random:small", context=32)
    app.session.preferences.visit(sshd.remote)
    app.session.preferences.of(sshd.remote).settings = app.state.settings
    connect(app, sshd.address, sshd.remote.program)
    assert app.state.remote
    history = app.visit("History")
    app.click(app.window.workbench.bench)
    app.until(lambda: history.runs)
    [database] = sshd.folder.rglob("history.sqlite")
    assert database != History().path
    assert History(database).runs() == History().runs() == list(history.runs.values())
