"""The first tab: a chat, or the display that fits the loaded model's task."""

from functools import partial
from typing import Literal

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QStackedWidget

from numadeck.protocol import commands
from numadeck.protocol.events import Classified, Embedded, Failed, Loaded, Rewarded
from numadeck.settings import Task
from numadeck_gui.chat.view import ChatView
from numadeck_gui.link.session import Session
from numadeck_gui.views.prompt_view import PromptView
from numadeck_gui.views.task_results import EmbeddingRows, LabelBars, RewardText
from numadeck_gui.widgets.controls import copy_button
from numadeck_gui.widgets.layout import STRETCH, EmptyState, column, frame, row, scrolled, stack

Job = Task | Literal["rerank"]

_DISPLAYS: dict[Job, type[EmbeddingRows | LabelBars | RewardText]] = {
    "embed": EmbeddingRows,
    "classify": LabelBars,
    "rerank": LabelBars,
    "reward": RewardText,
}
_INVITATIONS: dict[Job, tuple[str, str]] = {
    "embed": ("Embed and compare texts", "One text on each line (Shift+Enter starts another)"),
    "classify": ("Classify a text", "A text to give a probability for each label"),
    "rerank": ("Rank documents", "A query, then one document on each line (Shift+Enter)"),
    "reward": ("Score a text", "A text to give a reward for each token"),
}


class HeadView(PromptView):
    """Embeds, classifies or scores. The prompt stays in its box, to be varied."""

    def __init__(self, session: Session, task: Job) -> None:
        super().__init__(session)
        self._task = task
        self._running: int | None = None
        self.display = _DISPLAYS[task]()
        self.composer.setPlaceholderText(_INVITATIONS[task][1])
        copy = copy_button(self.display.as_text, "Copy as JSON")
        result = column(self.display, margins=(8, 6, 8, 0))
        # A reward's text scrolls by itself.
        area = frame(result) if task == "reward" else scrolled(result, "Result")
        self._pages = stack(
            EmptyState(_INVITATIONS[task][0], "Type below and press Enter."),
            frame(column((area, 1), row(STRETCH, copy))),
        )
        self.arrange((self._pages, 1))

    @property
    def running(self) -> int | None:
        return self._running

    def finish(self, failure: Failed | None = None) -> None:
        self._running = None
        super().finish(failure)

    def start(self, text: str) -> None:
        lines = tuple(line for line in text.splitlines() if line.strip())
        command, title = {
            "embed": (commands.Embed(lines), "Embedding"),
            "classify": (commands.Classify(text), "Classifying"),
            "rerank": (commands.Rerank("".join(lines[:1]), lines[1:]), "Ranking"),
            "reward": (commands.ScoreReward(text), "Scoring"),
        }[self._task]
        show = partial(self._show, lines)
        self.session.mark("run")
        self._running = self.session.send(command, show, title=title, on_failure=self.finish)

    def _show(self, lines: tuple[str, ...], event: Embedded | Classified | Rewarded) -> None:
        match self.display, event:
            case EmbeddingRows() as rows, Embedded(vectors):
                rows.show_vectors(lines, vectors)
            case LabelBars() as bars, Classified(scores):
                bars.show_scores(scores)
            case RewardText() as text, Rewarded(reward):
                text.show_reward(reward)
        self._pages.setCurrentIndex(1)
        self.finish()


class TaskTab(QStackedWidget):
    """The chat is kept while a model with another task is loaded."""

    retitled = Signal(str)

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session
        self.chat = ChatView(session)
        self.addWidget(self.chat)
        self.head: HeadView | None = None
        self._head_model: Loaded | None = None
        session.changed.connect(self._follow_model)

    @property
    def view(self) -> PromptView:
        return self.head or self.chat

    def _follow_model(self) -> None:
        model = self._session.state.model
        if model is None or model is self._head_model:
            return
        self._head_model, summary = model, model.preview.summary
        task: Job = "rerank" if summary.can_rerank else summary.task
        draft = self.head.composer.toPlainText() if self.head else ""
        if self.head:
            self.removeWidget(self.head)
            self.head.deleteLater()
        self.head = None if task == "generate" else HeadView(self._session, task)
        if self.head:
            self.head.composer.setPlainText(draft)
            self.setCurrentIndex(self.addWidget(self.head))
        self.retitled.emit("Chat" if task == "generate" else task.capitalize())
