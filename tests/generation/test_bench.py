import statistics

import pytest

from numadeck import SettingsError
from numadeck.monitor import Monitor
from numadeck.protocol.bench_report import Workload
from numadeck.runtime.starting import load_runner
from numadeck.settings import Settings
from numadeck.tuning.bench import run_bench
from tests.support.tiny_models import tiny_model


@pytest.fixture(scope="module")
def runner():
    settings = Settings(
        model=str(tiny_model().path), quant="fp32", threads=1, context=64, cache_tokens=3 * 128
    )
    loaded = load_runner(settings, Monitor())
    yield loaded
    loaded.close()


def spy_on_steps(runner, monkeypatch):
    """Each step's spans: their position, tokens and rows of logits."""
    run, steps = runner.backend.run, []

    def spy(spans, *arguments, **options):
        steps.append([(each.position, len(each.inputs), len(each.logit_rows)) for each in spans])
        return run(spans, *arguments, **options)

    monkeypatch.setattr(runner.backend, "run", spy)
    return steps


def test_users_decode_in_one_step_and_are_all_counted(runner, monkeypatch):
    steps, before = spy_on_steps(runner, monkeypatch), runner.meter.totals
    run_bench(runner, Workload(0, 2, repeats=1, warm_up=False, users=3), Monitor())
    assert steps == [3 * [(0, 1, 1)], 3 * [(1, 1, 1)]]
    assert runner.meter.totals.since(before).decode_tokens == 6


def test_each_repeat_starts_at_the_depth_and_takes_one_row_of_logits(runner, monkeypatch):
    steps = spy_on_steps(runner, monkeypatch)
    report = run_bench(runner, Workload(20, 2, depth=10, repeats=3, warm_up=False), Monitor())
    assert steps == [[(0, 10, 1)], *3 * [[(10, 20, 1)], [(10, 1, 1)], [(11, 1, 1)]]]
    assert len(report.prefill_samples) == len(report.decode_samples) == 3
    assert report.decode_tps == statistics.median(report.decode_samples)
    assert report.load_s > 0 == report.compile_s


def test_the_read_rate_counts_every_weight_but_the_embedding(runner):
    report = run_bench(runner, Workload(prefill=0, decode=2, repeats=1), Monitor())
    tensors = tiny_model().tensors
    weights = sum(4 * each.numel() for name, each in tensors.items() if "embed" not in name)
    assert report.read_gbps * 1e9 / report.decode_tps == pytest.approx(weights, rel=0.03)
    assert (report.prefill_tps, report.prefill_samples) == (None, ())


@pytest.mark.parametrize(
    "sizes",
    [
        {"prefill": -1},
        {"repeats": 0},
        {"prefill": 0, "decode": 0},
        {"depth": 60},
        {"users": 0},
        {"users": 4},
    ],
    ids=str,
)
def test_impossible_workloads_are_refused(runner, sizes):
    with pytest.raises(SettingsError):
        run_bench(runner, Workload(**{"prefill": 8, "decode": 8, **sizes}), Monitor())
