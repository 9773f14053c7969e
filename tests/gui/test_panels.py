import json
import shutil

import pytest
from PySide6.QtCore import Qt
from PySide6.QtWidgets import QAbstractButton

from numadeck.errors import StorageError
from numadeck_gui import theme
from numadeck_gui.preferences import preferences_path, read_preferences


def test_fit_follows_the_controls_and_changes_are_marked(launch, tiny):
    app = launch(tiny.path)
    panel, chips = app.window.quantization, app.window.quantization.formats.chips
    before = panel.bars.pools[0]
    app.click(chips["fp32"])
    assert panel.bars.pools[0].weight_bytes > 2 * before.weight_bytes
    app.load()
    assert panel.marker.text() == ""
    app.click(chips["q4_0"])
    assert "quant" in panel.marker.text()
    app.click(chips["fp32"])
    assert panel.marker.text() == ""

    app.enter(app.window.device.nodes, "zero")
    [(cause, _)] = app.messages()
    assert "zero" in cause
    assert app.state.settings.nodes == ()


def test_dialogs_edit_settings_and_say_why_not(launch, tiny):
    app = launch(tiny.path)
    app.click(app.window.device.more)
    dialog = app.window.device.dialog
    assert "Only the torch backend" in dialog.backend.compile.toolTip()
    assert json.loads(dialog.accelerators.training.text())["optim"] == "adamw_torch"
    app.qtbot.keyClick(dialog.numa.roles["down"], Qt.Key.Key_End)
    app.settle()
    weights = app.state.preview.review.plan.weights
    assert {weight.store for weight in weights if weight.role == "down"} == {"first"}
    buttons = app.window.findChildren(QAbstractButton)
    assert all(each.toolTip() for each in buttons if not each.isEnabled())

    app.click(app.window.model.tensors)
    table = app.window.model.tensors_dialog.table
    assert table.model().rowCount() == len(tiny.tensors)
    table.search("layers.0 q_proj.weight")
    assert table.model().index(0, 1).data() == "query"


def test_the_library_finds_a_folder_and_chooses_from_it(launch, tiny, tmp_path):
    shutil.copytree(tiny.path, tmp_path / "quokka")
    app = launch(tiny.path)
    app.click(app.window.model.browse)
    library = app.window.model.library
    library.add_folder(str(tmp_path))
    library.search.setText("QUOKKA")
    app.until(lambda: library.table.selected() is not None)
    app.click(library.use)
    assert app.state.preview.settings.model == str(tmp_path / "quokka")


def test_tab_reaches_the_panels_in_order(launch, tiny):
    window = launch(tiny.path).window
    window.toolbar.load.setFocus()
    visited = []
    for _ in range(60):
        window.focusNextChild()
        visited.append(window.focusWidget())
    wanted = (
        window.device.devices.chips["cpu"],
        window.device.threads,
        window.model.address,
        window.quantization.formats.chips["q4_0"],
        window.quantization.context,
        window.tasks.chat.composer,
    )
    places = [visited.index(widget) for widget in wanted]
    assert places == sorted(places)


def test_settings_and_layout_come_back(launch, tiny):
    first = launch(tiny.path, quant="q4_0")
    first.click(first.window.toolbar.switch_theme)
    first.window.tabs.setCurrentWidget(first.window.log)
    first.close()
    second = launch()
    assert second.state.settings == first.state.settings
    assert theme.current() is theme.LIGHT
    assert second.window.tabs.currentWidget() is second.window.log
    assert [path.name for path in preferences_path().parent.iterdir()] == ["window.json"]


def test_damaged_preferences_are_reported_and_left_alone(launch, tiny):
    preferences_path().write_text('{"version": 99}')
    with pytest.raises(StorageError, match="newer"):
        read_preferences()
    preferences_path().write_text("{oops")
    app = launch(tiny.path)
    assert "cannot be read" in app.window.banner.cause.text()
    app.close()
    assert preferences_path().read_text() == "{oops"
