"""The notice that stands for as long as the engine does not answer."""

from numadeck_gui.link.session import Session
from numadeck_gui.widgets.notice import Notice


class SilenceNotice(Notice):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session
        session.changed.connect(self._refresh)
        self._refresh()

    def _refresh(self) -> None:
        state = self._session.state
        if not state.is_silent:
            self.hide()
            return
        link = f", or the link to {state.remote.label} may have stalled" if state.remote else ""
        self.report(
            "The engine is not answering.",
            f"It may be suspended or swapping{link}. Its work goes on if it answers again.",
            tone="warning",
            action=(state.restart_verb, self._session.restart_engine),
            closable=False,
        )
