"""A spread model computes what one machine does, whatever the scheduler asks of it."""

from collections import Counter
from contextlib import closing

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import numadeck
from numadeck.backends.batch import StopFlag
from numadeck.backends.observing import Delay
from numadeck.backends.solo import SoloSequence
from numadeck.monitor import Monitor
from numadeck.planning.plan import PAGE
from numadeck.protocol.bench_report import Workload
from numadeck.runtime.starting import load_runner
from numadeck.settings import Settings
from numadeck.tuning.bench import run_bench
from numadeck.tuning.operation_names import name_operations
from numadeck.tuning.timings import timing
from numadeck.tuning.trace import run_trace
from tests.devices.running import PROMPT, TOKENS, logits_of
from tests.drafting.conftest import always_draft  # noqa: F401 (a fixture)
from tests.drafting.test_replies import reply
from tests.hosts.in_process import Queue, load_spread, machines_like_this
from tests.runtime.crowd import Crowd, Reply, check_random_crowd
from tests.support.prediction import PREDICTING, with_prediction
from tests.support.running import ONE_SHARD, TORCH, load_backend
from tests.support.tiny_cases import CASES, ENCODER_CASES, sampled
from tests.support.tiny_models import tiny_model, tiny_tokens

ROOM = {"context": 400, "cache_tokens": 4 * PAGE, "batch": 48}
# All four of its usual layers share two caches, so nothing could be cut.
DEEPER = {
    "gemma4": {"num_hidden_layers": 6, "layer_types": ["sliding_attention", "full_attention"] * 3}
}
PUBLIC = {"device": "cpu", "quant": "fp32", "threads": 1, "context": 192}


@pytest.fixture
def no_network(monkeypatch):
    monkeypatch.setattr("numadeck.loading.inspection.survey", machines_like_this)
    monkeypatch.setattr("numadeck.backends.spread.circuit.Circuit", Queue)


@pytest.mark.parametrize("case", sampled(CASES))
def test_every_family_keeps_every_bit(case):
    path = tiny_model(case, **DEEPER.get(case, {})).path
    choices = {"quant": "q8_0", "batch": 10, **ONE_SHARD}
    with load_backend(path, **choices) as whole, load_spread(path, **choices) as spread:
        assert len(spread.plan.shares) > 1
        assert_array_equal(logits_of(spread), logits_of(whole))


@pytest.mark.parametrize("case", ENCODER_CASES)
def test_encoders_keep_every_bit(case):
    path, choices = tiny_model(case, task="embed").path, {"task": "embed", **ONE_SHARD}
    with load_backend(path, **choices) as whole, load_spread(path, **choices) as spread:
        own, expected = (SoloSequence(e).forward(TOKENS, hidden=True) for e in (spread, whole))
    assert_array_equal(own.hidden, expected.hidden)


@pytest.mark.parametrize("division", [{}, {"cpu_experts": "all"}])
def test_each_machine_may_have_a_device(division):
    model = tiny_model("qwen2_moe", num_hidden_layers=4)
    with load_spread(model.path, host_layers=(1, 1), **TORCH, **division) as spread:
        assert len(spread.plan.parts) == 3 + bool(division)
        assert_allclose(logits_of(spread), model.logits(TOKENS, PROMPT), atol=1e-3, rtol=0)


@pytest.mark.parametrize("case", ["gemma3", pytest.param("qwen3_5_moe", marks=pytest.mark.slow)])
def test_overlapping_steps_survive_set_backs_evictions_and_cancels(case):
    happened = Counter()
    with load_spread(tiny_model(case).path, quant="q8_0", **ROOM, **ONE_SHARD) as spread:
        for seed in range(2):
            happened += check_random_crowd(spread, seed, 12, drafts=True)
    assert happened.keys() >= {"set_back", "_evict", "_copy_page", "cancel", "accepted", "reused"}


def test_users_are_shared_among_as_many_steps_as_there_are_machines():
    path = tiny_model("llama", num_hidden_layers=4).path
    with load_spread(path, cache_tokens=8 * PAGE, **ONE_SHARD) as spread:
        crowd = Crowd(spread)
        replies = crowd.add(*(Reply([user + 1], 40, user) for user in range(8)))
        while min(len(each.generated) for each in replies) < 5:
            crowd.step()
        with timing(spread) as timings:
            for _ in range(12):
                crowd.batcher.step(StopFlag())
        assert sorted(step.tokens for step in timings.steps[-3:]) == [2, 3, 3]
        assert spread._circuit.most_under_way == 3
        # The model's clock counts the time that they share only once.
        totals, own_s = crowd.batcher._meter.totals, [e.meter.totals.decode_s for e in replies]
        assert totals.reply_s == pytest.approx(sum(own_s))
        assert totals.replies > 4


@pytest.mark.usefixtures("no_network")
def test_the_bench_overlaps_its_users_too():
    settings = Settings(
        str(tiny_model("llama", num_hidden_layers=4).path),
        hosts=("a", "b"),
        cache_tokens=1024,
        **PUBLIC,
    )
    with closing(load_runner(settings, Monitor())) as runner, timing(runner.backend) as timings:
        run_bench(
            runner, Workload(prefill=0, decode=3, repeats=1, users=4, warm_up=False), Monitor()
        )
        assert [step.tokens for step in timings.steps] == [2, 1, 1] * 3
        assert runner.backend._circuit.most_under_way == 3


@pytest.mark.usefixtures("no_network", "always_draft")
@pytest.mark.parametrize("name", PREDICTING)
def test_the_models_own_draft_layer_stays_with_the_head(name):
    path, prompt = with_prediction(name)[0].path, tiny_tokens(30)
    sampling = {"seed": 1, "max_tokens": 8, "logit_bias": {258: -100}}
    with numadeck.load(path, **PUBLIC) as whole:
        expected, _ = reply(whole, prompt, **sampling)
    with numadeck.load(path, draft="mtp", hosts="rack", **PUBLIC) as spread:
        tokens, stats = reply(spread, prompt, **sampling)
    assert (tokens, stats.drafted_tokens > 0) == (expected, True)


def test_observers_see_the_experts_of_every_machine():
    def choices(backend):
        with timing(backend) as timings:
            SoloSequence(backend).forward(TOKENS)
        return timings.steps[0].choices

    path = tiny_model("mixtral", num_hidden_layers=4).path
    with load_backend(path, **ONE_SHARD) as whole, load_spread(path, **ONE_SHARD) as spread:
        assert_array_equal(choices(spread), choices(whole))
        assert len(np.unique(choices(spread))) > 2


@pytest.mark.usefixtures("no_network")
@pytest.mark.parametrize(
    ("name", "place"),
    [("experts in layer 0", "a"), ("attention in layer 2", "b"), ("head", "CPU")],
)
def test_a_trace_finds_a_delay_on_its_machine(name, place):
    path = tiny_model("qwen2_moe", tokenizer=True, num_hidden_layers=4).path
    settings = Settings(str(path), hosts=("a", "b"), host_layers=(1, 2), **PUBLIC)
    with closing(load_runner(settings, Monitor())) as runner:
        at = list(map(str, name_operations(runner.backend.program))).index(name)
        report = run_trace(runner, 4, 3, None, Monitor(), Delay(at, -1, 150_000_000))
    slowest = max(report.operations, key=lambda op: op.seconds)
    assert (slowest.name, slowest.place) == (name, place)
    assert sum(part.seconds for part in report.parts) == pytest.approx(report.token_s, rel=0.02)
    assert [each.name for each in report.host if each.part == "links"] == [
        f"on the way to {each}" for each in ("a", "b", "this machine")
    ]
    assert [lane.name for lane in report.lanes][1:] == ["a", "b"]
    for lane in report.lanes:
        longest = max(report.stretches(lane), key=lambda each: each.end_ns - each.start_ns)
        assert longest.name == (name if lane.name.startswith(place) else f"waiting in {name}")
    assert report.activity.device_gbps.keys() == {"a", "b"}
