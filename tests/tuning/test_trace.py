import json
from contextlib import closing

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from numadeck.backends.observing import Delay
from numadeck.backends.solo import SoloSequence
from numadeck.errors import SettingsError
from numadeck.monitor import Monitor
from numadeck.planning.ceiling import Bandwidth, Link
from numadeck.records.trace_export import export_trace
from numadeck.runtime.sequences import Extent
from numadeck.runtime.starting import load_runner
from numadeck.runtime.stepping import Stepper
from numadeck.tuning.activity import LiveObserver
from numadeck.tuning.operation_names import name_operations
from numadeck.tuning.timings import timing
from numadeck.tuning.trace import run_trace
from tests.support.running import EXECUTORS, load_backend
from tests.support.tiny_models import tiny_model, tiny_tokens

DELAY_NS = 40_000_000  # Far beyond a tiny model's token, and a busy machine's hiccups.
SLOW = Bandwidth((Link(0, 0, 1, 1e3),), 1e3)
FAST = Bandwidth((Link(0, 0, 1, 1e15),), 1e15)


def running(settings, **changes):
    return closing(load_runner(replace(settings, context=512, **changes), Monitor()))


def seconds(report):
    return {part.name: part.seconds for part in report.parts}


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("feed-forward in layer 1", "feed-forward"),
        ("attention in layer 0", "attention"),
        ("head", "head"),
    ],
)
def test_a_delay_in_one_operation_shows_there_and_is_named(tiny, executor, name, part):
    with running(tiny, **EXECUTORS[executor]) as runner:
        at = list(map(str, name_operations(runner.backend.program))).index(name)
        before = runner.meter.totals
        report = run_trace(runner, 0, 3, None, Monitor(), Delay(at, -1, DELAY_NS))
        metered = runner.meter.totals.since(before)
    assert report.findings[0].operation == at
    assert name in report.findings[0].cause
    assert max(report.operations, key=lambda op: op.seconds).name == name
    assert seconds(report)[part] >= DELAY_NS / 1e9
    assert sum(seconds(report).values()) == pytest.approx(report.token_s, rel=0.05)
    # The scheduler's own clock ran for these tokens, and for the warm-up.
    assert 3 * sum(seconds(report).values()) <= 1.05 * metered.decode_s


@pytest.mark.parametrize("nodes", [(0,), (0, 0)])
@pytest.mark.parametrize("worker", [0, 1])
def test_a_delay_in_one_worker_shows_in_its_lane_and_is_named(tiny, nodes, worker):
    with running(tiny, threads=2, nodes=nodes) as runner:
        report = run_trace(runner, 0, 3, None, Monitor(), Delay(-1, worker, DELAY_NS // 8))
    [finding] = [each for each in report.findings if each.worker is not None]
    assert finding.worker == worker
    assert f"worker {worker} ({report.lanes[worker].name}" in finding.cause
    slow, other = (report.activity.workers[at] for at in (worker, 1 - worker))
    assert slow.working > other.working
    assert other.waiting > slow.waiting


def test_the_verdict_follows_the_measured_limit_and_bytes_follow_the_plan(tiny):
    with running(tiny, quant="q8_0") as runner:
        starved, idle = (run_trace(runner, 300, 2, each, Monitor()) for each in (SLOW, FAST))
        weights = runner.preview.review.traffic.weight_bytes
        with pytest.raises(SettingsError, match="the context is 512"):
            run_trace(runner, 510, 8, None, Monitor())
    assert starved.findings[-1].cause.startswith("Memory limits")
    assert "q4_0" in starved.findings[-1].remedy
    assert idle.findings[-1].cause.startswith("Arithmetic limits")
    config = tiny_model(tokenizer=True).reference.config
    cached = config.num_hidden_layers * config.num_key_value_heads * config.head_dim * 2 * 2 * 300
    assert 1 <= (sum(op.read_bytes for op in idle.operations) - weights) / cached < 1.6


def test_the_export_has_every_worker_without_gaps(tiny, tmp_path):
    with running(tiny, threads=2, nodes=(0, 0)) as runner:
        report = run_trace(runner, 0, 2, None, Monitor())
    export_trace(report, tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    threads = [each["tid"] for each in events if each["name"] == "thread_name"]
    assert len(threads) == 3
    for thread in threads[1:]:
        own = [each for each in events if each["ph"] == "X" and each["tid"] == thread]
        ends = [each["ts"] + each["dur"] for each in own]
        assert [each["ts"] for each in own[1:]] == pytest.approx(ends[:-1])
        assert {each["name"] for each in own} >= {op.name for op in report.operations}


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
def test_expert_counts_are_the_routers_choices_in_transformers(family, executor):
    tiny, tokens = tiny_model(family), tiny_tokens(40)
    with torch.no_grad():
        routers = tiny.reference(torch.tensor([tokens]), output_router_logits=True).router_logits
    chosen = [each.topk(tiny.reference.config.num_experts_per_tok).indices for each in routers]
    with load_backend(tiny.path, kv="fp32", **EXECUTORS[executor]) as backend:
        plain = SoloSequence(backend).forward(tokens).logits
        backend.observers.add(observer := LiveObserver(backend.plan, backend.program))
        sequence = SoloSequence(backend)
        sequence.forward(tokens[:33])
        observer.take()
        for token in tokens[33:]:
            watched = sequence.forward([token]).logits
        use = observer.take().experts
    width = use.counts.shape[1]
    assert use.counts.tolist() == [
        each.flatten().bincount(minlength=width).tolist() for each in chosen
    ]
    assert [np.flatnonzero(row).tolist() for row in use.latest] == [
        sorted(c[-1].tolist()) for c in chosen
    ]
    np.testing.assert_allclose(watched, plain, atol=1e-4 if executor == "torch" else 0)


@pytest.mark.parametrize("family", ["qwen3_next", "deepseek_v4", "gemma3"])
def test_every_kind_of_operation_is_timed_at_a_feigned_depth(family):
    with load_backend(tiny_model(family).path, context=512, batch=100, threads=2) as backend:
        stepper, extent = Stepper(backend), Extent(0, 400)
        sequence = stepper.open(extent)
        stepper.feign(sequence, tiny_tokens(400), Monitor())
        with timing(backend) as timings:
            stepper.step({sequence: [1]}, Monitor())
        assert timings.steps[0].lengths == (401,)
        assert len(name_operations(backend.program)) == (timings.work() > 0).sum()
