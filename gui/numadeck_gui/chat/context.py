"""How much of the model's context the conversation and the draft take, and what to do when full."""

from collections.abc import Callable
from functools import partial

from msgspec.structs import replace
from PySide6.QtCore import QRectF, Signal
from PySide6.QtGui import QPainter, QPaintEvent
from PySide6.QtWidgets import QFrame, QWidget

from numadeck.protocol.commands import CountTokens
from numadeck.protocol.events import Counted, Failed
from numadeck_gui.chat.dialogue import Dialogue
from numadeck_gui.link.session import Session
from numadeck_gui.model.conversation import Draft, as_messages, read_turns, turns_before
from numadeck_gui.shell import theme
from numadeck_gui.shell.theme import Tone
from numadeck_gui.timers import single_shot
from numadeck_gui.widgets.bars import draw_bar
from numadeck_gui.widgets.controls import Button, set_available
from numadeck_gui.widgets.layout import row
from numadeck_gui.widgets.text import RIGHT, Label, draw_text, tip

_COUNT_DELAY_MS = 200
_LEAST_REPLY = 16  # With less room than this, the context counts as full.
_BAR = 44


def _reply_room(context: int) -> int:
    """What making room leaves free for the reply."""
    return min(context // 4, 2048)


class ContextMeter(QWidget):
    """The engine counts, with the model's own template, whenever no reply is running."""

    changed = Signal()

    def __init__(self, session: Session, dialogue: Dialogue, draft: Callable[[], Draft]) -> None:
        super().__init__()
        self._session, self._dialogue, self._draft = session, dialogue, draft
        self.count: Counted | None = None
        self.text = ""
        self._is_asking = self._is_stale = False
        self._soon = single_shot(self, _COUNT_DELAY_MS, self._ask)
        self.setFixedSize(_BAR + 118, 18)
        self.setAccessibleName("Context")
        dialogue.grew.connect(self._show)
        dialogue.opened.connect(partial(self._counted, None))

    @property
    def context(self) -> int:
        model = self._session.state.model
        return model.preview.review.plan.cache.context if model else 0

    @property
    def used(self) -> int:
        if stats := self._dialogue.live_stats:
            return stats.prompt_tokens + stats.generated_tokens
        return self.count.prompt_tokens if self.count else 0

    @property
    def is_full(self) -> bool:
        return bool(self.count and self.context and self.used + _LEAST_REPLY > self.context)

    @property
    def is_counting(self) -> bool:
        return self._is_asking or self._soon.isActive()

    def recount(self) -> None:
        self._soon.start()

    def paintEvent(self, event: QPaintEvent) -> None:
        if not self.text:
            return
        share = self.used / max(self.context, 1)
        tone: Tone = "bad" if self.is_full else "warning" if share > 0.85 else "accent"
        with QPainter(self) as painter:
            box = QRectF(self.rect())
            draw_text(painter, box.adjusted(0, 0, -_BAR - 6, 0), self.text, align=RIGHT)
            track = QRectF(box.right() - _BAR, 6, _BAR, 6)
            draw_bar(painter, track, [(min(share, 1), theme.current().tone(tone))], 1)

    def _ask(self) -> None:
        state = self._session.state
        if not state.can_chat:
            self._counted(None)
        elif self._is_asking:
            self._is_stale = True
        elif self._dialogue.running is None:
            messages = as_messages(self._dialogue.conversation, self._draft())
            most = self.context - _reply_room(self.context)
            self._is_asking = True
            command = CountTokens(messages, self._dialogue.options, most)
            self._session.requests.ask(command, self._answered)

    def _answered(self, result: Counted | Failed) -> None:
        """A failure is not reported here: sending would meet it too."""
        self._is_asking, is_stale, self._is_stale = False, self._is_stale, False
        self._counted(result if isinstance(result, Counted) else None)
        if is_stale:
            self._ask()

    def _counted(self, count: Counted | None) -> None:
        self.count = count
        self._show()
        self.changed.emit()

    def _show(self) -> None:
        about = "≈" if self.count and not self.count.is_exact else ""
        text = f"{about}{self.used:,} / {self.context:,}" if self.used and self.context else ""
        if text != self.text:
            self.text = text
            detail = f"{text} tokens of the context, with the message that you are writing."
            self.setToolTip(tip(detail if text else ""))
            self.setAccessibleDescription(text)
            self.update()


class ContextOffer(QFrame):
    """Nothing is ever left out unasked."""

    def __init__(
        self, session: Session, dialogue: Dialogue, meter: ContextMeter, draft: Callable[[], Draft]
    ) -> None:
        super().__init__()
        self.setObjectName("notice")
        self._session, self._dialogue, self._meter, self._draft = session, dialogue, meter, draft
        self.cause = Label(style="strong", wrap=True)
        self.enlarge = Button("", self._enlarge)
        self.drop = Button("Drop the oldest turns", self._drop)
        self.new_chat = Button(
            "New chat", lambda: dialogue.start(is_temporary=dialogue.is_temporary)
        )
        buttons = self.enlarge, self.drop, self.new_chat
        self.setLayout(row((self.cause, 1), *buttons, spacing=6, margins=(11, 5, 6, 5)))
        self.hide()
        meter.changed.connect(self.refresh)

    def refresh(self) -> None:
        meter, model = self._meter, self._session.state.model
        is_cut = self._dialogue.filled_context(meter.context)
        self.setVisible(
            bool(model and self._dialogue.running is None and (meter.is_full or is_cut))
        )
        if self.isHidden() or model is None:
            return
        self.cause.setText(
            "The context is full." if meter.is_full else "The reply filled the context."
        )
        larger, longest = self._larger(), model.preview.summary.context
        self.enlarge.relabel(f"Load with {larger:,}" if larger else "A larger context")
        too_long = "" if larger else f"This model reads at most {longest:,} tokens."
        against = too_long or self._session.obstacle_to_engine
        set_available(self.enlarge, against, "Loads the model again with this context.")
        surplus = meter.count.surplus_turns if meter.count else None
        against = "" if surplus else "Dropping turns would not make enough room."
        set_available(self.drop, against, f"The model stops reading {surplus}. They stay on show.")

    def _larger(self) -> int | None:
        model, meter = self._session.state.model, self._meter
        needed = max(meter.used + _LEAST_REPLY, meter.context + 1)
        longest = model.preview.summary.context if model else 0
        wanted = 1 << (needed + _reply_room(needed) - 1).bit_length()
        return min(wanted, longest) if needed <= longest else None

    def _enlarge(self) -> None:
        state, larger = self._session.state, self._larger()
        if (loaded := state.model_settings) and larger:
            pool = loaded.cache_tokens and max(loaded.cache_tokens, larger)
            untuned = state.untuned and replace(state.untuned, context=larger, cache_tokens=pool)
            self._session.use_settings(replace(loaded, context=larger, cache_tokens=pool), untuned)
            self._session.load()

    def _drop(self) -> None:
        conversation, count = self._dialogue.conversation, self._meter.count
        before = turns_before(conversation, self._draft())
        if count and (dropped := read_turns(conversation, before)[: count.surplus_turns or 0]):
            self._dialogue.leave_out(before.index(dropped[-1]) + 1)
