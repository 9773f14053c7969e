"""A second model, loaded beside the first to answer the same prompts."""

from PySide6.QtCore import QObject, Signal

from numadeck.protocol import commands, events
from numadeck.settings import Settings
from numadeck_gui.formatting import short_name
from numadeck_gui.link.session import Session


class Rival(QObject):
    NAME = "numadeck:compared"

    changed = Signal()

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._session = session
        self.model: events.Loaded | None = None
        session.changed.connect(self._follow_first)
        session.requests.noticed.connect(self._notice)

    def load(self, settings: Settings) -> None:
        command = commands.Load(settings, beside_as=self.NAME)
        self._session.send(command, self._loaded, title=f"Loading {short_name(settings.model)}")

    def unload(self) -> None:
        self._session.send(commands.Unload(self.NAME), lambda _: None, title="Unloading")

    def _loaded(self, event: events.Loaded) -> None:
        self.model = event
        self.changed.emit()

    def _notice(self, event: events.Event) -> None:
        if isinstance(event, events.ModelUnloaded) and event.model == self.NAME:
            self._forget()

    def _follow_first(self) -> None:
        if self._session.state.model is None:
            self._forget()

    def _forget(self) -> None:
        if self.model:
            self.model = None
            self.changed.emit()
