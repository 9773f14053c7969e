"""How much runs at once: a line that sums it up, and the controls behind it."""

from PySide6.QtWidgets import QWidget

from numadeck.planning.plan import CachePlan
from numadeck_gui.formatting import counted, joined
from numadeck_gui.link.session import Session
from numadeck_gui.panels.form import Form, auto_text, count_box
from numadeck_gui.widgets.controls import Button
from numadeck_gui.widgets.layout import column, frame, row
from numadeck_gui.widgets.text import Line, tip

_NAMES = ("parallel", "cache_tokens", "batch")


class CapacityControls(QWidget):
    def __init__(self, session: Session, form: Form) -> None:
        super().__init__()
        self._state, self._form = session.state, form
        self.parallel, self.batch = count_box("parallel"), count_box("batch")
        self.cache = count_box("cache_tokens", blank="Auto")
        pairs = zip(_NAMES, (self.parallel, self.cache, self.batch), strict=True)
        self._fields = frame(row(*((form.add(*pair), 1) for pair in pairs), spacing=6))
        self._fields.hide()
        self.summary = Line()
        self.toggle = Button("Capacity", kind="link")
        self.toggle.setToolTip(tip("Parallel replies, their shared cache, and the batch."))
        self.toggle.setCheckable(True)
        self.toggle.toggled.connect(self._fields.setVisible)
        heading = row((self.summary, 1), self.toggle, spacing=4)
        self.setLayout(column(heading, self._fields, spacing=2))

    def refresh(self) -> None:
        state, form = self._state, self._form
        settings = state.settings
        cache = state.preview.review.plan.cache if state.preview else None
        is_auto = settings.cache_tokens is None
        auto = auto_text(is_auto and cache and cache.tokens)
        self.cache.set_blank(auto)
        self.cache.start = cache.context if cache else settings.context or 1024
        form.show("parallel", settings.parallel, why=self._explain_parallel(cache))
        form.show("cache_tokens", settings.cache_tokens, why=_explain_cache(cache))
        form.show("batch", settings.batch)
        self.summary.show_text(
            joined(
                f"{settings.parallel} parallel",
                f"cache {auto if is_auto else settings.cache_tokens}",
                f"batch {settings.batch}",
            ),
            "warning" if state.changed.intersection(_NAMES) else "muted",
            _explain_cache(cache),
        )
        if state.failure and state.failure.setting in _NAMES:
            self.toggle.setChecked(True)

    def _explain_parallel(self, cache: CachePlan | None) -> str:
        if cache and cache.parallel < self._state.settings.parallel:
            return f"Only {cache.parallel} run, because each takes a token of the batch."
        return ""


def _explain_cache(cache: CachePlan | None) -> str:
    if cache is None:
        return ""
    full = counted(cache.tokens // cache.context, "full context")
    return f"The cache holds {full}, or {cache.tokens // cache.parallel:,} tokens for each reply."
