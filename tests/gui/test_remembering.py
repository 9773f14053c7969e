"""window.json, shared by several windows and written by some that get killed."""

import signal
import subprocess
import sys

import pytest

from numadeck.errors import StorageError
from numadeck.folders import user_folder
from numadeck.protocol.remote import parse_remote
from numadeck.settings import Settings
from numadeck_gui.shell.preferences import (
    Preferences,
    preferences_path,
    read_preferences,
    write_preferences,
)
from numadeck_gui.shell.preferences_file import PreferencesFile

KILLED_WHILE_SAVING = """
import os, signal
from numadeck_gui.shell.preferences import Preferences, write_preferences
os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
write_preferences(Preferences(system_prompt="New"))
"""


def test_two_windows_keep_each_others_changes_and_save_before_they_close(launch, tiny):
    write_preferences(Preferences(measure_bandwidth=False, model_folders=("/old", "/kept")))
    first, second = launch(tiny.path), launch(tiny.path)
    second.until(lambda: read_preferences().settings == second.state.settings)
    sampling = first.window.tasks.chat.sampling
    sampling.system.setPlainText("Answer briefly.")
    sampling.fields["top_k"].control.setValue(7)
    first.window.model.library.add_folder("/first")
    first.window.model.library._forget_folder("/old")
    first.session.edit(quant="q4_0")
    first.close()

    second.window.tasks.chat.sampling.fields["seed"].control.setValue(3)
    second.window.model.library.add_folder("/second")
    second.qtbot.waitUntil(lambda: read_preferences().sampling.seed == 3, timeout=30_000)
    second.close()
    saved = read_preferences()
    assert saved.model_folders == ("/kept", "/first", "/second")
    assert (saved.system_prompt, saved.sampling.top_k) == ("Answer briefly.", 7)
    assert saved.settings == first.state.settings


def test_machines_merge_one_by_one_and_an_old_change_is_not_made_again():
    rack, desk = parse_remote("rack"), parse_remote("desk")
    files = PreferencesFile(), PreferencesFile()
    first, second = (file.read() for file in files)
    for preferences, folder in ((first, "/first"), (second, "/second")):
        preferences.visit(rack)
        preferences.of(rack).model_folders = (folder,)
        preferences.system_prompt = folder
    first.of(rack).settings = Settings(quant="q4_0")
    first.visit(desk)
    files[0].save(first)
    files[1].save(second)
    files[0].save(first)
    saved = read_preferences()
    assert list(saved.remotes) == ["desk", "rack"]
    assert saved.of(rack).model_folders == ("/first", "/second")
    assert (saved.of(rack).settings.quant, saved.system_prompt) == ("q4_0", "/second")


def test_a_file_that_a_newer_release_wrote_meanwhile_is_left_alone():
    file = PreferencesFile()
    preferences = file.read()
    file.save(preferences)
    preferences_path().write_text('{"version": 2}')
    preferences.system_prompt = "Mine"
    with pytest.raises(StorageError, match="newer"):
        file.save(preferences)
    assert preferences_path().read_text() == '{"version": 2}'
    preferences_path().unlink()
    file.save(preferences)
    assert read_preferences().system_prompt == "Mine"


@pytest.mark.skipif(sys.platform != "linux", reason="others have no nameless files")
def test_a_kill_while_saving_leaves_only_the_old_file():
    write_preferences(Preferences(system_prompt="Old"))
    killed = subprocess.run([sys.executable, "-c", KILLED_WHILE_SAVING])
    assert killed.returncode == -signal.SIGKILL
    assert [path.name for path in user_folder("config").iterdir()] == ["window.json"]
    assert read_preferences().system_prompt == "Old"


@pytest.mark.parametrize("part", ['"workload": {"users": 0}', '"tune": {"budget_s": -1}'])
def test_an_impossible_value_is_reported_as_the_files_fault(part):
    write_preferences(Preferences())
    preferences_path().write_text(f'{{"version": 1, {part}}}')
    with pytest.raises(StorageError, match="cannot be read"):
        read_preferences()
