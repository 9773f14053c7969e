import os
import shutil
import subprocess
import sys
import threading

import psutil
import pytest
from PySide6.QtCore import Qt
from PySide6.QtWidgets import QLabel

from numadeck.errors import DeviceError
from numadeck.protocol.events import Progress, Sample
from numadeck_gui.link.requests import Request
from numadeck_gui.model.telemetry import Telemetry
from numadeck_gui.shell import display
from numadeck_gui.widgets.text import tip

GIB = 1 << 30


def run_script(name, *arguments, **environment):
    command = [sys.executable, "-m", "tests.gui.scripts", name, *map(str, arguments)]
    result = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stderr
    assert "Traceback" not in result.stderr
    return result.stdout


@pytest.mark.skipif(sys.platform != "linux", reason="other systems always have a display")
def test_no_display_or_library_gives_a_message(monkeypatch):
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM"):
        monkeypatch.delenv(name, raising=False)
    result = subprocess.run([sys.executable, "-m", "numadeck"], capture_output=True, text=True)
    assert result.returncode == 1
    assert "no display" in result.stderr

    monkeypatch.setenv("DISPLAY", ":0")
    monkeypatch.setitem(display._X11_LIBRARIES, "libxcb-absent.so.0", "libxcb-absent0")
    with pytest.raises(DeviceError, match=r"apt-get install.* libxcb-absent0"):
        display.check_display()


@pytest.mark.parametrize("stage", ["load", "run"])
def test_closing_during_work_exits_cleanly(tiny, stage):
    assert not psutil.pid_exists(int(run_script("close_during", stage, tiny.path)))


@pytest.fixture
def stalling(hub, tiny):
    """A hub id whose headers arrive, and whose weights stop short."""
    folder = shutil.copytree(tiny.path, hub.root / "some" / "model")
    hub.cut_after, hub.stall = (folder / "model.safetensors").stat().st_size * 9 // 10, True
    return "some/model"


def test_closing_during_a_download_exits_cleanly(stalling, hub):
    assert not psutil.pid_exists(int(run_script("close_during", "download", stalling)))
    assert not list(hub.cache.rglob("snapshots/*/model.safetensors"))


def test_a_hub_model_is_planned_first_and_its_download_can_be_cancelled(launch, stalling, hub):
    app = launch(stalling)
    assert "to download" in app.window.model.family.text()
    app.window.toolbar.load.click()
    app.until(lambda: hub.stalled.is_set() and app.window.footer.bar.isVisible())
    app.click(app.window.toolbar.cancel)
    assert app.state.model is None
    assert app.messages() == []
    hub.cut_after = None
    app.load()
    assert app.state.model_name == "model"


def test_double_scale_and_a_decimal_comma_change_nothing(tiny):
    output = run_script("inspect_layout", tiny.path, QT_SCALE_FACTOR="2")
    assert output.splitlines() == ["ratio 2.0", "temperature 0.25 0.5", "fits True", "clipped []"]


def test_large_byte_counts_and_hours_of_samples(launch, tiny):
    app = launch(tiny.path)
    app.close()  # From here on, the samples are the test's own.
    app.window.show()
    footer, board = app.window.footer, app.window.dashboard
    work = Request(print, print, title="Loading")
    work.advance(Progress("Reading", 0, 400 * GIB, "bytes"), now=0)
    work.advance(Progress("Reading", 100 * GIB, 400 * GIB, "bytes"), now=10)
    footer.show_work(work)
    assert footer.bar.value() * 4 == footer.bar.maximum()
    assert footer.amount.text() == "100 GiB of 400 GiB · 10 GiB/s · 30 s left"

    items = []
    app.state.telemetry = telemetry = Telemetry(lambda: now)
    for now in range(3 * 3600):
        if now % 100 == 0:
            telemetry.mark("load")
        nodes = {0: (100 + now % 7) * GIB, 1: 50 * GIB}
        sample = Sample(now, sum(nodes.values()), nodes, 512 * GIB, decode_tps=20.0)
        telemetry.add(sample)
        if now % 1000 == 999:
            board.refresh()
            items.append(len(board.memory_chart.plot.items + board.throughput_chart.plot.items))
    assert len(telemetry.memory) + len(telemetry.work) + len(telemetry.marks) < 1000
    assert max(items[5:]) <= max(items[:5])
    assert board.memory_chart.areas[1].yData.max() == 156


@pytest.mark.slow
def test_a_hundred_loads_keep_the_window_flat(launch, tiny):
    app = launch(tiny.path)
    sizes = []
    for _ in range(100):
        app.load()
        app.click(app.window.toolbar.unload)
        sizes.append(psutil.Process().memory_info().rss)
    assert sizes[-1] - sizes[10] < 30 << 20


def test_markup_stays_text(launch, tiny, tmp_path):
    markup = "<img src=x.png><b>bold"
    app = launch(shutil.copytree(tiny.path, tmp_path / markup))
    app.load()
    app.say(markup)
    assert app.window.tasks.chat.transcript.views[0].prompt.toPlainText() == markup
    assert markup in app.reply().footnote.text()
    assert "<img" not in tip(markup)
    labels = [label for label in app.window.findChildren(QLabel) if markup in label.text()]
    assert {label.textFormat() for label in labels} == {Qt.TextFormat.PlainText}


def test_cycles_are_collected_on_the_windows_thread_alone(launch, tiny):
    app, freed_on = launch(tiny.path), []

    class Cycle:
        def __init__(self):
            self.own = self

        def __del__(self):
            freed_on.append(threading.current_thread())

    other = threading.Thread(target=lambda: all(Cycle() for _ in range(5000)))
    other.start()
    other.join()
    app.until(lambda: len(freed_on) == 5000)
    assert set(freed_on) == {threading.main_thread()}
