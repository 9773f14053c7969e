import contextlib

import psutil
import pytest

from numadeck.errors import EngineError, SettingsError
from numadeck.monitor import Monitor
from numadeck.protocol import commands, events
from numadeck.protocol.remote import connect, parse_remote
from numadeck.settings.sampling import Sampling
from tests.service.waiting import until_a
from tests.serving.clients import eventually


@pytest.mark.parametrize(
    ("address", "login"),
    [
        (" rack ", ("--", "rack")),
        ("me@corp@rack-1.lan:2222", ("-p", "2222", "--", "me@corp@rack-1.lan")),
        ("ssh://me@[::1]:22", ("-p", "22", "--", "me@::1")),
    ],
)
def test_addresses(address, login):
    assert parse_remote(address).login == login


@pytest.mark.parametrize(
    "address", ["", "-v", "-oUser=x@h", "me@-v", "a b", "h;x", "$(x)@h", "`x`", "h\nx", "h:0", "%h"]
)
def test_an_address_is_never_an_option_or_shell_text(address):
    with pytest.raises(SettingsError):
        parse_remote(address)


def started_engine(client):
    client.start()
    return psutil.Process(until_a(client, events.Ready)[-1].pid)


def has_ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.slow
def test_a_remote_engine_runs_reconnects_and_ends(sshd, settings, runner):
    sampling = Sampling(max_tokens=8, temperature=0)
    with connect(sshd.remote) as client:
        first = started_engine(client)
        assert "sshd" in [parent.name()[:4] for parent in first.parents()]
        client.call(commands.Load(settings))
        expected = "".join(piece.text for piece in runner.generate("Hi", sampling, Monitor()))
        assert client.call(commands.Generate("Hi", sampling)).text == expected

        sshd.cut()
        assert "was lost" in until_a(client, events.EngineEnded)[-1].cause
        eventually(lambda: has_ended(first))
        second = started_engine(client)
        assert client.call(commands.DescribeMachine()).machine
    eventually(lambda: has_ended(second))


@pytest.mark.slow
def test_keep_alives_hold_an_idle_link_and_silence_ends_both_sides(sshd):
    with connect(sshd.remote, patience_s=4) as client:
        engine = started_engine(client)
        began = until_a(client, events.Sample)[-1].time_s
        while until_a(client, events.Sample)[-1].time_s < began + 5:
            assert not has_ended(engine)
        sshd.is_silent = True
        assert "was lost" in until_a(client, events.EngineEnded)[-1].cause
        eventually(lambda: has_ended(engine))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "emptied", "expected"),
    [
        (None, None, "has no program"),
        ("echo numadeck engine 0.0.1; cat", None, "is numadeck 0.0.1, and this is"),
        ("echo 'No module named numpy' >&2; exit 1", None, "before the engine started.*numpy"),
        (None, "authorized", "refused the login.*ssh-copy-id"),
        (None, "known", "host key .* not known"),
    ],
)
def test_a_failure_to_connect_is_explained(sshd, script, emptied, expected):
    program = sshd.script("other", script) if script else f"{sshd.folder}/absent"
    if emptied:
        (sshd.folder / emptied).write_text("")
    remote = parse_remote(sshd.address, program)
    with connect(remote) as client, pytest.raises(EngineError, match=expected):
        client.call(commands.DescribeMachine())
