import contextlib

import pytest

from numadeck.http.server import HttpServer
from numadeck.monitor import Monitor
from numadeck.protocol.server_report import ServerOptions
from numadeck.runtime.starting import load_runner
from numadeck.settings import Settings
from tests.checkpoints.conftest import hub  # noqa: F401
from tests.serving.clients import LONG_CONTEXT, client_for, models_of
from tests.serving.sshd import sshd  # noqa: F401
from tests.support.tiny_models import tiny_model


@pytest.fixture(scope="session")
def model():
    return tiny_model(tokenizer=True, max_position_embeddings=LONG_CONTEXT)


@pytest.fixture(scope="session")
def settings(model):
    return Settings(str(model.path), device="cpu", threads=1, quant="fp32", context=LONG_CONTEXT)


@pytest.fixture(scope="module")
def runner(settings):
    with contextlib.closing(load_runner(settings, Monitor())) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def server(runner):
    started = HttpServer(ServerOptions(port=0), models_of(runner))
    started.start()
    yield started
    started.stop()


@pytest.fixture
def start_server(runner):
    with contextlib.ExitStack() as stack:

        def start(**options):
            started = HttpServer(ServerOptions(port=0, **options), models_of(runner))
            stack.callback(started.stop)
            started.start()
            return started

        yield start


@pytest.fixture(scope="module")
def api(server):
    with client_for(server.url) as client:
        yield client
