"""One reply: its reasoning, its text, its figures and its actions."""

from collections.abc import Callable
from functools import partial

from PySide6.QtWidgets import QWidget

from numadeck.records.conversation import Turn
from numadeck_gui.chat.dialogue import Dialogue
from numadeck_gui.chat.markdown_view import MarkdownView
from numadeck_gui.chat.token_view import Shading, TokenView
from numadeck_gui.formatting import duration, joined, rate
from numadeck_gui.model.conversation import describe_reply, describe_settings
from numadeck_gui.shell.theme import Tone
from numadeck_gui.widgets.controls import Button, copy_button, set_available
from numadeck_gui.widgets.layout import STRETCH, column, frame, row
from numadeck_gui.widgets.text import Label, Line


class ReplyView(QWidget):
    def __init__(self, dialogue: Dialogue, turn: Turn, shading: Shading | None) -> None:
        super().__init__()
        self._dialogue, self.turn = dialogue, turn
        self.fold = Button("Reasoning", kind="link", icon="chevron-right")
        self.fold.setCheckable(True)
        self.fold.toggled.connect(self._unfold)
        self.fold.hide()
        self.reasoning, self.body = MarkdownView("muted"), MarkdownView()
        self._aside = frame(column(self.reasoning, margins=(12, 0, 0, 0)), "aside")
        self._aside.hide()
        self.tokens = TokenView(shading) if shading else None
        self.footnote = Line()
        self.details = Label(style="small", tone="muted", wrap=True)
        self.details.hide()
        self.copy = copy_button(lambda: turn.reply.text, "Copy the reply", "quiet")
        self.regenerate = _quiet("Regenerate", partial(dialogue.regenerate, turn), "again")
        self.resume = _quiet("Continue", partial(dialogue.resume, turn), "continue")
        self.explain = _quiet("Its model and settings", self._explain, "info")
        self.keep = Button("Go on with this", partial(dialogue.choose, turn), kind="link")
        actions = self.copy, self.regenerate, self.resume, self.explain
        self.foot = row(*actions, 4, (self.footnote, 1), spacing=0)
        self.heading = Line(style="strong", tone="text")
        compared = frame(row((self.heading, 1), self.keep, margins=(0, 0, 0, 2)), "underlined")
        compared.setFixedHeight(24)
        parts = compared, row(self.fold, STRETCH), self._aside, self.body, self.tokens or 0
        self.setLayout(column(*parts, self.foot, self.details, spacing=4))
        compared.setHidden(not turn.rival)

    def advance(self) -> bool:
        """Draws some more. False once all is drawn."""
        reply = self.turn.reply
        self._caption()
        if self.tokens:
            if (notes := self._dialogue.notes_of(self.turn)) is None:
                return False
            self.tokens.setVisible(bool(notes))
            self.body.setVisible(not notes)
            if notes:  # They include the reasoning.
                self.fold.hide()
                return self.tokens.advance(notes)
        is_busy = self.fold.isChecked() and self.reasoning.advance(reply.reasoning)
        return is_busy or self.body.advance(reply.text)

    def refresh(self, obstacle: str, obstacle_to_resume: str, *, is_chosen: bool) -> None:
        reply = self.turn.reply
        set_available(self.regenerate, obstacle, "Regenerate. This version is kept.")
        set_available(self.resume, obstacle or obstacle_to_resume, "Continue this reply")
        self.resume.setVisible(reply.ending != "stop" and not self._dialogue.is_live(self.turn))
        self.keep.setVisible(not is_chosen)
        set_available(self.keep, "", "The conversation goes on from the other reply until then.")
        self.details.setText(describe_settings(reply))
        self._caption()

    def _caption(self) -> None:
        reply, is_live = self.turn.reply, self._dialogue.is_live(self.turn)
        speed = rate(reply.stats.decode_tps) if reply.stats else ""
        self.heading.show_text(joined(reply.formats, speed, reply.model))
        if is_live:
            self.footnote.show_text(joined(speed, reply.model, reply.formats), "muted")
        else:
            tone: Tone = "warning" if reply.ending in ("failed", "unfinished") else "muted"
            self.footnote.show_text(describe_reply(reply), tone, describe_settings(reply))
        if reply.reasoning and not (self.tokens and self.tokens.boxes):
            seconds = duration(max(round(reply.reasoning_s), 1) if is_live else reply.reasoning_s)
            is_going = is_live and not reply.text
            text = f"Reasoning… {seconds}" if is_going else f"Reasoned for {seconds}"
            if text != self.fold.accessibleName():
                self.fold.relabel(
                    text, "chevron-down" if self.fold.isChecked() else "chevron-right"
                )
            self.fold.show()

    def _unfold(self, is_open: bool) -> None:
        self._aside.setVisible(is_open)
        self.fold.relabel(
            self.fold.accessibleName(), "chevron-down" if is_open else "chevron-right"
        )
        self._dialogue.grew.emit()

    def _explain(self) -> None:
        self.details.setVisible(self.details.isHidden())


def _quiet(text: str, action: Callable[[], object], icon: str) -> Button:
    return Button(text, action, kind="quiet", icon=icon)
