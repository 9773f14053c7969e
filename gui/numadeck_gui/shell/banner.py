"""The notice above the charts, for what belongs to no panel."""

from numadeck.protocol.events import EngineEnded, Failed, HostLost
from numadeck_gui.link.session import Session
from numadeck_gui.widgets.notice import Notice


class Banner(Notice):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session
        self._ended: EngineEnded | HostLost | None = None
        self._failure: Failed | None = None
        self._was_loading = False
        self._settings = session.state.settings
        session.failed.connect(self._show_failure)
        session.warned.connect(self._show_warning)
        session.moved.connect(self.hide)
        session.changed.connect(self._follow_state)

    def _show_failure(self, failure: Failed) -> None:
        if self._ended is None:
            self._failure = failure
            action = ("Load anyway", self._load_anyway) if self._can_override(failure) else None
            self.report(failure.cause, failure.remedy, action=action)
            self._follow_state()

    def _show_warning(self, text: str) -> None:
        if self._ended is None and (self._failure is None or self.isHidden()):
            self._failure = None
            self.report(text, tone="warning")

    def _follow_state(self) -> None:
        state = self._session.state
        has_begun, self._was_loading = state.is_loading > self._was_loading, state.is_loading
        # A panel that already gives the same cause is enough.
        is_repeat = self._failure and state.refusal and self._failure.cause == state.refusal.cause
        is_edited, self._settings = state.settings != self._settings, state.settings
        is_outdated = is_edited and self._failure and self._failure.kind == "FitError"
        is_over = has_begun or is_repeat or is_outdated
        ended = state.ended or state.lost
        if (is_over or self._ended) and not ended:
            self._failure = None
            self.hide()
        if ended and ended is not self._ended:
            remedy = f"{ended.remedy} Your settings and the chat are kept."
            restart = state.restart_verb, self._session.start_engine
            action = restart if state.ended else ("Reconnect", self._session.load)
            self.report(ended.cause, remedy, action=action, closable=False)
        self._ended = ended

    def _can_override(self, failure: Failed) -> bool:
        state = self._session.state
        is_short = state.preview is not None and not state.preview.review.fit.fits
        return failure.kind == "FitError" and is_short and not state.settings.overcommit

    def _load_anyway(self) -> None:
        self._session.edit(overcommit=True)
        self._session.load()
