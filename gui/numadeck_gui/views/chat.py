"""A conversation with the loaded model."""

from functools import partial

from PySide6.QtWidgets import QStackedLayout

from numadeck.protocol.commands import Chat
from numadeck.protocol.events import Event, Failed, Replied, Text
from numadeck_gui.formatting import joined, short_name
from numadeck_gui.link.requests import was_cancelled
from numadeck_gui.link.session import Session
from numadeck_gui.model.conversation import Turn, as_messages, describe_reply
from numadeck_gui.views.prompt_view import PromptView
from numadeck_gui.views.sampling import SamplingControls
from numadeck_gui.views.transcript import Transcript
from numadeck_gui.widgets.controls import Button, set_available
from numadeck_gui.widgets.layout import STRETCH, EmptyState, frame, row
from numadeck_gui.widgets.text import Line

_SUGGESTIONS = (
    "Why is the sky blue?",
    "Write a short story about a lighthouse.",
    "Explain a CPU cache.",
)


class ChatView(PromptView):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.turns: list[Turn] = []
        self.transcript = Transcript()
        examples = (Button(text, partial(self.ask, text)) for text in _SUGGESTIONS)
        self._suggestions = frame(row(STRETCH, *examples, STRETCH))
        self.load = Button("Load", session.load_if_possible, kind="primary", icon="load")
        self._empty = EmptyState("", "", self._suggestions, row(STRETCH, self.load, STRETCH))
        self._pages = QStackedLayout()
        self._pages.addWidget(self._empty)
        self._pages.addWidget(self.transcript)
        self.sampling = SamplingControls(session)
        self.sampling.hide()
        self.toggle = Button("Sampling", kind="link")
        self.toggle.setCheckable(True)
        self.toggle.toggled.connect(self.sampling.setVisible)
        self._summary = Line()
        self.sampling.changed.connect(self.refresh)
        self.new_chat = Button("New chat", self.clear, kind="link")
        self.composer.setPlaceholderText("Send a message")
        tools = row(self.toggle, (self._summary, 1), self.new_chat, spacing=4)
        self.arrange((self._pages, 1), tools, self.sampling)

    def ask(self, text: str) -> None:
        self.composer.setPlainText(text)
        self.composer.setFocus()
        self.send.click()

    def clear(self) -> None:
        self.turns = []
        self.transcript.show_turns(self.turns)
        self.notice.hide()
        self.refresh()

    def start(self, text: str) -> int:
        self.composer.clear()
        self.turns.append(turn := Turn(text))
        self.transcript.show_turns(self.turns)
        preferences = self.session.preferences
        return self.session.send(
            Chat(as_messages(preferences.system_prompt, self.turns), preferences.sampling),
            partial(self._replied, turn),
            title="Generating",
            on_event=partial(self._streamed, turn),
            on_failure=partial(self._failed, turn),
        )

    def refresh(self) -> None:
        super().refresh()
        state = self.session.state
        self._pages.setCurrentIndex(int(bool(self.turns)))
        self._suggestions.setVisible(self.send.isEnabled())
        self.load.setVisible(bool(state.preview and not state.model and not state.is_loading))
        set_available(self.load, self.session.obstacle_to_load)
        self.load.setText(f" Load {short_name(state.settings.model)[:60].replace('&', '&&')}")
        if state.is_loading:
            self._empty.show_text("Loading the model", "The Placement tab shows it filling memory.")
        elif state.model:
            hint = (
                "Each reply shows its own speed."
                if self.send.isEnabled()
                else self.reason_against()
            )
            self._empty.show_text(f"{state.model_name} is loaded", hint)
        else:
            hint = "Choose a model and a format on the left. Sizes and fit show before it loads."
            self._empty.show_text("No model is loaded", hint)
        self._summary.show_text(self.sampling.summary())
        against = "" if self.turns else "The chat is empty."
        set_available(self.new_chat, "Stop the reply first." if self.running else against)

    def _streamed(self, turn: Turn, event: Event) -> None:
        if isinstance(event, Text) and event.text:
            turn.reply += event.text
            self.transcript.show_turns(self.turns)

    def _replied(self, turn: Turn, event: Replied) -> None:
        state = self.session.state
        turn.footnote = describe_reply(event.stats, joined(state.model_name, state.model_formats))
        self.transcript.show_turns(self.turns)
        self.session.note_reply(event.stats)
        self.session.log(f"Replied at {' '.join(turn.footnote.split())}")
        self.finish()

    def _failed(self, turn: Turn, failure: Failed) -> None:
        if turn.reply or self.composer.toPlainText():
            turn.footnote = "Stopped" if was_cancelled(failure) else f"Ended early: {failure.cause}"
        else:
            # Nothing came of the prompt, so it goes back to be changed or sent again.
            self.turns.remove(turn)
            self.composer.setPlainText(turn.prompt)
        self.transcript.show_turns(self.turns)
        self.finish(failure)
