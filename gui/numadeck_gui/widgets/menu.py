"""A link that opens a menu."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from PySide6.QtWidgets import QMenu

from numadeck_gui.widgets.controls import Button


class Item(NamedTuple):
    text: str
    action: Callable[[], object] | None  # None disables it.
    is_checked: bool | None = None


class MenuButton(Button):
    """Its items are asked for each time that it opens."""

    def __init__(self, text: str, items: Callable[[], Iterable[Item]]) -> None:
        super().__init__(text, kind="link")
        self._list_items, self._menu = items, QMenu(self)
        self._menu.aboutToShow.connect(self._fill)
        self.setMenu(self._menu)

    def _fill(self) -> None:
        self._menu.clear()
        for text, act, is_checked in self._list_items():
            action = self._menu.addAction(text.replace("&", "&&"))
            action.setCheckable(is_checked is not None)
            action.setChecked(bool(is_checked))
            action.setEnabled(act is not None)
            if act:
                action.triggered.connect(lambda _=False, act=act: act())
