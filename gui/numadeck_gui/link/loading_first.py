"""Work for the present settings, which loads them first if need be."""

from collections.abc import Callable

from PySide6.QtCore import QObject

from numadeck_gui.link.session import Session


class LoadingFirst(QObject):
    def __init__(
        self,
        session: Session,
        work: Callable[[], object],
        otherwise: Callable[[], object] = lambda: None,
    ) -> None:
        super().__init__(session)
        self._session, self._work, self._otherwise = session, work, otherwise
        self.is_waiting = False
        session.changed.connect(self._go_on)
        session.placement_changed.connect(self._go_on)

    def start(self) -> None:
        if self._session.obstacle_to_work:  # A click can enter a value that is rejected.
            self._otherwise()
            return
        if not self._is_loaded():
            self._session.load()
        self.is_waiting = True
        self._go_on()

    def _is_loaded(self) -> bool:
        return self._session.state.model is not None and not self._session.state.changed

    def _go_on(self) -> None:
        """Planning and proving follow each load, and would take their time from a measurement."""
        state = self._session.state
        if self.is_waiting and not (state.is_loading or state.is_planning or state.is_proving):
            self.is_waiting = False
            (self._work if self._is_loaded() else self._otherwise)()
