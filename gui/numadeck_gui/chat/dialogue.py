"""The open conversation, and what can be done with it. It outlives models and engines."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace
from PySide6.QtCore import QObject, QTimer, Signal

from numadeck.protocol.commands import Chat
from numadeck.protocol.events import Event, Failed, Loaded, Replied, Text
from numadeck.protocol.results import ReplyStats, TokenNote
from numadeck.records.chat_store import Amendable
from numadeck.records.conversation import Conversation, Turn, title_for
from numadeck.settings.chat import ChatOptions
from numadeck_gui.chat.archive import Archive
from numadeck_gui.link.requests import was_cancelled
from numadeck_gui.link.rival import Rival
from numadeck_gui.link.session import Session
from numadeck_gui.model.conversation import (
    Draft,
    Messages,
    as_messages,
    blank_reply,
    describe_reply,
    turns_before,
)

_SAVE_INTERVAL_MS = 3000
_ALTERNATIVES = 4


@dataclass
class _Run:
    """The replies that are being written, also after their conversation was left."""

    conversation: Conversation
    is_temporary: bool
    turns: list[Turn]  # By lane.
    draft: Draft | None  # What goes back to the user if nothing comes of it.
    is_new: bool
    number: int = 0
    notes: dict[str, list[TokenNote]] = field(default_factory=dict)


class Dialogue(QObject):
    rearranged = Signal()  # Anything but the text of a running reply.
    leaving = Signal()
    opened = Signal()
    grew = Signal()
    ended = Signal(object, object)  # A `Failed` or None, and a `Draft` to give back or None.

    def __init__(self, session: Session, archive: Archive, rival: Rival) -> None:
        super().__init__(session)
        self._session, self._archive, self._rival = session, archive, rival
        self.conversation = Conversation(system_prompt=session.preferences.system_prompt)
        self.is_temporary = False
        self._notes: dict[str, list[TokenNote] | None] = {}  # None while they are being read.
        self._run: _Run | None = None
        self._wanted = ""  # The conversation that is being read.
        self._autosave = QTimer(self, interval=_SAVE_INTERVAL_MS)
        self._autosave.timeout.connect(self.save_running)
        archive.touched.connect(self._catch_up)

    @property
    def running(self) -> int | None:
        return self._run.number if self._run else None

    @property
    def options(self) -> ChatOptions:
        return ChatOptions(reasoning_effort=self.effort, separate_reasoning=True)

    @property
    def effort(self) -> str | None:
        """Of reasoning, where the model's template offers a choice."""
        if (model := self._session.state.model) is None or not model.facts.reasoning_efforts:
            return None
        wanted, facts = self._session.preferences.reasoning_effort, model.facts
        return wanted if wanted in facts.reasoning_efforts else facts.reasoning_effort

    @property
    def live_stats(self) -> ReplyStats | None:
        """Of the reply that this conversation is getting."""
        run = self._run
        return run.turns[0].reply.stats if run and run.conversation is self.conversation else None

    def filled_context(self, context: int) -> bool:
        """Whether the last reply ended because it did."""
        stats = next((turn.reply.stats for turn in self.conversation.path()[-1:]), None)
        return bool(stats and stats.prompt_tokens + stats.generated_tokens == context)

    def is_live(self, turn: Turn) -> bool:
        return bool(self._run and turn in self._run.turns and turn.reply.ending == "unfinished")

    def notes_of(self, turn: Turn) -> Sequence[TokenNote] | None:
        """None until they have been read, which `rearranged` tells."""
        if turn.id not in self._notes:
            self._notes[turn.id] = None
            self._archive.read(
                partial(self._archive.store.notes, [turn.id]), partial(self._noted, turn)
            )
        return self._notes[turn.id]

    def start(self, *, is_temporary: bool = False) -> None:
        system_prompt = self._session.preferences.system_prompt
        self._show(Conversation(system_prompt=system_prompt), is_temporary)

    def open(self, id: str) -> None:
        if self._run and self._run.conversation.id == id:
            self._show(self._run.conversation)
        elif id != self.conversation.id:
            self._wanted = id
            self._archive.read(partial(self._archive.store.read, id), self._was_read)

    def abandon(self, id: str) -> None:
        """It is being deleted, and no later save may bring it back."""
        if self._run and self._run.conversation.id == id:
            self.save_running()
            self._run.is_temporary = True
            self._session.requests.cancel(self._run.number)
        if self.conversation.id == id:
            self.start()

    def send(self, draft: Draft, *, is_repeat: bool = False) -> None:
        conversation, models = self.conversation, self._models()
        before, sampling = turns_before(conversation, draft), self._session.preferences.sampling
        turns = [
            Turn(
                draft.text,
                blank_reply(model, sampling, conversation.system_prompt, self.effort),
                draft.attachments,
                before[-1].id if before else "",
            )
            for model in models
        ]
        if len(turns) > 1:
            turns[0].rival, turns[1].rival = turns[1].id, turns[0].id
        messages = as_messages(conversation, draft)
        if conversation.left_out > len(before):
            self.leave_out(len(before))
        conversation.turns += turns
        conversation.choose(turns[0])
        conversation.title = conversation.title or title_for(turns[0])
        self._notes |= {turn.id: [] for turn in turns}
        given_back = None if is_repeat else draft
        self._ask(_Run(conversation, self.is_temporary, turns, given_back, is_new=True), messages)

    def regenerate(self, turn: Turn) -> None:
        self.send(Draft(turn.prompt, turn.attachments, turn), is_repeat=True)

    def resume(self, turn: Turn) -> None:
        reply = turn.reply
        begun = {"role": "assistant", "content": reply.text, "reasoning_content": reply.reasoning}
        messages = as_messages(self.conversation, Draft(turn.prompt, turn.attachments, turn))
        reply.ending = "unfinished"
        run = _Run(self.conversation, self.is_temporary, [turn], None, is_new=False)
        self._ask(run, (*messages, begun))

    def choose(self, turn: Turn) -> None:
        self.conversation.choose(turn)
        if not self.is_temporary:
            self._archive.save(self.conversation, [turn], {})
        self.rearranged.emit()

    def leave_out(self, turns: int) -> None:
        self.conversation.left_out = turns
        self._amend("left_out")

    def set_system_prompt(self, text: str) -> None:
        self.conversation.system_prompt = text
        if not self.is_temporary:
            self._session.preferences.system_prompt = text
            self._session.preferences_changed.emit()

    def save_system_prompt(self) -> None:
        self._amend("system_prompt")

    def save_running(self) -> None:
        if (run := self._run) and not run.is_temporary:
            notes, run.notes = run.notes, {}
            self._archive.save(run.conversation, run.turns, notes)

    def _models(self) -> list[Loaded]:
        return [model for model in (self._session.state.model, self._rival.model) if model]

    def _amend(self, name: Amendable) -> None:
        own = self.conversation
        if own.turns and not self.is_temporary:
            self._archive.write(
                partial(self._archive.store.amend, own.id, name, getattr(own, name))
            )
        self.rearranged.emit()

    def _show(self, conversation: Conversation, is_temporary: bool = False) -> None:
        self.leaving.emit()
        self.conversation, self.is_temporary = conversation, is_temporary
        self._notes, self._wanted = {}, ""
        self._remember()
        self.opened.emit()
        self.rearranged.emit()

    def _remember(self) -> None:
        preferences, own = self._session.preferences, self.conversation
        id = own.id if own.turns and not self.is_temporary else ""
        if preferences.conversation != id:
            preferences.conversation = id
            self._session.preferences_changed.emit()

    def _was_read(self, conversation: Conversation | None) -> None:
        if conversation and conversation.id == self._wanted:
            self._show(conversation)

    def _noted(self, turn: Turn, found: dict[str, list[TokenNote]]) -> None:
        if turn.id in self._notes:
            unsaved = self._run.notes.get(turn.id, []) if self._run else []
            self._notes[turn.id] = [*found.get(turn.id, []), *unsaved]
            self.rearranged.emit()

    def _catch_up(self) -> None:
        """With what another window has added."""
        own = self.conversation

        def compare(stored: Conversation | None) -> None:
            is_same = stored and self.conversation is own and not (self._run or self._wanted)
            if stored and is_same and stored.time_s > own.time_s:
                self._show(stored)

        if own.turns and not (self.is_temporary or self._run):
            self._archive.read(partial(self._archive.store.read, own.id), compare)

    def _ask(self, run: _Run, messages: Messages) -> None:
        command = Chat(
            messages,
            self._session.preferences.sampling,
            replace(self.options, continue_final_message=not run.is_new),
            rival=self._rival.NAME if len(run.turns) > 1 else "",
            alternatives=_ALTERNATIVES,
            is_recorded=not run.is_temporary,
        )
        self._run, self._wanted = run, ""
        self._session.mark("run")
        run.number = self._session.send(
            command,
            self._replied,
            title="Generating",
            on_event=self._heard,
            on_failure=self._failed,
        )
        self.save_running()
        self._autosave.start()
        self._remember()
        self.rearranged.emit()

    def _heard(self, event: Event) -> None:
        if not isinstance(event, Text) or (run := self._run) is None:
            return
        turn = run.turns[event.lane]
        reply = turn.reply
        reply.text += event.text
        reply.reasoning += event.reasoning
        reply.reasoning_s += event.reasoning_s
        run.notes.setdefault(turn.id, []).extend(event.notes)
        if (shown := self._notes.get(turn.id)) is not None:
            shown += event.notes
        if event.stats:
            reply.stats = event.stats
            reply.ending = event.stats.finish_reason if event.is_final else "unfinished"
            if event.lane == 0:
                self._session.note_first_token(event.stats.first_token_s)
        self.grew.emit()

    def _replied(self, event: Replied) -> None:
        self._session.note_reply(event.stats)
        for turn in self._run.turns if self._run else ():
            self._session.log(f"Replied: {describe_reply(turn.reply)}")
        self._end(None)

    def _failed(self, failure: Failed) -> None:
        for turn in filter(self.is_live, self._run.turns if self._run else ()):
            turn.reply.ending = "stopped" if was_cancelled(failure) else "failed"
            turn.reply.failure = "" if was_cancelled(failure) else failure.cause
        self._end(failure)

    def _end(self, failure: Failed | None) -> None:
        run, draft = self._run, None
        assert run is not None
        is_blank = not any(turn.reply.text or turn.reply.reasoning for turn in run.turns)
        if failure and is_blank and run.is_new and run.conversation is self.conversation:
            draft = run.draft
            self._take_back(run)
        else:
            self.save_running()
        self._run = None
        self._autosave.stop()
        self.ended.emit(failure, draft)
        self.rearranged.emit()

    def _take_back(self, run: _Run) -> None:
        own = run.conversation
        own.turns = [turn for turn in own.turns if turn not in run.turns]
        own.title = own.title if own.turns else ""
        if not run.is_temporary:
            ids = [turn.id for turn in run.turns]
            self._archive.write(partial(self._archive.store.take_back, own.id, ids))
        self._remember()
