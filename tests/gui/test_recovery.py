import os
import resource
import signal
import sys

import psutil
import pytest

from numadeck.protocol import events
from numadeck.records.history import History
from numadeck_gui.shell.preferences import Preferences, write_preferences
from tests.gui.driving import PATIENCE_MS, window_process
from tests.serving.test_remote import has_ended
from tests.support.tiny_models import tiny_model

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="limits another process's memory")


def start_load(app):
    app.session.edit(model="random:small")
    app.window.toolbar.load.click()
    return events.LoadStarted


def start_run(app):
    app.window.tasks.chat.ask("Go on and on. " * 1500)
    return events.Progress


def start_sweep(app):
    app.visit("Tune").start.click()
    return events.TuneUpdated


@pytest.fixture
def app(launch):
    """A window with a chat and a history to lose."""
    roomy = tiny_model(tokenizer=True, max_position_embeddings=32768)
    app = launch(roomy.path, quant="q4_0", context=32768)
    app.load()
    app.say("Remember me")
    return app


def assert_nothing_was_lost(app, settings, runs):
    assert app.state.settings == settings
    assert app.window.tasks.chat.turns[0].prompt == "Remember me"
    assert runs
    assert {run.id for run in runs} <= {run.id for run in History().runs()}
    app.window.tabs.setCurrentIndex(0)
    if app.state.model is None:
        app.load()
    app.say("Again")
    assert app.window.tasks.chat.turns[-1].prompt == "Again"
    assert app.messages() == []


@pytest.mark.parametrize("start", [start_load, start_run, start_sweep])
def test_an_engine_killed_at_work_is_explained_and_loses_nothing(app, start):
    """SIGKILL is also what the kernel sends when memory runs out."""
    runs, engine = History().runs(), [app.session.requests.worker.client.pid]
    under_way = start(app)
    settings = app.state.settings

    def kill(event):
        if engine and isinstance(event, under_way):
            os.kill(engine.pop(), signal.SIGKILL)

    app.session.requests.noticed.connect(kill)
    app.until(lambda: app.state.ended)
    [(cause, remedy)] = app.messages()
    assert "ran out of memory" in cause
    assert "are kept" in remedy
    assert app.session.requests.work is None
    assert app.window.toolbar.load.isEnabled()

    app.click(app.window.banner.action)
    assert app.state.ended is None
    assert_nothing_was_lost(app, settings, runs)


@linux_only
def test_memory_refused_during_a_load_is_explained_and_loses_nothing(app):
    runs, settings = History().runs(), app.state.settings
    engine = psutil.Process(app.session.requests.worker.client.pid)
    unlimited = engine.rlimit(resource.RLIMIT_AS)
    engine.rlimit(resource.RLIMIT_AS, (engine.memory_info().vms + (400 << 20), unlimited[1]))
    app.session.edit(model="random:1b-dense", quant="q8_0", context=64)
    app.load()
    [(cause, remedy)] = app.messages()
    assert "memory" in cause.lower()
    assert "smaller" in remedy

    engine.rlimit(resource.RLIMIT_AS, unlimited)
    app.session.use_settings(settings)
    assert_nothing_was_lost(app, settings, runs)


def test_a_killed_window_takes_its_engine_along(tiny, qtbot):
    write_preferences(Preferences(measure_bandwidth=False))
    with window_process(tiny.path) as window:
        children = psutil.Process(window.pid).children

        def running_engines():
            return [child for child in children() if child.num_threads() > 2]

        qtbot.waitUntil(lambda: bool(running_engines()), timeout=PATIENCE_MS)
        [engine] = running_engines()
        window.kill()
    qtbot.waitUntil(lambda: has_ended(engine), timeout=PATIENCE_MS)
