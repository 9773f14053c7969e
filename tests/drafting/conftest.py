import pytest

from numadeck.runtime.drafting.pacing import Pacer


@pytest.fixture
def always_draft(monkeypatch):
    """How much the real pacer drafts depends on the machine's timing."""
    monkeypatch.setattr(Pacer, "length", lambda self, level, limit: min(limit, 3))
    monkeypatch.setattr(Pacer, "record", lambda *measured: None)
