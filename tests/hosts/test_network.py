"""Real engines on three hosts, reached through ssh and joined by gloo."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest
from numpy.testing import assert_array_equal

import numadeck
from numadeck.backends.spread.survey import forget_surveys
from numadeck.errors import CheckpointError, EngineError
from numadeck.http.switchboard import Switchboard
from numadeck.monitor import Monitor
from numadeck.planning.fit import shard_weight_bytes
from numadeck.protocol.server_report import ServerOptions
from numadeck.runtime.model import Model
from numadeck.runtime.models import Models
from numadeck.settings import DEFAULT_MODEL, Settings
from tests.hosts.rack import HOME, HOSTS
from tests.support.tiny_models import tiny_model, tiny_tokens

pytestmark = pytest.mark.slow

FIRST, MIDDLE, LAST = HOSTS
NAMED_S = 10
RECURRENT = {"num_hidden_layers": 6, "layer_types": ("linear_attention", "full_attention") * 3}
ENDLESS = {"max_tokens": 100_000, "logit_bias": {258: -100}}


def tiny():
    return tiny_model("llama", tokenizer=True, num_hidden_layers=4)


def await_true(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def await_idle(rack, seconds=5):
    await_true(lambda: not (any(map(rack.processes, HOSTS)) or rack.listeners(HOME)), seconds)
    assert [rack.listeners(host) for host in HOSTS] == [[f"{host}:22"] for host in HOSTS]


def greedy(model, prompt):
    pieces = model.generate(prompt, temperature=0, max_tokens=12)
    return [token for piece in pieces for token in piece.tokens]


@pytest.mark.parametrize("kind", ["dense", "experts", "recurrent"])
def test_logits_and_replies_keep_every_bit(rack, kind):
    source = {
        "dense": lambda: DEFAULT_MODEL,
        "experts": lambda: tiny_model("deepseek_v3", tokenizer=True, num_hidden_layers=5).path,
        "recurrent": lambda: tiny_model("qwen3_next", tokenizer=True, **RECURRENT).path,
    }[kind]()
    room = {"quant": "q8_0", "context": 256, "cache_tokens": 2048, "batch": 64}
    tokens, prompts = tiny_tokens(150), [tiny_tokens(9 + 25 * at, seed=at % 2) for at in range(6)]
    with numadeck.load(source, device="cpu", **room) as whole:
        expected = whole.logits(tokens), [greedy(whole, prompt) for prompt in prompts]
    with numadeck.load(source, **room, **rack.settings) as spread, ThreadPoolExecutor(6) as pool:
        assert_array_equal(spread.logits(tokens), expected[0])
        assert list(pool.map(lambda prompt: greedy(spread, prompt), prompts)) == expected[1]
    await_idle(rack)


def test_each_host_holds_and_reads_only_its_share_and_listens_on_one_interface(rack):
    with numadeck.load(DEFAULT_MODEL, quant="fp32", host_layers="2,3,20", **rack.settings) as model:
        runner = model._runner
        shares, proof = runner.preview.review.plan.shares, runner.prove_placement()
        planned = {each.host: sum(shard_weight_bytes(each.plan)) for each in shares[:-1]}
        held = {host: sum(own.weights.resident.values()) for host, own in proof.hosts.items()}
        assert proof.proven
        assert held == pytest.approx(planned, rel=0.01)
        # Beyond what any engine needs, by the kernel's counts. The file has 16 bits a weight.
        engines = {host: rack.engine(host) for host in HOSTS}
        beside = [own.memory_info().rss - planned[host] for host, own in engines.items()]
        read = [own.io_counters().read_chars - planned[host] // 2 for host, own in engines.items()]
        assert max(planned.values()) - min(planned.values()) > 200 << 20
        assert max(beside) - min(beside) < 30 << 20
        assert max(read) - min(read) < 10 << 20

        for machine in (HOME, *HOSTS):
            own = [each for each in rack.listeners(machine) if not each.endswith(":22")]
            assert [each.rpartition(":")[0] for each in own] == [machine]
    await_idle(rack)


@contextmanager
def killed(rack):
    rack.engine(MIDDLE).kill()
    yield


@contextmanager
def frozen(rack):
    rack.engine(MIDDLE).send_signal(signal.SIGSTOP)
    yield


@contextmanager
def unplugged(rack):
    rack.run(HOME, "ip link set port3 down")
    try:
        yield
        await_true(lambda: all(p.name() == "sshd" for p in rack.processes(MIDDLE)), 30)
    finally:
        rack.run(HOME, "ip link set port3 up")


@contextmanager
def cut_from_its_neighbour(rack):
    """ssh still reaches it."""
    rack.run(FIRST, f"ip route add blackhole {MIDDLE}")
    try:
        yield
    finally:
        rack.run(FIRST, f"ip route delete blackhole {MIDDLE}")


@contextmanager
def stuck_in_a_step(rack):
    (rack.folder / MIDDLE / "stick").touch()
    yield
    (rack.folder / MIDDLE / "stick").unlink()


STICKING = """
import os, time
from numadeck.backends.spread.station import Station
run = Station.run
Station.run = lambda *given: time.sleep(600) if os.path.exists(os.path.expanduser("~/stick")) else run(*given)
"""  # noqa: E501


@pytest.mark.parametrize(
    "fault", [killed, frozen, unplugged, cut_from_its_neighbour, stuck_in_a_step]
)
def test_a_host_that_fails_is_named_and_nothing_is_left_running(rack, fault):
    rack.install(MIDDLE, STICKING)
    with numadeck.load(tiny().path, context=8192, **rack.settings) as model:
        replies = [model.generate([at + 1], **ENDLESS) for at in range(2)]
        assert all(next(each).tokens for each in replies)
        with fault(rack):
            since = time.monotonic()
            for reply in replies:
                with closing(reply), pytest.raises(EngineError, match=MIDDLE) as raised:
                    list(reply)
            assert time.monotonic() - since < NAMED_S
            assert LAST not in raised.value.cause
            with pytest.raises(EngineError, match=MIDDLE):
                model.logits([1])
        await_idle(rack, 30)


@pytest.mark.parametrize(
    ("prelude", "words"),
    [
        ("import numadeck; numadeck.__version__ = '0.0.1'", "is numadeck 0.0.1"),
        ("import importlib.metadata as m; m.version = lambda name: '1.0.0'", "has torch 1.0"),
    ],
)
def test_another_version_is_named(rack, prelude, words):
    forget_surveys()
    rack.install(LAST, prelude)
    try:
        with pytest.raises(EngineError, match=f"{LAST}.*{words}"):
            numadeck.load(tiny().path, **rack.settings)
    finally:
        rack.install(LAST)
    await_idle(rack)


def test_other_weights_are_named(rack, monkeypatch):
    other = tiny_model("llama", tokenizer=True, num_hidden_layers=4, seed=1)
    for machine in (HOME, *HOSTS):
        shutil.copytree((other if machine == MIDDLE else tiny()).path, rack.folder / machine / "m")
    monkeypatch.setenv("HOME", str(rack.folder / HOME))
    with pytest.raises(CheckpointError, match=f"{MIDDLE}: Its copy of m has other weights"):
        numadeck.load("~/m", **rack.settings)
    await_idle(rack)


def test_hosts_that_cannot_reach_each_other_are_named(rack):
    with (
        cut_from_its_neighbour(rack),
        pytest.raises(EngineError, match=f"TCP connection with.*{MIDDLE}"),
    ):
        numadeck.load(tiny().path, **rack.settings)
    await_idle(rack, 60)  # gloo keeps its port until it has given up too.


def test_the_command_line_traces_the_links_and_its_death_ends_the_hosts(rack):
    flags = ["--hosts", ",".join(HOSTS), "--host-program", "~/numadeck", "--device", "cpu"]
    command = [sys.executable, "-m", "numadeck"]
    done = subprocess.run([*command, "trace", tiny().path, "--json", *flags], capture_output=True)
    assert (done.returncode, b"network that you trust" in done.stderr) == (0, True), done.stderr
    assert {part["name"]: part["seconds"] for part in json.loads(done.stdout)["parts"]}["links"] > 0
    await_idle(rack)

    endless = ["bench", tiny().path, "--repeats", "1000", "--decode", "4000", *flags]
    with subprocess.Popen([*command, *endless], stderr=subprocess.DEVNULL) as process:
        await_true(lambda: len(rack.listeners(LAST)) == 2, 120)
        os.kill(process.pid, signal.SIGKILL)
    await_idle(rack)


def test_a_long_proof_is_no_stall(rack):
    slow = "from numadeck.backends.native.backend import NativeBackend as B; import time\n"
    rack.install(LAST, f"{slow}own = B.regions; B.regions = lambda b: time.sleep(9) or own(b)")
    try:
        with numadeck.load(tiny().path, **rack.settings) as model:
            assert model._runner.prove_placement().hosts[LAST].measured
    finally:
        rack.install(LAST)


def test_a_server_reconnects_for_the_next_request(rack):
    models = Models()
    with closing(Switchboard(models, ServerOptions())) as switchboard:
        first = switchboard.start_with(Settings(str(tiny().path), **rack.settings), Monitor())
        expected = greedy(Model(first), [1, 2, 3])
        rack.engine(MIDDLE).kill()
        await_true(lambda: first.failure, NAMED_S)
        with switchboard.lease("", Monitor()) as second:
            assert second is not first
            assert greedy(Model(second), [1, 2, 3]) == expected
    await_idle(rack)
