from contextlib import closing

import pytest
from msgspec.structs import replace

from numadeck.errors import SettingsError
from numadeck.hardware.devices import ResolvedDevice
from numadeck.loading.inspection import inspect_model, preview_load
from numadeck.monitor import Monitor
from numadeck.planning.planner import build_plan
from numadeck.protocol.figures import estimate_rate
from numadeck.protocol.quality_report import Estimate
from numadeck.protocol.tune_report import Trial, TuneRequest
from numadeck.runtime.starting import load_runner
from numadeck.runtime.tasks import logits
from numadeck.settings import Settings
from numadeck.text.model_text import ModelText
from numadeck.tuning.quality import measure_quality
from numadeck.tuning.ranking import frontier, rank
from numadeck.tuning.rig import Rig
from numadeck.tuning.space import Space
from numadeck.tuning.tune import tune
from tests.planning.machines import two_sockets

AMPLE = 3600  # A tiny model's search ends long before.


def trials(*rows):
    return [
        Trial(at, Settings(), {}, status, size, "", estimate_rate(rates), None, Estimate(kl, 0))
        for at, (rates, size, kl, status) in enumerate(rows)
    ]


def search_until(count, settings, request):
    monitor = Monitor()

    def stop_in_time(report):
        if len(report.trials) >= count:
            monitor.cancel()

    return tune(settings, request, monitor, stop_in_time)


def test_ranking():
    found = trials(
        ((99, 100, 101), 500, 0.2, "ok"),
        ((98, 99, 100), 900, 0.01, "ok"),  # As fast, and clearly truer.
        ((70, 90, 110), 900, 0.2, "ok"),  # Too noisy to tell.
        ((89, 90, 91), 400, 0.2, "ok"),
        ((200, 200, 200), 300, 0.9, "below_floor"),
    )
    assert rank(found, "decode") == (1, (0,), (2,))
    assert rank(found, "memory") == (3, (), ())
    assert frontier(found, "decode") == (0, 1, 3, 4)
    assert rank(found[-1:], "decode") == (None, (), ())


def test_the_space_of_a_two_socket_machine(tiny):
    inspection, topology = inspect_model(tiny.model, "auto", Monitor()), two_sockets()
    start = replace(tiny, threads=None)

    def plan(settings):
        program = inspection.mapped.program
        return build_plan(inspection.checkpoint, program, settings, topology, ResolvedDevice())

    def shapes(dimension):
        plans = [plan(replace(start, **change)) for change in dimension(start, plan(start))]
        return {(len(each.shards), sum(len(shard.cpus) for shard in each.shards)) for each in plans}

    space, cores = Space(start, topology, 512), sum(len(node.cores) for node in topology.nodes)
    assert shapes(space.nodes) == {(2, cores), (1, cores // 2)}
    assert shapes(space.threads) >= {(2, cores), (2, cores // 2), (2, len(topology.limits.cpus))}
    assert len(space.placement(start, plan(start))) == 3


@pytest.mark.slow
def test_a_whole_search_covers_every_dimension_and_respects_the_floor(tiny):
    report = tune(
        replace(tiny, nodes=(0, 0), context=128),
        TuneRequest("memory", AMPLE, None, 1e-3),
        Monitor(),
    )
    assert report.outcome == "complete"
    for key in ("backend", "quant", "head_quant", "kv", "nodes", "placement", "batch"):
        assert len({trial.setup[key] for trial in report.trials}) > 1, key
    allowed = [trial for trial in report.trials if trial.kl.value <= 1e-3]
    assert report.winner.peak_bytes <= 1.001 * min(trial.peak_bytes for trial in allowed)
    assert report.winner in allowed


def test_the_floor_rejects_and_calibration_is_tried_next(tiny):
    request = TuneRequest(budget_s=AMPLE, max_kl=1e-3)
    report = search_until(3, replace(tiny, context=128), request)
    assert [(trial.setup["quant"], trial.status) for trial in report.trials] == [
        ("q8_0", "ok"),
        ("q4_0", "below_floor"),
        ("q4_0 calibrated", "below_floor"),
    ]
    assert (report.outcome, report.best) == ("cancelled", 0)
    alone = measure_quality(report.trials[1].settings, Monitor(), tokens=64)[0]
    assert report.trials[1].kl.value == pytest.approx(alone.kl.value, rel=1e-6)


def test_what_exceeds_the_cap_is_never_loaded(tiny):
    inspection = inspect_model(tiny.model, "auto", Monitor())
    cap = preview_load(inspection, replace(tiny, quant="q4_0")).review.fit.peak_bytes
    report = search_until(4, tiny, TuneRequest(budget_s=AMPLE, memory_cap=cap))
    assert [trial.status for trial in report.trials] == ["skipped", "ok", "ok", "skipped"]
    assert report.loads == 2
    assert "cap" in report.trials[0].note
    nothing = tune(tiny, TuneRequest(budget_s=AMPLE, memory_cap=4096), Monitor())
    assert (nothing.outcome, nothing.best, nothing.loads) == ("complete", None, 0)


def test_a_draft_counts_against_the_cap(tiny):
    inspection, drafted = (
        inspect_model(tiny.model, "auto", Monitor()),
        replace(tiny, draft=tiny.model),
    )
    alone, both = (preview_load(inspection, each).review.fit.peak_bytes for each in (tiny, drafted))
    [trial] = search_until(1, drafted, TuneRequest(budget_s=AMPLE, memory_cap=alone)).trials
    assert (trial.status, trial.peak_bytes) == ("skipped", both)


def test_weights_are_reloaded_only_when_they_change(tiny):
    inspection = inspect_model(tiny.model, "auto", Monitor())
    steps = [{}, {"kv": "q8_0"}, {"batch": 16}, {"threads": 2}, {"calibrate": True}]
    settings, found = replace(tiny, quant="q4_0"), []
    with closing(Rig(inspection, ModelText(), None, Monitor())) as rig:
        for change in steps:
            settings = replace(settings, **change)
            rig.switch(preview_load(inspection, settings))
            found.append(rig.loads)
            with closing(load_runner(settings, Monitor())) as fresh:
                own, expected = (logits(each, range(20), Monitor()) for each in (rig.runner, fresh))
            assert (own == expected).all()
    assert found == [1, 1, 1, 1, 2]


def test_a_spent_budget_still_gives_one_trial(tiny):
    report = tune(replace(tiny, draft="lookup"), TuneRequest(budget_s=1e-6), Monitor())
    assert (report.outcome, len(report.trials)) == ("out_of_time", 1)
    assert report.winner.setup["draft"] == "lookup"
    assert len(report.winner.decode_samples) == len(report.winner.prefill_samples) == 3
    assert report.winner.settings.draft == "lookup"


def test_random_weights_are_tuned_without_quality(tiny):
    settings = replace(tiny, model=f"random:{tiny.model}")
    report = search_until(2, settings, TuneRequest(budget_s=AMPLE))
    assert "random weights" in report.model
    assert [(trial.status, trial.kl) for trial in report.trials] == [("ok", None)] * 2
    with pytest.raises(SettingsError, match="without a quality floor"):
        tune(settings, TuneRequest(max_kl=0.1), Monitor())


def test_a_noisy_trial_is_measured_again_until_it_is_no_tie(tiny, monkeypatch):
    """The speeds are scripted: q4_0 really is at 238, and q8_0 at 188 after a wild start."""
    scripts = {"q8_0": iter([(150, 188, 240)]), "q4_0": iter([])}
    real = Rig.bench

    def scripted(rig, workload):
        quant = rig.runner.preview.review.choices["quant"].value
        usual = (237, 238, 239) if quant == "q4_0" else (187, 188, 189)
        samples = next(scripts[quant], usual) if workload.repeats > 1 else usual
        return replace(real(rig, workload), decode_samples=samples)

    monkeypatch.setattr(Rig, "bench", scripted)
    monkeypatch.setattr(Space, "dimensions", (lambda settings, plan: [{"quant": "q4_0"}],))
    first = trials(((150, 188, 240), 1, 0, "ok"), ((237, 238, 239), 1, 0, "ok"))
    assert rank(first, "decode") == (1, (), (0,))
    report = tune(tiny, TuneRequest(budget_s=AMPLE), Monitor())
    assert (report.best, report.ties, report.unsettled) == (1, (), ())
    assert len(report.trials[0].decode_samples) > 3


@pytest.mark.parametrize("draft", [None, "lookup"])
def test_a_lucky_reply_does_not_choose_the_format(tiny, monkeypatch, draft):
    """The speeds are scripted: q4_0 is the fastest, but q5_0 writes what is easiest to draft."""
    plain, drafted = (
        {"q8_0": 100, "q4_0": 200, "q5_0": 150},
        {"q8_0": 130, "q4_0": 260, "q5_0": 400},
    )
    real = Rig.bench

    def rates(speeds, runner):
        return (speeds[runner.preview.review.choices["quant"].value],) * 3

    def scripted(rig, workload):
        return replace(real(rig, workload), decode_samples=rates(plain, rig.runner))

    def formats(settings, plan):
        return [{"quant": "q5_0"}, {"quant": "q4_0"}]

    monkeypatch.setattr(Rig, "bench", scripted)
    monkeypatch.setattr("numadeck.tuning.tune.reply_rates", lambda run, *_: rates(drafted, run))
    monkeypatch.setattr(Space, "dimensions", property(lambda space: (space.draft, formats)))
    winner = tune(replace(tiny, draft=draft), TuneRequest(budget_s=AMPLE), Monitor()).winner
    assert (winner.settings.quant, winner.settings.draft) == ("q4_0", "lookup")


def test_the_goal_for_many_users_varies_parallel_and_drafting(tiny, monkeypatch):
    dimensions = property(lambda space: (space.parallel, space.draft))
    monkeypatch.setattr(Space, "dimensions", dimensions)
    report = search_until(5, replace(tiny, context=512), TuneRequest("users", AMPLE, users=4))
    assert [trial.setup["parallel"] for trial in report.trials[:4]] == ["8", "4", "2", "1"]
    assert (report.trials[4].status, report.trials[4].settings.draft) == ("ok", "lookup")
    assert report.workload.users == 4
