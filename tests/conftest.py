import os

import pytest

os.environ.setdefault("QT_QPA_PLATFORM", "offscreen")


@pytest.fixture(autouse=True)
def _own_home(tmp_path_factory, monkeypatch):
    """Keep every test away from the user's settings, history and overrides."""
    for name in [name for name in os.environ if name.startswith("NUMADECK_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("NUMADECK_HOME", str(tmp_path_factory.mktemp("home")))
