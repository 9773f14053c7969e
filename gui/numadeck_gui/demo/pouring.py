"""The scene of a model pouring into its nodes: live, and slowly again if that was quick."""

import time

import numpy as np
from PySide6.QtCore import QTimer

from numadeck.protocol import events
from numadeck.protocol.preview import Preview
from numadeck.protocol.shapes import random_source
from numadeck.units import format_bytes
from numadeck_gui.demo.scene import FRAME_MS, LIVE, REPLAY, Scene, sized
from numadeck_gui.demo.vessels import Vessel, Vessels
from numadeck_gui.formatting import duration
from numadeck_gui.link.session import Session
from numadeck_gui.views.tensor_map import TensorMap
from numadeck_gui.widgets.layout import STRETCH, column, frame, row
from numadeck_gui.widgets.text import Label

_ABOUT = "Each weight is read, rounded and put on its nodes in one pass."
_REPLAY_S = 6.0
_LIVE_FRAME_MS = 100  # The load has the cores.


class Pouring(Scene):
    name = "Loading"

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.caption = _ABOUT
        self._preview: Preview | None = None
        self._names: list[str] = []  # In the order of their arrival.
        self._arrivals: list[tuple[float, int]] = [(0, 0)]  # Seconds, and how many had come.
        self._started, self._slower = 0.0, 0.0
        self.timer = QTimer(self)
        self.timer.timeout.connect(self._advance)
        self.vessels, self.tensors = Vessels(), TensorMap()
        self.figure, self.unit = Label("–", tone="accent"), Label(tone="muted", wrap=True)
        figures = row(self.figure, (column(STRETCH, self.unit, 12), 1), spacing=10)
        margins = 16, 14, 16, 12
        nodes = frame(column(self.vessels, margins=margins), "card")
        layers = frame(column(STRETCH, (self.tensors, 100), STRETCH, margins=margins), "card")
        self.setLayout(column(figures, (row((nodes, 1), (layers, 1), spacing=14), 1)))
        session.requests.noticed.connect(self._notice)
        session.changed.connect(self._follow_load)
        session.placement_changed.connect(self._show_proof)
        self._follow_load()

    def play(self) -> None:
        self.is_playing, self._slower, self._preview = True, 0, None
        if self.session.obstacle_to_work:
            self.finish()
            return
        self.say(_ABOUT, LIVE)
        self.session.load()

    def stop(self) -> None:
        if self.is_playing and self.session.state.is_loading:
            self.session.requests.cancel()
        self.timer.stop()
        self.finish()

    def set_zoom(self, zoom: float) -> None:
        self.figure.setFont(sized("figure", 60 * zoom))
        self.unit.setFont(sized("body", 17 * zoom))
        self.vessels.zoom = 1.2 * zoom
        self.update()

    def _notice(self, event: events.Event) -> None:
        if not self.is_playing or self._slower:
            return
        if isinstance(event, events.LoadStarted):
            self._preview, self._names, self._arrivals = event.preview, [], [(0, 0)]
            self._started = time.monotonic()
            self.timer.start(_LIVE_FRAME_MS)
        elif isinstance(event, events.WeightsLoaded):
            self._names += event.names
            self._arrivals.append((time.monotonic() - self._started, len(self._names)))

    def _follow_load(self) -> None:
        state = self.session.state
        if not self.is_playing:
            if state.preview and (not self._preview or self._preview.settings != state.settings):
                self._preview, self._names, self._arrivals = state.preview, [], [(0, 0)]
                self._show(0)
                self.say(_ABOUT)
        elif not (state.is_loading or self._slower):
            seconds = self._arrivals[-1][0]
            if state.model and self._preview and 0 < seconds < _REPLAY_S / 2:
                self._slower, self._started = round(_REPLAY_S / seconds), time.monotonic()
                self.timer.start(FRAME_MS)
                self.say(f"A replay of that load, {self._slower}× slower.", REPLAY)
            else:
                self._end()

    def _advance(self) -> None:
        seconds = (time.monotonic() - self._started) / (self._slower or 1)
        if self._slower and seconds >= self._arrivals[-1][0]:
            self._end()
        else:
            self._show(seconds)

    def _end(self) -> None:
        self.timer.stop()
        self._show(self._arrivals[-1][0])
        self.finish()
        self._show_proof()

    def _show_proof(self) -> None:
        if self._names and not self.is_playing and (proof := self.session.state.proof):
            self.say(proof.summary, self.badge)

    def _show(self, seconds: float) -> None:
        if (preview := self._preview) is None:
            return
        plan, times = preview.review.plan, np.transpose(self._arrivals)
        loaded = set(self._names[: round(float(np.interp(seconds, times[0], times[1])))])
        self.tensors.show_weights(self.session.state.topology, plan, loaded, None)
        sizes = np.array([weight.shard_bytes for weight in plan.weights])
        filled = sizes[[weight.name in loaded for weight in plan.weights]].sum(0)
        levels = zip(self.tensors.keys(), sizes.sum(0).tolist(), filled.tolist(), strict=True)
        formats = dict.fromkeys(each.source_encoding for each in preview.review.conversions)
        is_random = random_source(preview.settings.model) is not None
        origin = "random weights" if is_random else f"{', '.join(formats)} on disk"
        source = f"{origin} → {preview.review.choices['quant'].value}"
        self.vessels.show_levels(source, [Vessel(key.text, key.colour, *n) for key, *n in levels])
        self.figure.setText(format_bytes(filled.sum()) if self._names else "–")
        self.unit.setText(f"in {duration(seconds)}" if self._names else "")
