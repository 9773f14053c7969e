"""The menus under the conversation: reasoning, shading and comparing."""

from collections.abc import Callable, Iterator
from functools import partial

from msgspec.structs import replace
from PySide6.QtWidgets import QCheckBox, QWidget

from numadeck.units import format_bytes
from numadeck_gui.chat.dialogue import Dialogue
from numadeck_gui.chat.token_view import Shading
from numadeck_gui.formatting import joined, short_name
from numadeck_gui.link.rival import Rival
from numadeck_gui.link.session import Session
from numadeck_gui.model.conversation import model_title
from numadeck_gui.widgets.controls import set_available
from numadeck_gui.widgets.layout import row
from numadeck_gui.widgets.menu import Item, MenuButton
from numadeck_gui.widgets.text import tip

_SHADINGS: dict[Shading | None, str] = {
    None: "No shading",
    "probability": "By each token's probability",
    "drafted": "By what was drafted",
}


class ReasoningSwitch(QWidget):
    """A box to tick, or a menu where the template knows degrees. Hidden where it knows neither."""

    def __init__(self, session: Session, dialogue: Dialogue) -> None:
        super().__init__()
        self._session, self._dialogue = session, dialogue
        self.box = QCheckBox("Reasoning")
        self.box.setToolTip(tip("Whether the model thinks before it answers"))
        self.box.clicked.connect(lambda is_on: self._choose(self._efforts()[-1 if is_on else 0]))
        self.degrees = MenuButton("Reasoning", self._items)
        self.setLayout(row(self.box, self.degrees, margins=(4, 0, 2, 0)))

    def refresh(self) -> None:
        efforts, effort = self._efforts(), self._dialogue.effort
        is_switch = len(efforts) == 2 and efforts[0] == "none"
        self.setVisible(bool(efforts))
        self.box.setVisible(is_switch)
        self.box.setChecked(effort != "none")
        self.degrees.setVisible(not is_switch)
        self.degrees.relabel(f"Reasoning: {effort or 'default'}")

    def _efforts(self) -> tuple[str, ...]:
        return model.facts.reasoning_efforts if (model := self._session.state.model) else ()

    def _items(self) -> Iterator[Item]:
        for effort in self._efforts():
            yield Item(
                effort.capitalize(), partial(self._choose, effort), effort == self._dialogue.effort
            )

    def _choose(self, effort: str) -> None:
        self._session.preferences.reasoning_effort = effort
        self._session.preferences_changed.emit()
        self._dialogue.rearranged.emit()


class ShadingMenu(MenuButton):
    def __init__(self, shade: Callable[[Shading | None], object]) -> None:
        super().__init__("Shade", self._items)
        self._shade = shade
        self._shading: Shading | None = None
        self.setToolTip(tip("Show replies token by token, with what else the model considered"))

    def _items(self) -> Iterator[Item]:
        for shading, text in _SHADINGS.items():
            yield Item(text, partial(self._choose, shading), shading == self._shading)

    def _choose(self, shading: Shading | None) -> None:
        self._shading = shading
        self.relabel("Shaded" if shading else "Shade")
        self._shade(shading)


class CompareMenu(MenuButton):
    def __init__(self, session: Session, rival: Rival) -> None:
        super().__init__("Compare", self._items)
        self._session, self._rival = session, rival

    def refresh(self) -> None:
        against = (
            self._session.obstacle_to_engine
            if self._session.state.can_chat
            else "Load a model first."
        )
        hint = "Load a second model or format, and see both answer side by side"
        if rival := self._rival.model:
            hint = f"{model_title(rival)} answers too"
        set_available(self, against, hint)
        self.relabel("Comparing" if rival else "Compare")

    def _items(self) -> Iterator[Item]:
        state, rival = self._session.state, self._rival
        if state.model is None or state.model_settings is None:
            return
        if rival.model:
            yield Item(f"Stop comparing with {model_title(rival.model)}", rival.unload)
        is_other = bool(state.changed) and not state.obstacle_to_settings
        name = joined(short_name(state.settings.model), state.settings.quant)
        text = (
            f"With the settings on the left: {name}"
            if is_other
            else "For another model, choose it on the left"
        )
        yield Item(text, partial(rival.load, state.settings) if is_other else None)
        for option in state.model.preview.review.formats:
            if option.quant not in ("auto", state.model_format):
                settings = replace(state.model_settings, quant=option.quant, weight_budget=None)
                text = f"With {option.quant} ({format_bytes(option.weight_bytes)})"
                yield Item(text, partial(rival.load, settings) if option.fits else None)
