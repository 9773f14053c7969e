"""How much runs at once: a line that sums it up, and the controls behind it."""

from PySide6.QtWidgets import QWidget

from numadeck.protocol.reports import CachePlan
from numadeck_gui.formatting import counted, joined
from numadeck_gui.link.session import Session
from numadeck_gui.panels.form import Form, auto_text, chosen, count_box, explain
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
        review = state.preview.review if state.preview else None
        cache, choices = (review.plan.cache, review.choices) if review else (None, {})
        auto = auto_text(chosen(choices.get("cache_tokens"), settings.cache_tokens))
        self.cache.set_blank(auto)
        self.cache.start = cache.context if cache else settings.context or 1024
        why = f"{explain(choices.get('cache_tokens'))} {_describe_room(cache)}".strip()
        form.show("parallel", settings.parallel, why=explain(choices.get("parallel")))
        form.show("cache_tokens", settings.cache_tokens, why=why)
        form.show("batch", settings.batch)
        self.summary.show_text(
            joined(
                f"{cache.parallel if cache else settings.parallel} parallel",
                f"cache {settings.cache_tokens or auto}",
                f"batch {settings.batch}",
            ),
            "warning" if state.changed.intersection(_NAMES) else "muted",
            _describe_room(cache),
        )
        if state.failure and state.failure.setting in _NAMES:
            self.toggle.setChecked(True)


def _describe_room(cache: CachePlan | None) -> str:
    if cache is None:
        return ""
    full = counted(cache.tokens // cache.context, "full context")
    return f"The cache holds {full}, or {cache.tokens // cache.parallel:,} tokens for each reply."
