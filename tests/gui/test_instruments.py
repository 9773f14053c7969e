"""Trace, the live view, sweeps, estimates and reports, with the real engine process."""

import json
import shutil

from PySide6.QtCore import Qt

from numadeck.records.history import History
from tests.gui.test_workbench import cells
from tests.support.tiny_models import tiny_model
from tests.tuning.helpers import describe_a_machine


def test_trace_loads_draws_zooms_and_exports(launch, tiny, tmp_path):
    app = launch(tiny.path, threads=2, nodes=(0, 0), context=256)
    trace = app.visit("Trace")
    trace.cached.setValue(4096)
    app.click(trace.start)
    assert "the context is 256" in app.messages()[0][0]
    trace.cached.setValue(130)
    app.click(trace.start)
    report, timeline = trace.report, trace.timeline
    assert (app.messages(), report.depth) == ([], 130)
    assert trace.findings.itemAt(0).widget().text() == report.findings[0].cause
    lanes = [lane.name for lane in report.lanes]
    assert [row.name for row in timeline.rows] == ["Scheduler", *lanes]
    assert timeline.describe(124, 40).startswith("Scheduler: preparing the step")
    whole = timeline.span_ns[1]
    app.qtbot.keyClicks(timeline, "+")
    assert timeline.span_ns == (whole / 4, 3 * whole / 4)
    app.qtbot.keyClick(timeline, Qt.Key.Key_Right)
    assert timeline.span_ns[0] > whole / 4
    assert not trace.grab().isNull()
    trace.export_to(str(tmp_path / "token"))
    app.settle()
    assert json.loads((tmp_path / "token.json").read_text())["traceEvents"]


def test_placement_shows_cores_reads_and_experts_only_while_it_is_seen(launch):
    model = tiny_model("qwen3_moe", tokenizer=True)
    app = launch(model.path, threads=2, context=1024)
    placement, samples = app.window.placement, []
    app.session.requests.noticed.connect(lambda e: samples.append(getattr(e, "activity", None)))
    app.load()
    app.say("Hello")
    app.until(lambda: app.state.telemetry.work)
    assert not any(samples)

    app.window.tabs.setCurrentWidget(placement)
    app.until(lambda: app.session.requests.is_idle)
    app.click(placement.reply)
    app.until(lambda: any(samples))
    activity = next(filter(None, samples))
    assert placement.live.experts.isVisible()
    assert not placement.tensors.isVisible()
    assert activity.read_gbps[0] > 0
    assert len(set(activity.experts.counts.sum(1))) == 1
    assert len(activity.workers) == 2
    assert all(0 < each.working <= 1 - each.waiting for each in activity.workers)
    assert not placement.grab().isNull()
    app.click(placement.shows_live)
    assert placement.tensors.isVisible()


def test_sweep_bench_options_comparison_and_report(launch, tiny, tmp_path):
    app = launch(tiny.path)
    sweep, workbench = app.visit("Sweep"), app.window.workbench
    for name, value in (("prefill", 8), ("decode", 3), ("repeats", 2)):
        sweep.workload.numbers[name].setValue(value)
    sweep.first.set_value("depth")
    sweep.first_values.setText("0, deep")
    app.click(sweep.start)
    assert "'deep'" in app.messages()[0][0]
    sweep.first_values.setText("0, 64, 200")
    sweep.second.set_value("kv")
    sweep.second.edited.emit("kv")
    app.click(sweep.start)
    assert [curve.name for curve in sweep.charts[0].curves] == ["kv fp32", "kv fp16", "kv q8_0"]
    assert len(cells(sweep.table, 0)) == 9
    report, sweep.report = sweep.report, None
    app.click(app.visit("History").trials)
    assert (sweep.isVisible(), sweep.report) == (True, report)

    for quant in ("q8_0", "q4_0"):
        app.session.edit(quant=quant)
        app.click(workbench.open_options)
        workbench.bench_options.fields.numbers["users"].setValue(2)
        app.click(workbench.bench_options.start)
    newest = History().runs()[0]
    assert (newest.metrics["decode_tokens"], newest.setup["users"]) == (3, "2")
    history = app.visit("History")
    comparison = history.comparison
    assert comparison.bars.names == ["A  q4_0", "B  q8_0"]
    assert comparison.bars.rates["decode_tps"][0].value == newest.metrics["decode_tps"]
    assert "quant" in cells(comparison.differences, 0)
    assert "threads" not in cells(comparison.differences, 0)
    history.export_to(".html", str(tmp_path / "page"))
    app.settle()
    assert newest.id[:8] in (tmp_path / "page.html").read_text()


def test_the_library_estimates_filters_and_searches_the_hub(hub, launch, tiny):
    describe_a_machine(gbps=10)
    shutil.copytree(tiny.path, hub.root / "owner/from-afar")
    app = launch("random:1b-dense")
    face = app.window.quantization.formats.chips["q8_0"].face
    assert face.detail.endswith("≈7.6/s")
    assert "Estimated, not measured" in face.hint

    library = app.window.model.library
    app.window.model.open_library()
    app.until(lambda: library.ratings and not library.rating_numbers)
    assert cells(library.table, 4)[-1].startswith(("No: needs", "Fits"))
    library.least.setValue(10)
    assert cells(library.table, 0) == ["1b-dense (random weights)", "small (random weights)"]
    library.search.setText("afar")
    app.click(library.hub)
    app.until(lambda: cells(library.table, 6) == ["the hub"])
    assert cells(library.table, 4)[0].startswith("Fits as q8_0")
    library.search.setText("1b")
    app.click(library.use)
    assert (app.state.settings.model, app.state.settings.quant) == ("random:1b-dense", "q5_k")
