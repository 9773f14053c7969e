import json
import re
import shutil
from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace
from PySide6.QtCore import Qt
from PySide6.QtWidgets import QAbstractButton, QAbstractSpinBox, QComboBox

from numadeck.errors import StorageError
from numadeck.formats import QUANTS
from numadeck.hardware.device_report import DeviceSample
from numadeck.hardware.devices import ResolvedDevice
from numadeck.protocol.events import Sample
from numadeck_gui.shell import theme
from numadeck_gui.shell.preferences import preferences_path, read_preferences
from numadeck_gui.widgets.chips import Chip
from numadeck_gui.widgets.controls import Button, Entry
from tests.planning.machines import FakeNode, cores, machine, two_sockets


def test_each_format_shows_the_ceiling_that_choosing_it_gives(launch):
    app = launch("random:small")
    app.session.measure_bandwidth()
    app.settle()
    chip = app.window.quantization.formats.chips["q4_0"]
    promised = float(re.search(r"≤([\d,.]+)/s", chip.face.detail)[1].replace(",", ""))
    assert "Estimated" in chip.toolTip()
    app.click(chip)
    assert promised == pytest.approx(
        app.state.ceiling_of(app.state.preview).tokens_per_second, abs=1
    )


def test_fit_follows_the_controls_and_changes_are_marked(launch, tiny):
    app = launch(tiny.path)
    panel, chips = app.window.quantization, app.window.quantization.formats.chips
    before = panel.bars.pools[0]
    assert list(chips) == ["auto", "q8_0", "q5_k", "q4_k", "q4_0"]
    app.click(panel.formats.toggle)
    chips = panel.formats.chips
    assert set(chips) == {"auto", *QUANTS}
    app.click(chips["fp32"])
    assert panel.bars.pools[0].weight_bytes > 2 * before.weight_bytes
    app.load()
    assert panel.marker.text() == ""
    app.click(chips["q4_0"])
    assert "quant" in panel.marker.text()
    app.click(chips["fp32"])
    assert panel.marker.text() == ""
    app.click(panel.formats.toggle)
    assert panel.formats.chips["fp32"].isChecked()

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
    buttons = app.window.findChildren(Button) + app.window.findChildren(Chip)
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


def test_tab_reaches_every_control_of_every_tab(launch, tiny):
    app = launch(tiny.path)
    window, chat = app.window, app.window.tasks.chat
    app.load()
    app.say("Hello")
    app.click(chat.toggle)
    for at in reversed(range(window.tabs.count())):
        window.tabs.setCurrentIndex(at)
        app.settle()
        kinds = QAbstractButton, QAbstractSpinBox, QComboBox, Entry
        controls = [each for kind in kinds for each in window.findChildren(kind)]
        usable = {each for each in controls if each.isVisible() and each.isEnabled()}
        window.toolbar.load.setFocus()
        visited = []
        while window.toolbar.load not in visited and len(visited) < 200:
            window.focusNextChild()
            visited.append(window.focusWidget())
        assert [each.accessibleName() for each in usable - set(visited)] == []
    wanted = chat.transcript, chat.new_chat, chat.toggle, chat.composer, chat.send
    assert tuple(each for each in visited if each in wanted) == wanted


def test_the_first_releases_preferences_still_open(launch):
    shutil.copy(Path(__file__).parent / "samples" / "window-1.json", preferences_path())
    written = json.loads(preferences_path().read_text())
    assert_holds(json.loads(msgspec.json.encode(read_preferences())), written)
    app = launch()
    assert app.state.settings.model == "random:small"
    assert app.window.quantization.formats.chips["q4_0"].isChecked()
    assert app.window.tabs.currentWidget() is app.window.serve
    assert theme.current() is theme.LIGHT
    assert app.messages() == []


def assert_holds(read, written):
    """Later releases may add fields, but must not lose any."""
    for name, value in written.items():
        if isinstance(value, dict):
            assert_holds(read[name], value)
        else:
            assert read[name] == value, name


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


def test_a_machine_with_gpus_gets_cards_peers_and_curves(launch, tiny):
    app = launch(tiny.path)
    app.close()  # The hardware is absent, so the reports are the test's own.
    app.window.show()
    report, gib = app.state.machine, 1 << 30
    cpu = report.devices.cards[-1]
    gpus = [replace(cpu, name=f"cuda:{at}", kind="cuda", lacks={}) for at in range(2)]
    peers = {"peer_names": ("cuda:0", "cuda:1"), "peer_access": ((True, True), (False, True))}
    devices = replace(report.devices, cards=(*gpus, cpu), absent={}, **peers)
    resolved = ResolvedDevice("cuda:0", "cuda", backend="torch")
    app.state.machine = replace(report, devices=devices, resolved=resolved, topology=two_sockets())
    app.session.changed.emit()
    app.window.device.more.click()
    page = app.window.device.dialog.accelerators
    assert app.window.device.devices.chips["auto"].face.detail == "→ CUDA:0"
    assert "native" in app.window.device.node_cards.chips[1].toolTip()
    assert all(button.isEnabled() for button in page.buttons.values())
    assert [page.peers.model().index(*at).data() for at in ((0, 2), (1, 1))] == ["yes", "no"]

    app.session.mark("load")
    for used in (1, 8):
        device = DeviceSample("cuda:0", used * gib, used * gib, used * gib, 24 * gib, 50.0)
        app.state.telemetry.add(Sample(used, gib, {0: gib}, 64 * gib, device))
    app.window.dashboard.refresh()
    chart = app.window.dashboard.memory_chart
    assert chart.device_curves["cuda:0"].yData[-1] == 8
    assert chart.utilization_curve.isVisible()
    assert app.window.dashboard.memory.figure == "8 GiB"


def test_four_nodes_get_the_charts_room_in_a_small_window(launch, tiny):
    app = launch(tiny.path)
    app.close()  # As above.
    window = app.window
    window.show()
    topology = machine({node: FakeNode(cores(16 * node, 16), 64) for node in range(4)})
    app.state.machine = replace(app.state.machine, topology=topology)
    window.tabs.setCurrentWidget(window.placement)
    app.until(window.dashboard.isHidden)
    app.until(lambda: window.placement.page.verticalScrollBar().maximum() == 0)
    window.resize(1920, 1080)
    app.until(window.dashboard.isVisible)
