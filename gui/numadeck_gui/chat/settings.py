"""The system prompt, the sampling, and presets of both."""

from functools import partial

import msgspec
from PySide6.QtCore import Signal
from PySide6.QtWidgets import QPlainTextEdit, QWidget

from numadeck.settings.sampling import SAMPLING_OPTIONS, Sampling
from numadeck_gui.chat.dialogue import Dialogue
from numadeck_gui.formatting import joined
from numadeck_gui.link.session import Session
from numadeck_gui.model.conversation import describe_sampling
from numadeck_gui.shell.preferences import Preset
from numadeck_gui.timers import single_shot
from numadeck_gui.widgets.controls import (
    Button,
    Choice,
    Entry,
    Field,
    Number,
    Option,
    set_available,
)
from numadeck_gui.widgets.layout import column, grid, row
from numadeck_gui.widgets.text import Line

_STOP_SEPARATOR = "|"
_SAVE_DELAY_MS = 400


class ChatSettings(QWidget):
    """The sampling is the window's. The system prompt is the open chat's, and that of new ones."""

    changed = Signal()

    def __init__(self, session: Session, dialogue: Dialogue) -> None:
        super().__init__()
        self._session, self._dialogue = session, dialogue
        self._preferences = session.preferences
        self._latest = ""  # Two presets may be alike.
        numbers = {
            "temperature": Number(0, 5, 0.1, 2),
            "top_k": Number(0, 10_000, 10),
            "top_p": Number(0, 1, 0.05, 2),
            "min_p": Number(0, 1, 0.01, 2),
            "repetition_penalty": Number(0.1, 5, 0.05, 2),
            "presence_penalty": Number(-2, 2, 0.1, 2),
            "frequency_penalty": Number(-2, 2, 0.1, 2),
            "max_tokens": Number(1, 10_000_000, 64, blank="No limit"),
            "seed": Number(0, 2**31, blank="Random"),
        }
        self.fields = {
            name: Field(SAMPLING_OPTIONS[name].title, number, SAMPLING_OPTIONS[name].help)
            for name, number in numbers.items()
        }
        for name, number in numbers.items():
            number.edited.connect(partial(self._set, name))
        self.system = QPlainTextEdit()
        self.system.setAccessibleName("System prompt")
        self.system.setPlaceholderText("The model's own")
        self.system.setTabChangesFocus(True)
        self.system.setMinimumHeight(120)
        self.system.textChanged.connect(self._set_system)
        self.saving = single_shot(self, _SAVE_DELAY_MS, dialogue.save_system_prompt)
        self.stop = Entry(f"Separated by {_STOP_SEPARATOR}, with \\n for a new line")
        self.stop.textChanged.connect(self._set_stop)
        self.defaults = Button("Model's defaults", self._use_defaults)
        self.presets, self.name = Choice(), Entry("Name for a preset")
        self.presets.setAccessibleName("Preset")
        self.name.setAccessibleName("Name for a preset")
        self.presets.edited.connect(self._use_preset)
        self.save = Button("Save", self._save_preset)
        self.name.returnPressed.connect(self._save_preset)
        self.name.textChanged.connect(self._refresh)
        self.forget = Button("Delete the preset", self._forget_preset, kind="icon", icon="close")
        self.setLayout(
            column(
                row((self.presets, 1), self.forget, spacing=4),
                (column(Line("System prompt"), (self.system, 1), spacing=2), 1),
                grid(self.fields.values(), 3),
                Field("Stop at", self.stop),
                self.defaults,
                row((self.name, 1), self.save, spacing=4),
                spacing=6,
            )
        )
        self.changed.connect(session.preferences_changed)
        self.changed.connect(self._refresh)
        session.changed.connect(self._refresh)
        dialogue.leaving.connect(self.flush)
        dialogue.opened.connect(self._show_system)
        self._show_sampling(self._preferences.sampling)
        self._show_system()

    def summary(self) -> str:
        own = "own system prompt" if self._dialogue.conversation.system_prompt.strip() else ""
        return joined(self.presets.value or describe_sampling(self._preferences.sampling), own)

    def flush(self) -> None:
        if self.saving.isActive():
            self.saving.stop()
            self._dialogue.save_system_prompt()

    def _as_preset(self) -> Preset:
        return Preset(self._dialogue.conversation.system_prompt, self._preferences.sampling)

    def _refresh(self) -> None:
        against = "" if self._session.state.model else "No model is loaded."
        set_available(self.defaults, against, "The values in the model's generation config.")
        presets, now, name = self._preferences.presets, self._as_preset(), self.name.text().strip()
        named = (Option(each, each) for each in sorted(presets, key=str.casefold))
        self.presets.set_options([Option("", "No preset"), *named])
        matching = [each for each, preset in presets.items() if preset == now]
        self.presets.set_value(
            self._latest if self._latest in matching else next(iter(matching), "")
        )
        set_available(self.forget, "" if matching else "No preset is chosen.", "Delete the preset")
        self.save.relabel("Replace" if name in presets else "Save")
        set_available(
            self.save, "" if name else "Give it a name.", "The system prompt and sampling"
        )

    def _show_system(self) -> None:
        self.system.setPlainText(self._dialogue.conversation.system_prompt)
        self._refresh()

    def _show_sampling(self, sampling: Sampling) -> None:
        for name, field in self.fields.items():
            field.control.set_value(getattr(sampling, name))
        self.stop.setText(_STOP_SEPARATOR.join(sampling.stop).replace("\n", "\\n"))
        self._preferences.sampling = sampling

    def _use_preset(self, name: str) -> None:
        if preset := self._preferences.presets.get(name):
            self._latest = name
            self.system.selectAll()
            self.system.insertPlainText(preset.system_prompt)  # So that Undo brings the old back.
            self._show_sampling(preset.sampling)
        self.changed.emit()

    def _save_preset(self) -> None:
        if name := self.name.text().strip():
            self._preferences.presets[name], self._latest = self._as_preset(), name
            self.name.clear()
            self.changed.emit()

    def _forget_preset(self) -> None:
        """Its values stay in the controls and its name in the box, so Save takes it back."""
        self._preferences.presets.pop(name := self.presets.value, None)
        self.name.setText(name)
        self.changed.emit()

    def _use_defaults(self) -> None:
        if model := self._session.state.model:
            stop = self._preferences.sampling.stop
            self._show_sampling(msgspec.structs.replace(model.facts.sampling, stop=stop))
            self.changed.emit()

    def _set(self, name: str, value: object) -> None:
        sampling = self._preferences.sampling
        self._preferences.sampling = msgspec.structs.replace(sampling, **{name: value})
        self.changed.emit()

    def _set_stop(self, text: str) -> None:
        self._set("stop", tuple(filter(None, text.replace("\\n", "\n").split(_STOP_SEPARATOR))))

    def _set_system(self) -> None:
        if (text := self.system.toPlainText()) != self._dialogue.conversation.system_prompt:
            self._dialogue.set_system_prompt(text)
            self.saving.start()
            self.changed.emit()
