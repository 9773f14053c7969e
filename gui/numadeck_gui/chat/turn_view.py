"""A prompt, with its reply or the two that are compared."""

from collections.abc import Callable
from functools import partial

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QWidget

from numadeck.records.conversation import Attachment, Turn
from numadeck_gui.chat.dialogue import Dialogue
from numadeck_gui.chat.reply_view import ReplyView
from numadeck_gui.chat.text_box import TextBox, in_one_block, look
from numadeck_gui.chat.token_view import Shading
from numadeck_gui.formatting import counted, joined
from numadeck_gui.widgets.controls import Button, copy_button, set_available
from numadeck_gui.widgets.layout import STRETCH, column, frame, row
from numadeck_gui.widgets.text import Label, text_width

_MOST_SHOWN = 3000  # Characters of one prompt. Copy and Edit have the rest.
_TOP = Qt.AlignmentFlag.AlignTop


def describe_attachment(file: Attachment) -> str:
    size = counted(len(file.text), "character")
    return joined(
        file.name, size if file.tokens is None else counted(file.tokens, "token"), file.remark
    )


class TurnView(QWidget):
    def __init__(
        self,
        dialogue: Dialogue,
        turns: list[Turn],
        shading: Shading | None,
        edit: Callable[[Turn], object],
    ) -> None:
        super().__init__()
        self._dialogue, self.turns = dialogue, turns
        self.chosen = first = turns[0]
        self.prompt = TextBox("Your message")
        self.copy = copy_button(lambda: first.prompt, "Copy the message", "quiet")
        self.edit = Button("Edit and resend", lambda: edit(self.chosen), kind="quiet", icon="edit")
        self.earlier = Button(
            "Earlier version", partial(self._turn, -1), kind="quiet", icon="chevron-left"
        )
        self.later = Button(
            "Later version", partial(self._turn, 1), kind="quiet", icon="chevron-right"
        )
        self.version = Label(style="small", tone="muted")
        self._pager = frame(row(self.earlier, self.version, self.later, spacing=0))
        self.restore = Button("Read them again", partial(dialogue.leave_out, 0), kind="link")
        left_out = Label("The model no longer reads the turns above.", "small", "warning")
        self._divider = frame(row(STRETCH, left_out, self.restore, STRETCH))
        bubble = frame(column(self.prompt, margins=(12, 8, 12, 8)), "bubble")
        bubble.setMaximumWidth(self._write_prompt(first) + 28)
        asked = row((bubble, 1000), 4, self.copy, self.edit, self._pager, STRETCH, spacing=0)
        self.replies = [ReplyView(dialogue, turn, shading) for turn in turns]
        answered = row(*((reply, 1) for reply in self.replies), spacing=22, margins=(2, 0, 0, 0))
        for reply in self.replies:
            answered.setAlignment(reply, _TOP)
        self.setLayout(column(self._divider, asked, answered, spacing=6))

    def advance(self) -> bool:
        return any([reply.advance() for reply in self.replies])  # noqa: C419 (all of them)

    def refresh(
        self,
        chosen: Turn,
        obstacle: str,
        obstacle_to_resume: str,
        loaded: tuple[str, str] | None,
        is_first_read: bool,
    ) -> None:
        self.chosen, count = chosen, len(versions := self._versions())
        at = next(at for at, each in enumerate(versions) if each in self.turns)
        self._pager.setVisible(count > 1)
        self.version.setText(f"{at + 1} / {count}")
        self.earlier.setEnabled(at > 0)
        self.later.setEnabled(at + 1 < count)
        self._divider.setVisible(is_first_read)
        set_available(self.edit, "", "Edit and resend. This version is kept.")
        for reply in self.replies:
            own = reply.turn.reply
            other = "" if (own.model, own.formats) == loaded else "Load the model that began it."
            reply.refresh(obstacle, obstacle_to_resume or other, is_chosen=reply.turn is chosen)

    def _versions(self) -> list[Turn]:
        """Two that are compared count as one, which the one last chosen stands for."""
        by_pair: dict[str, Turn] = {}
        for turn in self._dialogue.conversation.versions(self.chosen):
            key = min(turn.id, turn.rival or turn.id)
            if key not in by_pair or turn.chosen_s > by_pair[key].chosen_s:
                by_pair[key] = turn
        return list(by_pair.values())

    def _turn(self, step: int) -> None:
        versions = self._versions()
        self._dialogue.choose(versions[versions.index(self.chosen) + step])

    def _write_prompt(self, turn: Turn) -> int:
        """Returns the width that it would like."""
        files = [f"▤ {describe_attachment(file)}" for file in turn.attachments]
        shown, more = turn.prompt[:_MOST_SHOWN].strip("\n"), len(turn.prompt) - _MOST_SHOWN
        shown += f"… ({more:,} more characters were sent)" if more > 0 else ""
        cursor = self.prompt.end()
        cursor.insertText(
            in_one_block("\n".join([*files, ""] if shown else files)), look("body", "accent")
        )
        cursor.insertText(in_one_block(shown), look())
        widths = [
            text_width(line[:300].expandtabs(), "reading") for line in shown.splitlines()[:50]
        ]
        return max([*widths, *(text_width(line, "body") for line in files), 8])
