"""How the engine process starts, is interrupted and ends."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

import numadeck
from numadeck.protocol import commands, events
from numadeck.protocol.bench_report import Workload
from numadeck.protocol.client import LOCAL_ENGINE, EngineClient
from tests.service.waiting import TIMEOUT_S, only, until, until_a, until_result

# Blocks for ever inside C, holding the GIL, as a misbehaving library might.
STUCK = "print('stuck', flush=True); ctypes.PyDLL(None).pause()"


def engine_whose_unload_does(code):
    script = (
        "import ctypes, os, sys\n"
        "from numadeck.service.state import EngineState\n"
        f"def unload(self, job, name): {code}\n"
        "EngineState.unload = unload\n"
        "import numadeck.service.__main__"
    )
    return [sys.executable, "-c", script]


def has_ended(process):
    deadline = time.monotonic() + TIMEOUT_S
    while time.monotonic() < deadline:
        try:
            if process.status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.02)
    process.kill()
    return False


def test_prints_and_banners_become_log_events():
    noise = (
        "print('python'); os.write(1, b'raw \\xff\\n'); libc = ctypes.CDLL(None); "
        "libc.puts(b'from C'); libc.fflush(None); print('input:', repr(sys.stdin.read()))"
    )
    wrapper = ["sh", "-c", 'echo Welcome; exec "$@"', "sh"]
    with EngineClient([*wrapper, *engine_whose_unload_does(noise)]) as client:
        seen = []
        assert isinstance(client.call(commands.Unload(), seen.append), events.Done)
        while len(only(seen, events.Log)) < 5:
            seen += until_a(client, events.Log)
    lines = [log.text for log in only(seen, events.Log)]
    assert lines == ["Welcome", "python", "raw \ufffd", "from C", "input: ''"]


@pytest.mark.parametrize(
    ("number", "cause"), [(signal.SIGKILL, "out of memory"), (signal.SIGSEGV, "crashed (SIGSEGV)")]
)
def test_a_killed_engine_is_explained_and_restarts(client, tiny, number, cause):
    client.call(commands.Load(tiny))
    running = client.send(commands.Bench(Workload(8, 8, repeats=100_000)))
    until(client, lambda event: event.id == running)
    os.kill(client.pid, number)
    seen = until_a(client, events.EngineEnded)
    [failed] = only(seen, events.Failed)
    assert (failed.id, failed.kind, seen[-1].to_cancel) == (running, "EngineError", False)
    assert cause in failed.cause == seen[-1].cause
    assert client.call(commands.Load(tiny)).facts.has_tokenizer


def test_work_that_ignores_a_cancel_ends_the_engine():
    with EngineClient(engine_whose_unload_does(STUCK)) as client:
        stuck = client.send(commands.Unload())
        until_a(client, events.Log)
        process = psutil.Process(client.pid)
        client.cancel()
        assert until_result(client, stuck)[-1].kind == "CancelledError"
        assert until_a(client, events.EngineEnded)[-1].to_cancel
        assert not process.is_running()
        assert isinstance(client.call(commands.ClearCompileCache()), events.Done)


def test_closing_ends_even_a_stuck_engine():
    client = EngineClient(engine_whose_unload_does(STUCK))
    stuck = client.send(commands.Unload())
    until_a(client, events.Log)
    process = psutil.Process(client.pid)
    client.close()
    assert not process.is_running()
    assert until_result(client, stuck)[-1].kind == "CancelledError"
    assert client.next_event() is client.next_event() is None
    with pytest.raises(numadeck.EngineError, match="closed"):
        client.send(commands.Unload())


@pytest.mark.skipif(sys.platform != "linux", reason="needs the parent-death signal")
def test_a_stuck_engine_ends_with_its_parent():
    script = (
        "from numadeck.protocol import client, commands, events\n"
        f"engine = client.EngineClient({engine_whose_unload_does(STUCK)})\n"
        "engine.call(commands.Unload(), lambda event: isinstance(event, events.Log)"
        " and print(engine.pid, flush=True))"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        engine = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    assert has_ended(engine)


@pytest.mark.parametrize("command", [LOCAL_ENGINE, (sys.executable, "-m", "numadeck", "engine")])
def test_the_engine_ends_with_its_input(command):
    done = subprocess.run(command, input=b"", capture_output=True, timeout=TIMEOUT_S)
    assert (done.returncode, done.stderr) == (0, b"")
    assert done.stdout.startswith(f"numadeck engine {numadeck.__version__}\n".encode())


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (["/no/such/program"], "could not be started"),
        (["sh", "-c", "echo No route >&2; exit 255"], "status 255.*No route"),
        (["sh", "-c", "echo numadeck engine 0.0.0; cat"], "is numadeck 0.0.0"),
    ],
)
def test_an_engine_that_cannot_serve_says_why(command, cause):
    with EngineClient(command) as client, pytest.raises(numadeck.EngineError, match=cause):
        client.call(commands.Unload())


def test_a_bug_fails_only_its_command():
    with EngineClient(engine_whose_unload_does("1 / 0")) as client:
        with pytest.raises(numadeck.EngineError, match="ZeroDivisionError"):
            client.call(commands.Unload())
        pid = client.pid
        client.call(commands.ClearCompileCache())
        assert client.pid == pid
