"""What only a real X server and window manager show: frames, and X11's own key bindings."""

import os
import shutil
import subprocess

import pytest

from tests.gui.driving import PATIENCE_MS
from tests.gui.test_faults import run_script

_MISSING = [name for name in ("Xvfb", "openbox") if not shutil.which(name)]
pytestmark = [pytest.mark.slow, pytest.mark.skipif(bool(_MISSING), reason=f"needs {_MISSING}")]


@pytest.fixture
def small_desktop(tmp_path, qtbot):
    server = "Xvfb", "-displayfd", "1", "-screen", "0", "1366x768x24", "-nolisten", "tcp"
    with subprocess.Popen(server, stdout=subprocess.PIPE, text=True) as xvfb:
        desktop = {"DISPLAY": f":{xvfb.stdout.readline().strip()}", "QT_QPA_PLATFORM": "xcb"}
        manager = "openbox", "--startup", f"touch {tmp_path}/managed"
        with subprocess.Popen(manager, env=os.environ | desktop) as openbox:
            try:
                qtbot.waitUntil((tmp_path / "managed").exists, timeout=PATIENCE_MS)
                yield desktop
            finally:
                openbox.kill()
                xvfb.terminate()


def test_the_first_window_fits_with_its_frame_and_no_box_takes_its_keys(small_desktop, tiny):
    output = run_script("inspect_desktop", tiny.path, **small_desktop)
    assert output.splitlines() == ["on screen True", "panels fit True", "Ctrl+U True Kept"]
