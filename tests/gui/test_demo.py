"""The demo's scenes, with the real engine process."""

import os
import re
import signal

from PySide6.QtCore import Qt

from numadeck.records.history import History
from numadeck.records.profiles import save_profile
from numadeck.settings import DEFAULT_MODEL, Settings


def open_demo(app):
    app.click(app.window.workbench.open_demo)
    return app.window.workbench.demo


def test_the_race_streams_ends_at_a_sentence_and_labels_its_replay(launch):
    save_profile("Mine & small", Settings(model="random:small", context=512, threads=1))
    app = launch(DEFAULT_MODEL, threads=2)
    demo = open_demo(app)
    race = demo.race
    assert demo.isFullScreen()
    assert not demo.badge.isVisible()
    race.enter(["q4_0"])
    race.menu.aboutToShow.emit()
    next(each for each in race.menu.actions() if "Mine && small" in each.text()).trigger()
    assert "against small (random weights)" in demo.title.text()

    demo.start.click()
    card, other = race.cards.values()
    app.until(lambda: card.text.toPlainText())
    assert (demo.live_badge.isVisible(), other.lane) == (True, None)
    app.until(lambda: race.timer.isActive())
    assert demo.badge.isVisible()
    assert "replay" in demo.caption.text()
    app.until(lambda: not race.is_playing)
    assert demo.badge.isVisible()
    assert re.search(r'[.!?]"?$', card.text.toPlainText().strip())
    assert 96 <= card.tokens < 192
    assert other.text.toPlainText().endswith("…")  # Gibberish has no sentences.
    recorded = [run.metrics["decode_tps"] for run in History().runs()]
    assert [other.lane.stats.decode_tps, card.lane.stats.decode_tps] == recorded
    card.rewind(card.tokens)
    assert not card.play_to(card.lane.moments[3].time_s)
    assert card.tokens == card.lane.moments[3].tokens
    size = card.text.font().pixelSize()
    demo.zoom(1)
    assert card.text.font().pixelSize() > size

    race.line_up.edited.emit("Drafting")
    assert list(race.cards) == ["No draft", "lookup draft"]
    assert not demo.badge.isVisible()
    demo.start.click()
    app.qtbot.keyClick(demo, Qt.Key.Key_Escape)
    app.settle()
    assert (demo.isVisible(), race.timer.isActive()) == (False, False)
    assert len(History().runs()) < 4


def test_the_loop_plays_every_scene_and_outlives_the_engine(launch, tiny, monkeypatch):
    monkeypatch.setattr("numadeck_gui.demo.pouring._REPLAY_S", 0.4)
    app = launch(tiny.path, context=512, parallel=3)
    demo, played = open_demo(app), []
    demo.pause.setInterval(10)
    demo.race.enter(["q8_0"])
    for scene in demo.scenes:
        scene.ended.connect(lambda scene=scene: played.append((scene, demo.grab())))
    demo.loop.click()
    app.until(lambda: len(played) >= 4)
    assert [scene for scene, _ in played[:4]] == list(demo.scenes)
    assert len(demo.crowd.voices) == 3
    assert all(voice.tokens for voice in (*demo.crowd.voices, *demo.at_work.voices))

    app.until(lambda: len(played) >= 5)
    [vessel] = demo.pouring.vessels.vessels
    assert vessel.filled_bytes == vessel.planned_bytes == app.state.preview.review.fit.weight_bytes
    os.kill(app.session.requests.worker.client.pid, signal.SIGKILL)
    app.until(lambda: len(played) >= 10 and app.state.model)
    assert len(History().runs()) == 1  # Later rounds replay the race.
    demo.reject()
    assert (demo.pause.isActive(), demo.loop.isChecked()) == (False, False)
