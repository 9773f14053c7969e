"""The Chat tab: it arranges the parts, and holds the message that is being written."""

from functools import partial

from PySide6.QtCore import QTimer
from PySide6.QtGui import QDragEnterEvent, QDropEvent, QHideEvent, QShowEvent, QTextCursor

from numadeck.errors import NumadeckError
from numadeck.protocol.events import Failed
from numadeck.records.conversation import Turn
from numadeck_gui.chat.archive import Archive
from numadeck_gui.chat.context import ContextMeter, ContextOffer
from numadeck_gui.chat.dialogue import Dialogue
from numadeck_gui.chat.settings import ChatSettings
from numadeck_gui.chat.shelf import Shelf
from numadeck_gui.chat.tools import CompareMenu, ReasoningSwitch, ShadingMenu
from numadeck_gui.chat.transcript import Transcript
from numadeck_gui.chat.tray import Tray, files_in
from numadeck_gui.chat.welcome import Welcome
from numadeck_gui.formatting import joined
from numadeck_gui.link.rival import Rival
from numadeck_gui.link.session import Session
from numadeck_gui.model.conversation import Draft
from numadeck_gui.views.prompt_view import PromptView
from numadeck_gui.widgets.controls import Button, set_available
from numadeck_gui.widgets.layout import STRETCH, column, frame, row, scrolled, stack
from numadeck_gui.widgets.text import Label, Line, tip

_LOOK_INTERVAL_MS = 2000
_WIDTH_FOR_BOTH_SIDES = 1250


class ChatView(PromptView):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.archive, self.rival = Archive(self), Rival(session)
        self.dialogue = dialogue = Dialogue(session, self.archive, self.rival)
        self._edited: Turn | None = None
        self._put_aside = Draft()  # What the box held before an edit.
        self._model = session.state.model
        self.welcome = Welcome(session, self.ask)
        self.transcript = Transcript(dialogue, session.state, self._obstacle, self.edit)
        self.shelf, self.sampling = Shelf(self.archive, dialogue), ChatSettings(session, dialogue)
        self.tray, self.meter = Tray(session), ContextMeter(session, dialogue, self.draft)
        self.offer = ContextOffer(session, dialogue, self.meter, self.draft)
        self.reasoning = ReasoningSwitch(session, dialogue)
        self.shading = ShadingMenu(self.transcript.shade)
        self.compare = CompareMenu(session, self.rival)
        self.new_chat = Button("New chat", dialogue.start, kind="link")
        self.attach = Button("Attach", self.tray.choose, kind="link")
        self.attach.setToolTip(tip("Text, source or PDF files. You can also drop or paste them."))
        self.cancel_edit = Button("Cancel", self._end_edit, kind="link")
        self.chats, self.toggle = Button("Chats", kind="link"), Button("Settings", kind="link")
        self.chats.setToolTip(tip("Saved conversations (Ctrl+F searches them)"))
        self.toggle.setToolTip(tip("The system prompt, sampling and presets"))
        self._summary = Line()
        self._look = QTimer(self, interval=_LOOK_INTERVAL_MS)
        self._arrange()
        self._connect()
        if id := session.preferences.conversation:
            dialogue.open(id)

    @property
    def running(self) -> int | None:
        return self.dialogue.running

    @property
    def turns(self) -> list[Turn]:
        return self.dialogue.conversation.path()

    def draft(self) -> Draft:
        return Draft(self.composer.toPlainText(), tuple(self.tray.files), self._edited)

    def ask(self, text: str) -> None:
        self.composer.setPlainText(text)
        self.composer.setFocus()
        self.send.click()

    def edit(self, turn: Turn) -> None:
        if self._edited is None:
            self._put_aside = self.draft()
        self._show_draft(Draft(turn.prompt, turn.attachments, turn))

    def search(self) -> None:
        self.chats.setChecked(True)
        self.shelf.search.setFocus()
        self.shelf.search.selectAll()

    def shut(self) -> None:
        """Saves what is not saved yet."""
        self.sampling.flush()
        self.dialogue.save_running()
        for disk in (self.archive.disk, self.tray.disk):
            disk.close()

    def has_input(self) -> bool:
        return not self.draft().is_empty

    def reason_against(self) -> str:
        return super().reason_against() or ("A file is being read." if self.tray.is_reading else "")

    def start(self, text: str) -> None:
        draft = self.draft()
        self._end_edit()
        self.transcript.follow()
        self.dialogue.send(draft)

    def refresh(self) -> None:
        super().refresh()
        dialogue = self.dialogue
        has_turns = bool(dialogue.conversation.turns)
        self._pages.setCurrentIndex(int(has_turns))
        self.welcome.refresh(self._obstacle(), dialogue.is_temporary)
        for part in (self.transcript, self.reasoning, self.compare, self.offer):
            part.refresh()
        self._refresh_summary()
        against = "" if has_turns or dialogue.is_temporary else "The chat is empty."
        set_available(self.new_chat, against, "Start another chat (Ctrl+N)")
        if self.session.state.model is not self._model:
            self._model = self.session.state.model
            self.meter.recount()

    def showEvent(self, event: QShowEvent) -> None:
        self._look.start()

    def hideEvent(self, event: QHideEvent) -> None:
        self._look.stop()

    def dragEnterEvent(self, event: QDragEnterEvent) -> None:
        event.setAccepted(bool(files_in(event.mimeData())) or event.mimeData().hasText())

    def dropEvent(self, event: QDropEvent) -> None:
        self.composer.insertFromMimeData(event.mimeData())

    def _arrange(self) -> None:
        self._pages = stack(self.welcome, self.transcript)
        editing = Label(
            "Editing an earlier message. Its other versions are kept.", "small", "accent"
        )
        self._editing = frame(row(editing, self.cancel_edit, STRETCH))
        self._settings = scrolled(column(self.sampling, margins=(0, 0, 4, 0)))
        self._settings.setFixedWidth(332)
        for each in (self._editing, self.shelf, self._settings):
            each.hide()
        links = self.chats, self.new_chat, self.attach, self.toggle, self.shading, self.compare
        tools = row(*links, self.reasoning, 6, (self._summary, 1), self.meter, spacing=2)
        above = (self._pages, 1), self.shelf.undo, self.offer, tools, self._editing, self.tray
        self.composer.setPlaceholderText("Send a message")
        self.composer.divert = self.tray.take
        self.setAcceptDrops(True)
        self.arrange(*above, left=self.shelf, right=self._settings)

    def _connect(self) -> None:
        dialogue = self.dialogue
        for button, side, other in (
            (self.chats, self.shelf, self.toggle),
            (self.toggle, self._settings, self.chats),
        ):
            button.setCheckable(True)
            button.toggled.connect(partial(self._make_way, other))
            button.toggled.connect(side.setVisible)
        self.chats.setChecked(self.session.preferences.shows_chats)
        self.chats.toggled.connect(self._remember_shelf)
        for signal in (dialogue.rearranged, self.rival.changed, self.tray.changed):
            signal.connect(self.refresh)
        for signal in (
            dialogue.rearranged,
            self.tray.changed,
            self.composer.textChanged,
            self.sampling.changed,
        ):
            signal.connect(self.meter.recount)
        self.session.requests.work_changed.connect(self.compare.refresh)
        self.sampling.changed.connect(self._refresh_summary)
        dialogue.opened.connect(self._opened)
        dialogue.ended.connect(self._ended)
        self.archive.failed.connect(self._report)
        self.tray.failed.connect(self._report)
        self._look.timeout.connect(self.archive.look_for_changes)

    def _make_way(self, other: Button, is_shown: bool) -> None:
        if is_shown and self.width() < _WIDTH_FOR_BOTH_SIDES:
            other.setChecked(False)

    def _remember_shelf(self, is_shown: bool) -> None:
        self.session.preferences.shows_chats = is_shown
        self.session.preferences_changed.emit()

    def _obstacle(self) -> str:
        return "A reply is running." if self.running is not None else self.reason_against()

    def _refresh_summary(self) -> None:
        is_temporary = self.dialogue.is_temporary
        text = joined("Temporary" if is_temporary else "", self.sampling.summary())
        self._summary.show_text(text, "warning" if is_temporary else "muted")

    def _show_draft(self, draft: Draft) -> None:
        self._edited = draft.replaces
        self._editing.setVisible(self._edited is not None)
        self.composer.setPlainText(draft.text)
        self.composer.moveCursor(QTextCursor.MoveOperation.End)
        self.tray.show_files(draft.attachments)
        if self.isVisible():
            self.composer.setFocus()

    def _end_edit(self) -> None:
        draft, self._put_aside = self._put_aside, Draft()
        self._show_draft(draft)

    def _opened(self) -> None:
        self.notice.hide()
        if self._edited and self._edited.id not in {turn.id for turn in self.turns}:
            self._show_draft(_both(self.draft()._replace(replaces=None), self._put_aside))
            self._put_aside = Draft()

    def _ended(self, failure: Failed | None, draft: Draft | None) -> None:
        if draft and draft.replaces and self._edited is None:
            self._put_aside = self.draft()
            self._show_draft(draft)
        elif draft:  # Nothing came of it, so it goes back to be changed or sent again.
            self._show_draft(_both(draft, self.draft()))
        self.finish(failure)

    def _report(self, error: NumadeckError) -> None:
        self.session.log(str(error), "bad")
        self.notice.report_error(error)


def _both(first: Draft, second: Draft) -> Draft:
    text = "\n\n".join(filter(None, (first.text, second.text)))
    return Draft(text, first.attachments + second.attachments, first.replaces)
