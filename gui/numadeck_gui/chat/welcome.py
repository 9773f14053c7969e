"""What an empty chat shows."""

from collections.abc import Callable
from functools import partial

from numadeck_gui.formatting import short_name
from numadeck_gui.link.session import Session
from numadeck_gui.widgets.controls import Button, set_available
from numadeck_gui.widgets.layout import STRETCH, EmptyState, frame, row

_SUGGESTIONS = "Why is the sky blue?", "Tell a short story.", "Explain a CPU cache."


class Welcome(EmptyState):
    def __init__(self, session: Session, ask: Callable[[str], object]) -> None:
        examples = (Button(text, partial(ask, text)) for text in _SUGGESTIONS)
        self._suggestions = frame(row(STRETCH, *examples, STRETCH))
        self.load = Button("Load", session.load_if_possible, kind="primary", icon="load")
        super().__init__("", "", self._suggestions, row(STRETCH, self.load, STRETCH))
        self._session = session

    def refresh(self, obstacle: str, is_temporary: bool) -> None:
        state = self._session.state
        self._suggestions.setVisible(not obstacle)
        self.load.setVisible(bool(state.preview and not state.model and not state.is_loading))
        set_available(self.load, self._session.obstacle_to_load)
        self.load.setText(f" Load {short_name(state.settings.model)[:60].replace('&', '&&')}")
        if state.is_loading:
            self.show_text("Loading the model", "The Placement tab shows it filling memory.")
        elif state.model and is_temporary:
            self.show_text("Temporary chat", obstacle or "Nothing of it is saved.")
        elif state.model:
            hint = "Each reply shows its own speed. Drop files here to attach them."
            self.show_text(f"{state.model_name} is loaded", obstacle or hint)
        else:
            hint = "Choose a model and a format on the left. Sizes and fit show before it loads."
            self.show_text("No model is loaded", hint)
