import pytest

from numadeck.protocol.client import EngineClient
from numadeck.settings import Settings
from tests.support.tiny_models import tiny_model


@pytest.fixture
def client():
    """Patient with cancels, so that a busy test machine does not end the engine."""
    with EngineClient(cancel_grace_s=60) as started:
        yield started


@pytest.fixture(scope="session")
def tiny():
    return Settings(model=str(tiny_model(tokenizer=True).path), device="cpu", threads=1)
