import threading

import pytest

from tests.checkpoints.local_hub import LocalHub


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub of the test's own, with an empty cache in `hub.cache`."""
    with LocalHub(tmp_path / "served") as server:
        server.cache = tmp_path / "cache"
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_HUB_CACHE", str(server.cache))
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.released.set()
        server.shutdown()
