import gc
import os
import signal

import pytest

from numadeck.hardware.probe import Probe

os.environ.setdefault("QT_QPA_PLATFORM", "offscreen")
if Probe().rule_out("cuda"):
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads it once, as it is imported.
# A shell ignores SIGINT in a background job, and nohup SIGHUP. The commands under test would
# inherit that, whereas a handled signal returns to its default in them.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda number, frame: None)


@pytest.fixture(autouse=True, scope="module")
def _spare_the_collector():
    """Closing a model collects garbage, and would walk all of transformers and torch each time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _own_home(tmp_path_factory, monkeypatch):
    """Keep every test away from the user's settings, history and overrides."""
    for name in [name for name in os.environ if name.startswith("NUMADECK_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("NUMADECK_HOME", str(tmp_path_factory.mktemp("home")))
