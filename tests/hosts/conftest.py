import os

import pytest

from tests.hosts.rack import Rack


@pytest.fixture(scope="module")
def _rack(tmp_path_factory):
    if os.getuid():
        pytest.skip("only root can make network namespaces with an sshd in each")
    with Rack(tmp_path_factory.mktemp("rack")).running() as rack:
        yield rack


@pytest.fixture
def rack(_rack, _own_home, monkeypatch):
    """Its machines are alike, so they share one measurement."""
    monkeypatch.setenv("NUMADECK_HOME", str(_rack.folder / "home"))
    return _rack
