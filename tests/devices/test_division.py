"""A model in parts, with torch on the CPU in the place of each GPU."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import numadeck
from numadeck.backends.batch import Span, StopFlag
from numadeck.backends.divided.streaming import break_even
from numadeck.backends.native.backend import NativeBackend
from numadeck.backends.observing import Delay
from numadeck.backends.solo import SoloSequence
from numadeck.backends.torch import operations, visitors
from numadeck.backends.torch.walk import TorchWalk
from numadeck.errors import CancelledError, EngineError
from numadeck.monitor import Monitor
from numadeck.runtime.starting import load_runner
from numadeck.settings import Settings
from numadeck.tuning.operation_names import name_operations
from numadeck.tuning.timings import timing
from numadeck.tuning.trace import run_trace
from tests.devices.running import (
    PROMPT,
    TOKENS,
    Recorder,
    interleaved_logits,
    load,
    logits_of,
    relative_error,
)
from tests.drafting.conftest import always_draft  # noqa: F401 (a fixture)
from tests.drafting.test_replies import DRAFTS, reply
from tests.support.mxfp4 import gpt_oss_in_mxfp4
from tests.support.prediction import PREDICTING, with_prediction
from tests.support.tiny_cases import CASES, LENGTH_DEPENDENT, sampled
from tests.support.tiny_models import tiny_model, tiny_tokens

TWO_NODES = {"nodes": (0, 0), "threads": 2}
TWO_DEVICES = {"rooms": (1 << 30, 1 << 30)}
WAYS = {
    "experts": {"cpu_experts": "all"},
    "some experts": {"cpu_experts": 1, **TWO_NODES},
    "layers": {"device_layers": 1, **TWO_NODES},
    "all but the head": {"device_layers": 0},
    "layers and experts": {"device_layers": 1, "cpu_experts": "all"},
    "two devices": TWO_DEVICES,
    "two devices and experts": {"cpu_experts": "all", **TWO_DEVICES},
}
STREAMING = {"cpu_experts": "all", "batch": 320, "context": 384}
ENDLESS = {"max_tokens": 8, "logit_bias": {258: -100}}
PUBLIC = {"device": "cpu", "backend": "torch", "quant": "fp32", "threads": 1, "context": 192}


@pytest.mark.parametrize("case", sampled(CASES))
def test_every_family_matches_its_oracle_in_each_way(case):
    model, other = tiny_model(case), tiny_tokens(11, seed=1)
    alone, together = model.logits(TOKENS, PROMPT), [model.logits(each) for each in (TOKENS, other)]
    divided = 0
    for way, choices in WAYS.items():
        with closing(load(model, batch=10, cache_tokens=256, **choices)) as backend:
            divided += bool(backend.plan.parts)
            assert_allclose(logits_of(backend), alone, atol=1e-3, rtol=0, err_msg=way)
            if case not in LENGTH_DEPENDENT:
                found = interleaved_logits(backend, [TOKENS, other], [7, 1])
                for own, expected in zip(found, together, strict=True):
                    assert_allclose(own, expected, atol=1e-3, rtol=0, err_msg=way)
    assert divided >= 3


def test_two_devices_take_consecutive_layers():
    backend = load(tiny_model("mixtral", num_hidden_layers=4), **TWO_DEVICES)
    layers = [{each.layer for each in part.weights} - {None} for part in backend.plan.parts]
    assert layers == [{0, 1}, {2, 3}]


@pytest.mark.parametrize("case", sampled(CASES))
def test_streamed_experts_match_the_oracle(case, monkeypatch):
    model = tiny_model(case)
    monkeypatch.setattr(visitors, "STREAMED_CHUNK", 30_000)
    with closing(load(model, **STREAMING, **TWO_NODES)) as backend:
        if not backend.program.routings:
            assert not backend.plan.parts
            return
        backend.streaming.least_rows, on_host, run = 2, [], NativeBackend.run_leg
        monkeypatch.setattr(
            NativeBackend,
            "run_leg",
            lambda own, batch, monitor, leg, *rest: (
                on_host.append(
                    (len(batch.inputs), own.program.operations[own.program.legs[leg].start])
                ),
                run(own, batch, monitor, leg, *rest),
            ),
        )
        assert_allclose(logits_of(backend), model.logits(TOKENS, PROMPT), atol=1e-3, rtol=0)
        assert {rows for rows, op in on_host if op in backend._host.program.routings} == {1}


@pytest.mark.parametrize("quant", ["q8_0", "q8align", "q4_0", "q5_0", "iq4_nl", "bf16", "mxfp4"])
def test_streamed_experts_keep_their_formats(quant):
    model = (
        gpt_oss_in_mxfp4() if quant == "mxfp4" else tiny_model("deepseek_v3", num_hidden_layers=4)
    )
    choices = {"quant": "auto" if quant == "mxfp4" else quant, "kv": "fp32"}
    expected = logits_of(load(model, **choices), prompt=len(TOKENS))
    backend = load(model, **choices, **STREAMING, **TWO_NODES)
    assert {each.format for each in backend.plan.parts[0].weights if each.role == "up"} == {quant}
    backend.streaming.least_rows = 2
    assert relative_error(logits_of(backend, prompt=len(TOKENS)), expected) < 1e-4


def test_streaming_begins_where_the_host_would_take_longer_than_the_link():
    assert break_even(0.010, 0.002, 0.005) == 576  # 5 ms more, at 1 ms for 64 rows.
    assert break_even(0.020, 0.002, 0.005) == 1216
    assert break_even(0.0001, 0.002, 0.005) == 128  # Never for a step that is replayed.
    backend = load(tiny_model("mixtral"), **STREAMING)
    assert f"streamed experts from {backend.streaming.least_rows:,} tokens" in backend.fast_paths
    assert load(tiny_model("mixtral"), cpu_experts="all", context=384).streaming is None


@pytest.mark.parametrize("case", ["qwen2_moe", "deepseek_v3", "deepseek_v4"])
def test_the_shared_expert_is_under_way_before_the_host_waits(case, monkeypatch):
    backend, events = load(tiny_model(case), cpu_experts="all"), []
    for owner, method, name in (
        (operations.FeedForward, "__call__", "shared"),
        (TorchWalk, "settle", "wait"),
        (NativeBackend, "run_leg", "host"),
    ):
        own = getattr(owner, method)
        monkeypatch.setattr(owner, method, lambda *a, n=name, f=own: events.append(n) or f(*a))
    SoloSequence(backend).forward([3])
    layers = len(backend.program.routings)
    assert events[-3 * layers :] == ["shared", "wait", "host"] * layers


@pytest.mark.usefixtures("always_draft")
@pytest.mark.parametrize(
    ("case", "draft"),
    [
        *(("llama", draft) for draft in DRAFTS if draft != "itself"),
        *(pytest.param(*each.values, "itself", marks=each.marks) for each in sampled(CASES)),
    ],
)
def test_drafted_replies_that_share_steps_are_those_of_the_whole_model(case, draft):
    path, prompts = tiny_model(case, tokenizer=True).path, ["one two " * 4, "three " * 3]
    options = [
        {"temperature": 0},
        {"seed": 1},
    ]  # Drafts are kept in the one, and lost in the other.
    source = path if draft == "itself" else DRAFTS[draft]()

    def replies(model):
        with model, ThreadPoolExecutor(2) as pool:
            return list(
                pool.map(lambda text, own: reply(model, text, **ENDLESS | own), prompts, options)
            )

    expected = [tokens for tokens, _ in replies(numadeck.load(path, **PUBLIC))]
    for way in ({"cpu_experts": "all"}, {"device_layers": 1}):
        found = replies(numadeck.load(path, draft=str(source), cache_tokens=512, **PUBLIC | way))
        assert [tokens for tokens, _ in found] == expected
        if draft == "itself" and case not in LENGTH_DEPENDENT:  # Their ropes pause drafting.
            assert any(stats.accepted_tokens for _, stats in found)


@pytest.mark.usefixtures("always_draft")
@pytest.mark.parametrize("name", PREDICTING)
def test_the_models_own_draft_layer_follows_its_experts_to_the_host(name):
    path, prompt = with_prediction(name)[0].path, tiny_tokens(30)
    with numadeck.load(path, **PUBLIC) as whole:
        expected, _ = reply(whole, prompt, seed=1, **ENDLESS)
    with numadeck.load(path, draft="mtp", cpu_experts="all", device_layers=1, **PUBLIC) as model:
        tokens, stats = reply(model, prompt, seed=1, **ENDLESS)
        draft = model._runner.preview.review.draft
    assert (tokens, stats.drafted_tokens > 0) == (expected, True)
    stacks = [each for each in draft.weights if each.role == "router"]
    assert bool(draft.parts) == bool(stacks)


def test_prefixes_are_reused_from_the_pages_of_every_part():
    path, prompt = tiny_model("gemma3", tokenizer=True).path, tiny_tokens(140)
    with numadeck.load(path, **PUBLIC) as whole:
        expected, _ = reply(whole, [*prompt[:135], 7, 8], max_tokens=6, temperature=0)
    with numadeck.load(path, device_layers=1, cache_tokens=512, **PUBLIC) as model:
        reply(model, prompt, max_tokens=2, temperature=0)
        tokens, stats = reply(model, [*prompt[:135], 7, 8], max_tokens=6, temperature=0)
    assert (tokens, stats.cached_tokens) == (expected, 135)


@pytest.mark.parametrize("streams", [False, True])
def test_observers_see_the_same_experts_chosen(streams):
    def choices(backend):
        with timing(backend) as timings:
            SoloSequence(backend).forward(TOKENS)
        return np.sort(timings.steps[0].choices.reshape(-1, 2), 1)

    model = tiny_model("mixtral", num_hidden_layers=4)
    backend = load(model, **STREAMING | {"cpu_experts": 3, "device_layers": 3})
    backend.streaming.least_rows = 2 if streams else 1000
    assert_array_equal(choices(backend), choices(load(model)))


@pytest.mark.parametrize(
    ("name", "place"),
    [("experts in layer 0", "CPU"), ("attention in layer 1", "torch"), ("head", "torch")],
)
def test_a_trace_finds_a_delay_on_its_device(name, place):
    path = tiny_model("qwen2_moe", tokenizer=True).path
    settings = Settings(model=str(path), cpu_experts="all", **PUBLIC | TWO_NODES)
    with closing(load_runner(settings, Monitor())) as runner:
        at = list(map(str, name_operations(runner.backend.program))).index(name)
        report = run_trace(runner, 4, 3, None, Monitor(), Delay(at, -1, 150_000_000))
    slowest = max(report.operations, key=lambda op: op.seconds)
    assert (slowest.name, slowest.place) == (name, place)
    assert sum(part.seconds for part in report.parts) == pytest.approx(report.token_s, rel=0.02)
    assert [lane.is_device for lane in report.lanes] == [False, False, True]
    for lane in report.lanes:
        longest = max(report.stretches(lane), key=lambda each: each.end_ns - each.start_ns)
        assert longest.name == (
            name if lane.is_device == (place == "torch") else f"waiting in {name}"
        )
    assert any("CPU" in each.cause and "torch" in each.cause for each in report.findings)
    assert min(report.activity.read_gbps[0], report.activity.device_gbps["torch"]) > 0


def test_progress_covers_all_parts_and_a_stopped_step_can_be_run_again():
    model, monitor = tiny_model("qwen3_5_moe"), Recorder()
    backend = load(model, monitor, cpu_experts="all", device_layers=1)
    assert sorted(monitor.loaded) == sorted(each.name for each in backend.program.weights)
    done = [each[1] for each in monitor.progressed]
    assert (done, done[-1]) == (sorted(done), monitor.progressed[-1][2])
    stop = StopFlag()
    stop.set()
    span = Span(TOKENS, 0, [[0]], [len(TOKENS) - 1], 24, 24, write_slot=0)
    with pytest.raises(CancelledError):
        backend.run([span], stop)
    assert_allclose(backend.run([span])[0].logits[0], model.logits(TOKENS)[-1], atol=1e-3)
    assert backend.prove_placement().weights.planned
    backend.close()
    with pytest.raises(EngineError, match="unloaded"):
        backend.run([span])


def test_a_divided_model_can_be_traced_by_torchscript():
    model = tiny_model("qwen2_moe")
    backend = load(model, cpu_experts="all", compile="script")
    assert_allclose(logits_of(backend), model.logits(TOKENS, PROMPT), atol=1e-3)
    assert (backend.compile_mode, backend.compile_seconds > 0) == ("script", True)
