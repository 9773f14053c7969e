"""Tune, Quality and Bench, with the real engine process."""

import json
import os
import signal

from PySide6.QtCore import Qt

from numadeck.bundled import resource
from numadeck.records.history import History


def cells(table, column):
    model = table.model()
    return [model.index(row, column).data() for row in range(model.rowCount())]


def test_a_search_fills_the_table_and_plots_and_apply_loads_its_winner(launch, tiny):
    app = launch(tiny.path)
    assert not any(page.is_built for page in app.window.workbench.pages.values())
    tune = app.visit("Tune")
    tune.goal.set_value("memory")
    tune.budget.setValue(3)
    app.click(tune.start)
    report = tune.report
    assert (report.request.goal, report.request.budget_s) == ("memory", 3)
    assert report.request.max_kl == 0.05
    assert tune.loss.text().startswith("Quality: ")
    results = cells(tune.table, 1)
    assert (len(results), results[0]) == (len(report.trials), "Best")
    assert results.count("Tie") == len(report.ties)
    measured = [trial for trial in report.trials if trial.decode_tps]
    points = {trial.number: (trial.peak_bytes, trial.decode_tps.value) for trial in measured}
    chart = tune.charts[0]
    assert chart.points == points
    heights = list(chart.frontier.getData()[1])
    assert heights == sorted(heights)
    assert heights[-1] == max(points[number][1] for number in report.frontier)

    place = chart.place_of(0).toPoint()
    app.qtbot.mouseClick(chart.view.viewport(), Qt.MouseButton.LeftButton, pos=place)
    [clicked] = tune.table.chosen
    assert (chart.place_of(clicked).toPoint() - place).manhattanLength() <= 2
    tune.table.choose([report.best])
    tune.table.sortByColumn(2, Qt.SortOrder.AscendingOrder)
    speeds = [
        float(text.split()[0].replace(",", "")) for text in cells(tune.table, 2) if "±" in text
    ]
    assert speeds == sorted(speeds)
    assert tune.table.selected() == 0  # The winner, wherever it was sorted to.

    app.click(tune.apply)
    assert app.state.model_settings == report.winner.settings
    assert app.window.tabs.currentIndex() == 0
    assert app.window.dashboard.isVisible()


def test_cancel_keeps_the_trials_and_the_history_shows_them_again(launch):
    app = launch("random:small", context=256)
    tune = app.visit("Tune")
    assert (tune.priority.value, tune.floor.isVisible()) == ("balanced", False)
    tune.priority.set_value("own")
    tune.floor.setValue(0.1)
    app.click(tune.start)
    assert "without a quality floor" in app.messages()[0][1]

    tune.priority.set_value("balanced")  # Random weights have no quality, so it sets no floor.
    tune.start.click()
    app.until(lambda: cells(tune.table, 0))
    app.click(app.window.toolbar.cancel)
    assert tune.report.outcome == "cancelled"
    assert "random weights" in tune.summary.text()
    assert tune.apply.isEnabled()
    trials, tune.report = tune.report.trials, None
    app.click(app.visit("History").trials)
    assert tune.isVisible()
    assert tune.report.trials[0].settings == trials[0].settings


def test_quality_marks_the_differing_tokens_of_the_users_own_text(launch, tiny, tmp_path):
    text = "<b>Déjà vu</b> &amp; the quick brown fox jumps over the lazy dog.\n" * 6
    (path := tmp_path / "<i>mine.txt").write_text(text, encoding="utf-16")
    (binary := tmp_path / "photo.txt").write_bytes(bytes(range(256)) * 9)
    app = launch(tiny.path, quant="q4_0")
    quality = app.visit("Quality")
    quality.open_text(str(binary))
    app.settle()
    assert "not a text file" in app.messages()[0][0]

    quality.open_text(str(path))
    app.settle()
    app.click(quality.start)
    report, view = quality.report, quality.differences
    assert app.messages() == []
    assert view.text.toPlainText().strip() == text.strip()
    assert "<i>mine.txt" in quality.summary.text()
    assert quality.kl.figure.startswith(f"{report.kl.value:#.3g} ± ")
    assert (quality.errors.drift, quality.errors.roles) == (report.layer_errors, report.role_errors)
    differing = [token for token in report.tokens if not token.agrees]
    assert differing
    for token in differing[:5]:
        view.next.click()
        assert repr(token.choice) in view.detail.text()
        cursor = view.text.textCursor()
        assert cursor.selection().toPlainText() == token.text
        assert cursor.charFormat().fontUnderline() or not token.text
    app.window.switch_theme()
    assert not quality.grab().isNull()
    assert view.text.toPlainText().strip() == text.strip()
    app.session.edit(quant="q8_0")
    assert "other settings" in quality.summary.text()


def test_a_shape_from_the_library_is_timed_and_always_called_random(launch, tiny):
    app = launch(tiny.path, context=32)
    window = app.window
    window.model.open_library()
    window.model.library.search.setText("small random")
    app.until(lambda: window.model.library.table.selected() is not None)
    app.click(window.model.library.use)
    app.click(window.workbench.bench)
    [run] = History().runs()
    assert (run.kind, run.settings.model) == ("bench", "random:small")
    assert app.state.decode_tps == run.metrics["decode_tps"]
    history = app.visit("History")
    shown = (
        window.toolbar.status.text(),
        window.footer.message.text(),
        *history.comparison.bars.names,
    )
    for text in (*shown, *cells(history.table, 0)):
        assert "(random weights)" in text
    assert "Random weights" in app.visit("Quality").start.toolTip()


def test_filling_the_machine_mixes_only_what_does_not_fit_whole(launch, tmp_path):
    app = launch("random:small", weight_budget=1 << 30)
    fill = app.window.quantization.refinements.fill
    app.click(fill)
    assert (app.state.settings.quant, app.state.settings.weight_budget) == ("auto", None)
    review = app.state.preview.review
    config = json.loads(resource("shapes", "small.json").read_text())
    # Layers wide enough to be few, and so many that 8 bits exceed this machine by a quarter.
    config |= {"hidden_size": 8192, "intermediate_size": 32768, "num_attention_heads": 64}
    config |= {"num_key_value_heads": 8, "head_dim": 128}
    config["num_hidden_layers"] = max(2, round(1.25 * review.fit.headroom_bytes / 1.02e9))
    (path := tmp_path / "large.json").write_text(json.dumps(config))
    app.enter(app.window.model.address, f"random:{path}")
    assert not app.state.preview.review.fit.fits
    app.click(fill)
    fit = app.state.preview.review.fit
    assert fit.fits
    assert fit.peak_bytes > 0.75 * fit.headroom_bytes


def test_calibration_and_a_budget_choose_few_bits_and_all_panels_still_show(launch):
    app = launch("random:small")
    panel = app.window.quantization
    controls = panel.refinements
    controls.budget.stepBy(2)
    app.settle()
    settings, review = app.state.settings, app.state.preview.review
    assert (settings.quant, settings.weight_budget) == ("auto", controls.budget.number() << 20)
    assert (controls.budget.start << 20) < review.fit.weight_bytes <= settings.weight_budget
    controls.budget.setValue(1)
    app.settle()
    assert app.messages() == [(panel.notice.cause.text(), panel.notice.remedy.text())]
    app.click(panel.formats.chips["q8_0"])
    controls.calibrate.click()
    app.enter(controls.text, "my text.txt")
    settings = app.state.settings
    assert (settings.quant, settings.calibrate) == ("q4_k", True)
    assert settings.calibration_text == "my text.txt"
    app.enter(controls.text, "")
    app.click(panel.formats.chips["q8_0"])
    assert (app.state.settings.calibrate, app.state.settings.weight_budget) == (False, None)
    assert app.window.height() == 768
    assert app.window.sidebar.verticalScrollBar().maximum() == 0


def test_a_search_outlives_the_engine(launch):
    app = launch("random:small", context=256)
    tune = app.visit("Tune")
    tune.start.click()
    app.until(lambda: tune.report)
    os.kill(app.session.requests.worker.client.pid, signal.SIGKILL)
    app.until(lambda: app.state.ended)
    assert cells(tune.table, 1)[0] == "Best"
    assert not tune.apply.isEnabled()
    assert len(app.messages()) == 1
    app.click(app.window.banner.action)
    assert app.messages() == []
    app.click(tune.apply)
    assert app.state.model_settings == tune.report.winner.settings


def test_the_tab_key_walks_each_view_in_order_and_none_squeezes_the_dashboard(launch, tiny):
    app = launch(tiny.path)
    window, height = app.window, app.window.dashboard.height()
    for title, names in (
        ("Tune", ("goal", "priority", "cap", "budget", "start")),
        ("Quality", ("text", "tokens", "start")),
        ("History", ("search", "kind", "series", "export")),
    ):
        view, visited = app.visit(title), []
        assert view.size() == window.tabs.currentWidget().size()
        window.tabs.setFocus()
        for _ in range(len(names) + 3):  # Bench, its options and Demo are on the way.
            window.focusNextChild()
            visited.append(window.focusWidget())
        in_view = [widget for widget in visited if view.isAncestorOf(widget)]
        assert in_view[: len(names)] == [getattr(view, name) for name in names]
    window.tabs.setCurrentIndex(0)
    app.qtbot.wait(50)
    assert (window.height(), window.dashboard.height()) == (768, height)
