"""What the machine is doing, asked of the engine only while some view shows it."""

from collections import deque

from PySide6.QtCore import QObject, Signal

from numadeck.protocol import commands, events
from numadeck.protocol.activity import Activity, ExpertUse
from numadeck_gui.link.session import Session

MOST_READINGS = 80


class ActivityWatch(QObject):
    changed = Signal()

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._session = session
        self._viewers: set[QObject] = set()
        self._model: events.Loaded | None = None
        self._is_on = False
        self.latest: Activity | None = None  # None while the model rests.
        self.experts: ExpertUse | None = None
        self.readings: deque[Activity] = deque(maxlen=MOST_READINGS)
        session.changed.connect(self._follow_model)
        session.requests.noticed.connect(self._notice)

    def want(self, viewer: QObject, is_wanted: bool) -> None:
        (self._viewers.add if is_wanted else self._viewers.discard)(viewer)
        if bool(self._viewers) != self._is_on:
            self._switch()

    def _follow_model(self) -> None:
        if (model := self._session.state.model) is not self._model:
            self._model, self.latest, self.experts = model, None, None
            self.readings.clear()
            if self._viewers or self._is_on:
                self._switch()  # The engine may be a new one.
            self.changed.emit()

    def _switch(self) -> None:
        if self._model:  # Any command would start an engine that has ended.
            self._is_on = bool(self._viewers)
            self._session.send(commands.Watch(self._is_on), lambda _: None)

    def _notice(self, event: events.Event) -> None:
        if not isinstance(event, events.Sample) or not (event.activity or self.latest):
            return
        if event.activity is None and self._session.requests.work and self._is_on:
            return  # One step of a long prompt can outlast several samples.
        self.latest = event.activity if self._model else None
        if self.latest:
            self.experts = self.latest.experts
            self.readings.append(self.latest)
        self.changed.emit()
