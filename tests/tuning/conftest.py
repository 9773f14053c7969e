import pytest

from numadeck.settings import Settings
from tests.support.tiny_models import tiny_model


@pytest.fixture(scope="session")
def tiny():
    return Settings(model=str(tiny_model(tokenizer=True).path), device="cpu", threads=1)
