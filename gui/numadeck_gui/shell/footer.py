"""The strip along the bottom: stage, amount, rate and time left."""

from PySide6.QtWidgets import QFrame, QProgressBar

from numadeck.units import format_bytes
from numadeck_gui.formatting import duration, joined
from numadeck_gui.link.requests import Request
from numadeck_gui.link.session import Session
from numadeck_gui.widgets.layout import row
from numadeck_gui.widgets.text import RIGHT, Line

_STEPS = 1000  # The bar counts in 32-bit numbers, so it never sees bytes.


class Footer(QFrame):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self.setObjectName("footer")
        self._session = session
        self.message = Line()
        self.amount = Line(align=RIGHT)
        self.bar = QProgressBar(maximum=_STEPS, textVisible=False)
        self.bar.setAccessibleName("Progress")
        self.bar.setFixedWidth(260)
        parts = (self.message, 3), (self.amount, 2), self.bar
        self.setLayout(row(*parts, spacing=12, margins=(14, 5, 14, 5)))
        requests = session.requests
        for signal in (requests.work_changed, requests.progressed, session.logged, session.changed):
            signal.connect(self._refresh)
        self._refresh()

    def show_work(self, work: Request) -> None:
        progress = work.progress
        self.message.show_text(progress.stage if progress else work.title, "text")
        self.amount.show_text(_amount(work))
        # Without a total there is no bar: a moving one would cost the model CPU time.
        self.bar.setVisible(bool(progress and progress.total))
        if progress and progress.total:
            self.bar.setValue(min(_STEPS * progress.done // progress.total, _STEPS))

    def _refresh(self) -> None:
        state = self._session.state
        if state.is_silent:
            self.message.show_text("Waiting for the engine", "warning")
        elif work := self._session.requests.work:
            self.show_work(work)
            return
        else:
            idle = "" if state.ended else "Ready"
            self.message.show_text(state.news.text if state.news else idle, "muted")
        self.amount.show_text("")
        self.bar.hide()


def _amount(work: Request) -> str:
    if (progress := work.progress) is None or not (progress.done or progress.total):
        return ""

    def written(amount: float) -> str:
        is_bytes = progress.unit == "bytes"
        return format_bytes(amount) if is_bytes else f"{amount:,.0f} {progress.unit}"

    done = format_bytes(progress.done) if progress.unit == "bytes" else f"{progress.done:,}"
    parts = [f"{done} of {written(progress.total)}" if progress.total else written(progress.done)]
    if work.per_second and work.per_second > 0:
        parts.append("" if progress.unit == "steps" else f"{written(work.per_second)}/s")
        if progress.total > progress.done:
            seconds = (progress.total - progress.done) / work.per_second
            parts.append(f"{duration(max(round(seconds), 1))} left")
    return joined(*parts)
