import gc

import pytest
from PySide6.QtCore import QEvent, Qt

from numadeck.settings import Settings
from numadeck_gui.shell.preferences import Preferences, write_preferences
from numadeck_gui.shell.window import open_window
from tests.checkpoints.conftest import hub  # noqa: F401 (a fixture)
from tests.gui.driving import Driver
from tests.serving.sshd import sshd  # noqa: F401 (a fixture)
from tests.support.tiny_models import tiny_model


@pytest.fixture(autouse=True, scope="package")
def _collect_again_afterwards():
    """A window leaves collecting to the event loop, which later tests do not run."""
    yield
    gc.collect()
    gc.enable()


@pytest.fixture
def tiny():
    return tiny_model("llama", tokenizer=True)


@pytest.fixture
def launch(qtbot, qapp):
    """Opens real windows, each with a real engine process."""
    write_preferences(Preferences(measure_bandwidth=False))
    drivers = []

    def launch(model=None, **settings):
        given = Settings(model=str(model), **{"threads": 1, **settings}) if model else None
        drivers.append(driver := Driver(open_window(given), qtbot))
        driver.window.showNormal()  # The test screen is small, so it opens maximized.
        driver.window.resize(1366, 768)
        driver.settle()
        return driver

    yield launch
    for driver in drivers:
        # Qt holds a simulated modifier until the next key, and it would alter later selections.
        qtbot.keyRelease(driver.window, Qt.Key.Key_Control)
        driver.close()
        driver.window.deleteLater()
    qapp.sendPostedEvents(None, QEvent.Type.DeferredDelete)
