"""The server inside the engine process, and behind `numadeck serve`."""

import json
import signal
import subprocess
import sys

import openai
import pytest

from numadeck.errors import SettingsError
from numadeck.monitor import Monitor
from numadeck.protocol import commands, events
from numadeck.protocol.client import EngineClient
from numadeck.protocol.server_report import ServerOptions
from numadeck.records.history import History
from numadeck.settings.sampling import Sampling
from tests.service.waiting import only, until, until_result
from tests.serving.clients import ENDLESS, HELLO, TIMEOUT_S, client_for, eventually, fetch

START = commands.StartServer(ServerOptions(port=0))
CHAT = commands.Chat(tuple(HELLO), Sampling(max_tokens=9, temperature=0))


@pytest.fixture
def engine():
    with EngineClient(cancel_grace_s=60) as client:
        yield client


def test_the_server_outlives_models_and_shares_them(engine, settings):
    url = engine.call(START).status.url
    with pytest.raises(SettingsError, match="already runs"):
        engine.call(START)
    assert fetch(url, "/health")[0] == fetch(url, "/v1/completions", ENDLESS)[0] == 503
    engine.call(commands.Load(settings))
    with client_for(url) as api:
        stream = api.completions.create(**ENDLESS, stream=True)
        until(engine, lambda event: isinstance(event, events.Sample) and event.decode_tps)
        eventually(lambda: engine.call(commands.DescribeServer()).status.running == 1)

        # A chat gets a seat although the served request has more choices than there are seats.
        assert engine.call(CHAT).stats.generated_tokens == 9
        eventually(lambda: engine.call(commands.DescribeServer()).status.running == 1)

        engine.call(commands.Load(settings))
        with pytest.raises(openai.APIError, match="unloaded"):
            list(stream)
        chat = engine.send(CHAT)
        served = api.chat.completions.create(model="", messages=HELLO, max_tokens=9, temperature=0)
    seen = until_result(engine, chat)
    assert seen[-1].text == served.choices[0].message.content
    while not any(change.status.served for change in only(seen, events.ServerChanged)):
        seen += until(engine, lambda event: isinstance(event, events.ServerChanged))
    last = [each for change in only(seen, events.ServerChanged) for each in change.finished][-1]
    assert (last.route, last.status, last.generated_tokens) == ("/v1/chat/completions", 200, 9)

    assert engine.call(commands.StopServer()).status is None
    with pytest.raises(ConnectionRefusedError):
        fetch(url, "/health")
    [period] = [run for run in History().runs() if "requests" in run.metrics]
    assert (period.metrics["requests"], period.metrics["generated_tokens"]) == (1, 9)
    assert len(period.samples["decode_tps"]) == 1


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_the_command_serves_until_interrupted(settings, monkeypatch, ending):
    monkeypatch.setenv("NUMADECK_API_KEY", "s3cret")
    flags = ["--port", "0", "--threads", "1", "--device", "cpu", "--json"]
    command = [sys.executable, "-m", "numadeck", "serve", settings.model, *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            url = json.loads(process.stdout.readline())["url"]
            assert fetch(url, "/v1/models")[0] == 401
            with client_for(url, "s3cret") as api:
                for _ in range(20):
                    reply = api.completions.create(model="", prompt="abc", max_tokens=1)
                    assert reply.usage.total_tokens == 4
                stream = api.completions.create(**ENDLESS, stream=True)
                next(stream)
                process.send_signal(ending)
                with pytest.raises(openai.APIError, match="interrupted"):
                    list(stream)
            assert b"Traceback" not in process.communicate(timeout=TIMEOUT_S)[1]
            assert process.returncode == 128 + ending
            assert [run.metrics["requests"] for run in History().runs()] == [20]
        finally:
            process.kill()


def test_the_history_gets_one_run_for_all_requests_and_no_text(start_server):
    server = start_server()
    with client_for(server.url) as api:
        for _ in range(2):
            list(api.completions.create(model="", prompt="xyzzy", max_tokens=2, stream=True))
            server.periods.save(Monitor(), now=True)
    [run] = History().runs()
    assert (run.kind, run.metrics["requests"], run.metrics["prompt_tokens"]) == ("serve", 2, 10)
    assert b"xyzzy" not in History().path.read_bytes()
