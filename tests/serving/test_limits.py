"""The queue, disconnects, and who may ask."""

import json
from contextlib import closing
from urllib.parse import urlsplit

import openai
import pytest

from numadeck.errors import SettingsError
from numadeck.http.app import build_app
from numadeck.http.bodies import BODY_BYTES
from numadeck.http.server import HttpServer
from numadeck.monitor import Monitor
from numadeck.protocol.server_report import ServerOptions
from tests.serving.clients import (
    ENDLESS,
    HELLO,
    LONG_CONTEXT,
    client_for,
    eventually,
    fetch,
    models_of,
    sent,
)

PATH = "/v1/completions"
SHORT = {"model": "any", "prompt": "a", "max_tokens": 2}


def test_a_full_queue_refuses_and_a_leaver_frees_its_place(start_server, runner):
    server = start_server(queue=2)
    with runner.exclusive(Monitor()), client_for(server.url) as api:
        staying = [sent(server.url, PATH, SHORT) for _ in range(runner.parallel + 1)]
        leaving = sent(server.url, PATH, ENDLESS)
        eventually(lambda: server.status().waiting == runner.parallel + 2)
        with pytest.raises(openai.RateLimitError) as refusal:
            api.completions.create(**SHORT)
        assert refusal.value.response.headers["retry-after"]
        leaving.close()
        eventually(lambda: server.status().waiting == len(staying))
    for each in staying:
        assert each.getresponse().status == 200
        each.close()
    eventually(lambda: server.status().served == len(staying))
    assert [each.status for each in server.take_finished()] == [429, 499] + [200] * len(staying)


def test_a_waiting_stream_gets_its_headers_and_pings(start_server, runner, monkeypatch):
    server = start_server()
    monkeypatch.setattr(server._serving, "ping_s", 0.01)
    with client_for(server.url) as api:
        with runner.exclusive(Monitor()):
            raw = sent(server.url, PATH, SHORT | {"stream": True})
            response = raw.getresponse()
            assert (response.status, response.readline()) == (200, b": ping\n")
            stream = api.completions.create(**SHORT, stream=True)
            with pytest.raises(openai.BadRequestError) as refusal:
                api.completions.create(model="", prompt="x" * LONG_CONTEXT, stream=True)
            assert refusal.value.code == "context_length_exceeded"
        assert list(stream)[-1].choices[0].finish_reason
    assert response.read().endswith(b"data: [DONE]\n\n")
    raw.close()


@pytest.mark.parametrize("length", [LONG_CONTEXT + 1, 4 * LONG_CONTEXT])
def test_an_overflow_has_the_code_and_words_that_clients_look_for(server, length):
    text = "x" * length
    for path, body in (
        (PATH, {"prompt": text}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": text}]}),
        ("/v1/embeddings", {"input": text}),
    ):
        error = json.loads(fetch(server.url, path, body)[1])["error"]
        assert error["code"] == "context_length_exceeded"
        assert "maximum context length" in error["message"]


def test_refused_requests_are_counted(start_server):
    server, key = start_server(api_key="k"), {"Authorization": "Bearer k"}
    assert fetch(server.url, '/v1/%1b"novel', headers=key)[0] == 404
    assert fetch(server.url, PATH, headers=key)[0] == 405
    assert fetch(server.url, PATH, SHORT)[0] == 401
    metrics = fetch(server.url, "/metrics", headers=key)[1]
    assert 'requests_total{model="",route="other",status="404"} 1' in metrics
    assert f'requests_total{{model="",route="{PATH}",status="401"}} 1' in metrics
    assert server.status().failed == 3
    assert server.take_finished()[0].route == "/v1/%1B%22novel"


def test_bookkeeping_changes_nothing(api):
    request = {"model": "", "max_tokens": 9, "temperature": 0}
    plain = api.chat.completions.create(
        **request, messages=HELLO, extra_body={"repetition_penalty": 2}
    )
    noted = api.chat.completions.create(
        **request,
        messages=[HELLO[0] | {"id": "m1", "cache_control": {"type": "ephemeral"}}],
        prompt_cache_options={"mode": "implicit"},
        prediction={"type": "content", "content": "Hi"},
        extra_body={"cache_prompt": True, "keep_alive": "5m", "repeat_penalty": 2},
    )
    assert noted.choices == plain.choices


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_cancels_running_work(start_server, runner, stream):
    server, before = start_server(), runner.meter.totals.decode_tokens
    connection = sent(server.url, PATH, {**ENDLESS, "stream": stream})
    eventually(lambda: runner.meter.totals.decode_tokens > before)
    connection.close()
    eventually(lambda: not runner.running and server.status().failed)
    assert runner.meter.totals.decode_tokens - before < LONG_CONTEXT - 2
    assert [each.status for each in server.take_finished()] == [499]


def test_stopping_ends_a_stream_with_an_error_and_frees_the_port(start_server, runner):
    server = start_server()
    with client_for(server.url) as api:
        stream = api.completions.create(**ENDLESS, stream=True)
        server.stop()
        with pytest.raises(openai.APIError, match="interrupted"):
            list(stream)
    eventually(lambda: not runner.running)
    HttpServer(ServerOptions(port=urlsplit(server.url).port), models_of(runner)).stop()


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


def test_every_route_is_guarded_and_refuses_in_its_own_shape(start_server):
    server, key = start_server(api_key="k"), {"x-api-key": "k"}
    routes = build_app(server._serving, True).routes
    assert len(routes) >= 18
    for route in routes:
        path, body = route.path, "{}" if "POST" in route.methods else None
        refusals = [(key | {"Host": "evil.example"}, 403), (key | {"Origin": "app://x"}, 403)]
        refusals += [({"x-api-key": "wrong"}, 401)] * (path != "/health")
        refusals += [(key | {"Content-Length": str(BODY_BYTES + 1)}, 413)] * bool(body)
        for headers, status in refusals:
            found, text = fetch(server.url, path, body, headers)
            error = json.loads(text)
            assert found == status, path
            assert isinstance(error["error"], str) == path.startswith("/api/")
            assert (error.get("type") == "error") == path.startswith("/v1/messages")


def test_further_origins_and_hosts_can_be_allowed(start_server):
    url = start_server(allowed_origins=("app://*",), allowed_hosts=("host.docker.internal",)).url
    for headers, status in (
        ({"Origin": "app://obsidian.md"}, 200),
        ({"Host": "host.docker.internal:8000"}, 200),
        ({"Origin": "https://app.example"}, 403),
        ({"Host": "host.docker.internal.example"}, 403),
    ):
        assert fetch(url, PATH, SHORT, headers)[0] == status
    with closing(sent(url, "/v1/models", None, {"Origin": "app://x"})) as connection:
        assert connection.getresponse().headers["access-control-allow-origin"] == "app://x"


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
        ({"allowed_origins": ("*",)}, "any website"),
        ({}, "already in use"),
    ],
)
def test_unusable_options_are_explained(server, options, expected):
    taken = {"port": urlsplit(server.url).port}
    with pytest.raises(SettingsError, match=expected):
        HttpServer(ServerOptions(**taken | options), models_of())
