"""The queue, disconnects, and who may ask."""

import json
from urllib.parse import urlsplit

import openai
import pytest

from numadeck.errors import SettingsError
from numadeck.monitor import Monitor
from numadeck.service.http.bodies import BODY_BYTES
from numadeck.service.http.server import HttpServer
from numadeck.service.server_report import ServerOptions
from tests.serving.clients import ENDLESS, client_for, eventually, fetch, sent

PATH = "/v1/completions"
SHORT = {"model": "any", "prompt": "a", "max_tokens": 2}


def test_a_full_queue_refuses_and_a_leaver_frees_its_place(start_server, turnstile):
    server = start_server(queue=2)
    with turnstile.held(Monitor()), client_for(server.url) as api:
        staying, leaving = sent(server.url, PATH, SHORT), sent(server.url, PATH, ENDLESS)
        eventually(lambda: turnstile.waiting == 2)
        with pytest.raises(openai.RateLimitError) as refusal:
            api.completions.create(**SHORT)
        assert refusal.value.response.headers["retry-after"]
        leaving.close()
        eventually(lambda: turnstile.waiting == 1)
    assert staying.getresponse().status == 200
    staying.close()
    eventually(lambda: server.status().served)
    assert [each.status for each in server.take_finished()] == [429, 499, 200]


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_cancels_running_work(start_server, turnstile, runner, stream):
    server, before = start_server(), runner.meter.totals.decode_tokens
    connection = sent(server.url, PATH, {**ENDLESS, "stream": stream})
    eventually(lambda: runner.meter.totals.decode_tokens > before)
    connection.close()
    assert fetch(server.url, PATH, SHORT)[0] == 200
    assert server.take_finished()[0].status == 499


def test_stopping_ends_a_stream_with_an_error_and_frees_the_port(start_server, runner, turnstile):
    server = start_server()
    with client_for(server.url) as api:
        stream = api.completions.create(**ENDLESS, stream=True)
        server.stop()
        with pytest.raises(openai.APIError, match="interrupted"):
            list(stream)
    eventually(lambda: turnstile.running is None)
    HttpServer(ServerOptions(port=urlsplit(server.url).port), lambda: runner, turnstile).stop()


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]"}, 200),
        ({"Origin": "http://localhost:3000"}, 200),
        ({"Host": "rebound.example"}, 403),
        ({"Host": "127.0.0.1.example"}, 403),
        ({"Origin": "https://localhost.example"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_host_and_origin_must_be_this_machine(server, headers, status):
    assert fetch(server.url, PATH, SHORT, headers)[0] == status
    assert fetch(server.url, "/metrics", None, headers)[0] == status


def test_a_key_guards_everything_but_health(start_server):
    url = start_server(api_key="s3cret").url
    with client_for(url, "s3cret") as right, client_for(url, "s3cre") as wrong:
        assert right.completions.create(**SHORT).usage.prompt_tokens == 1
        with pytest.raises(openai.AuthenticationError):
            wrong.models.list()
    assert [fetch(url, path)[0] for path in ("/health", "/metrics")] == [200, 401]


def test_a_body_past_the_limit_is_refused_stated_or_not(server):
    fitting = json.dumps(SHORT).encode().ljust(BODY_BYTES)
    assert fetch(server.url, PATH, fitting)[0] == 200
    assert fetch(server.url, PATH, fitting + b" ")[0] == 413
    assert fetch(server.url, PATH, iter([fitting, b" "]))[0] == 413


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"address": "0.0.0.0"}, "needs an API key"),
        ({"address": "::"}, "needs an API key"),
        ({"address": ""}, "not an address"),
        ({"port": 70_000}, "no port"),
        ({"queue": -1}, "queue"),
        ({"api_key": "clé"}, "header"),
        ({}, "already in use"),
    ],
)
def test_unusable_options_are_explained(server, turnstile, options, expected):
    taken = {"port": urlsplit(server.url).port}
    with pytest.raises(SettingsError, match=expected):
        HttpServer(ServerOptions(**taken | options), lambda: None, turnstile)
