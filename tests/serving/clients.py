import contextlib
import http.client
import json
import time
from urllib.parse import urlsplit

import openai

from numadeck.http.server import HttpServer
from numadeck.monitor import Monitor
from numadeck.protocol.server_report import ServerOptions
from numadeck.runtime.models import Models
from numadeck.settings import Settings

TIMEOUT_S = 120
LONG_CONTEXT = 32768
HELLO = [{"role": "user", "content": "Hello"}]
# Far more work than any test waits for.
ENDLESS = {"model": "any", "prompt": "Once", "max_tokens": LONG_CONTEXT, "temperature": 0, "n": 128}


def client_for(url, key="unused"):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(
        base_url=url, api_key=key, max_retries=0, timeout=TIMEOUT_S, http_client=direct
    )


def sent(url, path, body=None, headers=None):
    """A connection whose request is under way."""
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=TIMEOUT_S)
    data = json.dumps(body) if isinstance(body, dict) else body
    connection.request("GET" if body is None else "POST", path, data, headers or {})
    return connection


def fetch(url, path, body=None, headers=None):
    with contextlib.closing(sent(url, path, body, headers)) as connection:
        response = connection.getresponse()
        return response.status, response.read().decode()


def eventually(condition):
    deadline = time.monotonic() + TIMEOUT_S
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return value


@contextlib.contextmanager
def serving(*paths, library=None, settings=None, **options):
    """A server of its own for these models."""
    server = HttpServer(
        ServerOptions(port=0, library=library is not None, **options), Models(), library
    )
    try:
        for path in paths:
            chosen = {"device": "cpu", "threads": 1} | (settings or {})
            server.switchboard.start_with(Settings(str(path), **chosen), Monitor())
        server.start()
        yield server
    finally:
        server.stop()
        server.switchboard.close()


def models_of(*runners):
    models = Models()
    for runner in runners:
        models.add(runner)
    return models
