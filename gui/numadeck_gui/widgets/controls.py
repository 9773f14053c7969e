"""Buttons and inputs."""

from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple

from PySide6.QtCore import QEvent, QLocale, Qt, Signal
from PySide6.QtGui import QPaintEvent, QStandardItem, QStandardItemModel, QValidator, QWheelEvent
from PySide6.QtWidgets import (
    QApplication,
    QComboBox,
    QDoubleSpinBox,
    QLineEdit,
    QPushButton,
    QSizePolicy,
    QStyle,
    QStyledItemDelegate,
    QStyleOptionComboBox,
    QStylePainter,
    QWidget,
)

from numadeck_gui.shell import theme
from numadeck_gui.widgets.layout import column
from numadeck_gui.widgets.text import Line, tip

ButtonKind = Literal["plain", "primary", "link", "icon", "quiet"]


def set_available(widget: QWidget, reason_against: str, hint: str = "") -> None:
    """Enable a control, or disable it and let its tool tip say why."""
    widget.setEnabled(not reason_against)
    widget.setToolTip(tip(reason_against or hint))


def commit_typing(near: QWidget) -> None:
    """Accept half-finished input in a window, as leaving its box would."""
    focused = near.window().focusWidget()
    if isinstance(focused, Entry):
        focused.commit()
    elif isinstance(focused, Number):
        focused.interpretText()


class Button(QPushButton):
    def __init__(
        self,
        text: str,
        action: Callable[[], object] | None = None,
        *,
        kind: ButtonKind = "plain",
        icon: str = "",
    ) -> None:
        """An "icon" or "quiet" button shows its text only as a tool tip."""
        self._icon = icon
        super().__init__("" if kind in ("icon", "quiet") else f" {text}" if icon else text)
        self.setProperty("kind", kind)
        self.setAccessibleName(text)
        self.setAutoDefault(False)
        self.setFocusPolicy(Qt.FocusPolicy.TabFocus)
        self.setCursor(Qt.CursorShape.PointingHandCursor)
        if kind in ("icon", "quiet"):
            self.setToolTip(tip(text))
        if kind == "primary":
            self.setFont(theme.font("strong"))
        if action:
            self.clicked.connect(lambda: commit_typing(self))
            self.clicked.connect(lambda: action())
        self._colour_icon()

    def relabel(self, text: str, icon: str = "") -> None:
        self._icon = icon
        self.setText(f" {text}" if icon else text)
        self.setAccessibleName(text)
        self._colour_icon()

    def changeEvent(self, event: QEvent) -> None:
        if event.type() == QEvent.Type.StyleChange:
            self._colour_icon()
        super().changeEvent(event)

    def _colour_icon(self) -> None:
        if self._icon:
            colour = "#ffffff" if self.property("kind") == "primary" else theme.current().muted
            self.setIcon(theme.icon(self._icon, colour))


def copy_button(text: Callable[[], str], label: str = "Copy", kind: ButtonKind = "plain") -> Button:
    return Button(label, lambda: QApplication.clipboard().setText(text()), kind=kind, icon="copy")


class Option(NamedTuple):
    value: Any
    text: str
    reason_against: str = ""


class Choice(QComboBox):
    """A drop-down list. `edited` carries the user's choices, never the program's."""

    edited = Signal(object)

    def __init__(self, options: Iterable[Option] = ()) -> None:
        super().__init__()
        self._options: list[Option] = []
        self._items = QStandardItemModel(self)
        self.setModel(self._items)
        self.setItemDelegate(QStyledItemDelegate(self))
        self.setFocusPolicy(Qt.FocusPolicy.StrongFocus)
        self.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)
        self.setMaxVisibleItems(16)
        self.set_options(options)
        self.activated.connect(lambda index: self.edited.emit(self._options[index].value))

    def set_options(self, options: Iterable[Option]) -> None:
        if (options := list(options)) == self._options:
            return
        self._options = options
        self._items.clear()
        for _, text, reason in options:
            item = QStandardItem(f"{text}  –  {reason}" if reason else text)
            item.setEnabled(not reason)
            item.setToolTip(tip(reason))
            self._items.appendRow(item)

    @property
    def value(self) -> Any:
        return self._options[self.currentIndex()].value

    def set_value(self, value: object) -> None:
        """Select a value. One from elsewhere, such as the command line, joins the list."""
        values = [option.value for option in self._options]
        if value not in values:
            self.set_options([*self._options, Option(value, str(value))])
            values.append(value)
        self.setCurrentIndex(values.index(value))

    def paintEvent(self, event: QPaintEvent) -> None:
        """Qt would cut a long text off in the middle of a letter."""
        option = QStyleOptionComboBox()
        self.initStyleOption(option)
        box, field = QStyle.ComplexControl.CC_ComboBox, QStyle.SubControl.SC_ComboBoxEditField
        room = self.style().subControlRect(box, option, field, self).width()
        option.currentText = self.fontMetrics().elidedText(
            self.currentText(), Qt.TextElideMode.ElideRight, room
        )
        painter = QStylePainter(self)
        with painter:
            painter.drawComplexControl(box, option)
            painter.drawControl(QStyle.ControlElement.CE_ComboBoxLabel, option)

    def showPopup(self) -> None:
        self.view().setMinimumWidth(min(self.view().sizeHintForColumn(0) + 24, 720))
        super().showPopup()

    def wheelEvent(self, event: QWheelEvent) -> None:
        event.ignore()  # Scrolling a panel must not change its settings.


class Number(QDoubleSpinBox):
    """A number that reads the same in every locale. With `blank`, below `low` means None."""

    edited = Signal(object)

    def __init__(
        self,
        low: float,
        high: float,
        step: float = 1,
        decimals: int = 0,
        blank: str = "",
        *,
        doubling: bool = False,
    ) -> None:
        super().__init__()
        self._low, self._doubling = low, doubling
        self.start = low  # Where stepping begins while the box is blank.
        self.setLocale(QLocale.c())
        self.setDecimals(decimals)
        self.setRange(low - 10**-decimals if blank else low, high)
        self.setSingleStep(step)
        self.setSpecialValueText(blank)
        self.setKeyboardTracking(False)
        self.setFocusPolicy(Qt.FocusPolicy.StrongFocus)
        self.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)
        self.valueChanged.connect(lambda: self.edited.emit(self.number()))

    def number(self) -> float | None:
        if self.value() < self._low:
            return None
        return self.value() if self.decimals() else round(self.value())

    def set_value(self, value: float | None) -> None:
        if value != self.number():
            self.blockSignals(True)
            self.setValue(self.minimum() if value is None else value)
            self.blockSignals(False)

    def set_blank(self, text: str) -> None:
        if text != self.specialValueText():
            self.setSpecialValueText(text)

    def stepBy(self, steps: int) -> None:
        if self._doubling:
            self.setValue((self.number() or self.start) * 2.0 ** max(min(steps, 1), -1))
        elif self.number() is None:
            self.setValue(
                max(self.start + steps * self.singleStep() * (self.start > self._low), self._low)
            )
        else:
            super().stepBy(steps)

    def stepEnabled(self) -> QDoubleSpinBox.StepEnabledFlag:
        steps = super().stepEnabled()
        can_descend = self.number() is None and self.start > self._low
        return steps | self.StepEnabledFlag.StepDownEnabled if can_descend else steps

    def validate(self, text: str, position: int) -> tuple[QValidator.State, str, int]:
        if not text and self.specialValueText():
            return QValidator.State.Acceptable, text, position
        # A decimal-comma keyboard types a comma where the point belongs.
        return super().validate(text.replace(",", "." if self.decimals() else ""), position)

    def valueFromText(self, text: str) -> float:
        return super().valueFromText(text) if text else self.minimum()

    def wheelEvent(self, event: QWheelEvent) -> None:
        event.ignore()


class Entry(QLineEdit):
    """A line of text that reports a change once, on Enter or on leaving it."""

    edited = Signal(object)

    def __init__(self, placeholder: str = "") -> None:
        super().__init__()
        self._value = ""
        self.setPlaceholderText(placeholder)
        self.editingFinished.connect(self.commit)

    def set_value(self, value: str | None) -> None:
        if (value or "") != self._value:
            self._value = value or ""
            self.setText(self._value)

    def commit(self) -> None:
        if self.text() != self._value:
            self._value = self.text()
            self.edited.emit(self._value)


Control = Choice | Number | Entry


class Field(QWidget):
    """A control under its caption, which can mark it as changed."""

    def __init__(self, title: str, control: Control, hint: str = "") -> None:
        super().__init__()
        self.title, self.control, self.hint = title, control, hint
        self.caption = Line(title)
        control.setAccessibleName(title)
        control.setToolTip(tip(hint))
        self.setLayout(column(self.caption, control, spacing=2))

    def mark(self, changed: bool) -> None:
        if changed:
            detail = "Differs from the loaded model. Load again to apply it."
            self.caption.show_text(f"{self.title} •", "warning", detail)
        else:
            self.caption.show_text(self.title, "muted", self.hint)
