"""The controls for how a reply is sampled."""

from functools import partial

import msgspec
from PySide6.QtCore import Qt, Signal
from PySide6.QtWidgets import QWidget

from numadeck.settings.sampling import Sampling
from numadeck_gui.formatting import joined
from numadeck_gui.link.session import Session
from numadeck_gui.widgets.controls import Button, Entry, Field, Number, set_available
from numadeck_gui.widgets.layout import column, row

_STOP_SEPARATOR = "|"


class SamplingControls(QWidget):
    """Edits the sampling and the system prompt that the preferences hold."""

    changed = Signal()

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._state, self._preferences = session.state, (preferences := session.preferences)
        self.fields = {
            "temperature": Field(
                "Temperature", Number(0, 5, 0.1, 2), "0 always takes the likeliest token."
            ),
            "top_k": Field("Top-k", Number(0, 10_000, 10), "Keep this many tokens; 0 keeps all."),
            "top_p": Field(
                "Top-p", Number(0, 1, 0.05, 2), "Keep the likeliest tokens up to this total."
            ),
            "min_p": Field(
                "Min-p", Number(0, 1, 0.01, 2), "Drop tokens below this share of the likeliest."
            ),
            "repetition_penalty": Field(
                "Repeat penalty", Number(0.1, 5, 0.05, 2), "1 leaves repeated tokens alone."
            ),
            "max_tokens": Field("Max tokens", Number(1, 10_000_000, 64, blank="No limit")),
            "seed": Field("Seed", Number(0, 2**31, blank="Random"), "A seed repeats a reply."),
        }
        for name, field in self.fields.items():
            field.control.set_value(getattr(preferences.sampling, name))
            field.control.edited.connect(partial(self._set, name))

        self.system = Entry("The model's own")
        self.system.set_value(preferences.system_prompt)
        self.system.textChanged.connect(partial(setattr, preferences, "system_prompt"))
        self.system.textChanged.connect(self.changed)
        self.stop = Entry(f"Separated by {_STOP_SEPARATOR}, with \\n for a new line")
        self.stop.set_value(_STOP_SEPARATOR.join(preferences.sampling.stop).replace("\n", "\\n"))
        self.stop.textChanged.connect(self._set_stop)
        texts = row((Field("System prompt", self.system), 4), (Field("Stop at", self.stop), 3))
        self.defaults = Button("Model's defaults", self._use_defaults)
        texts.addWidget(self.defaults, alignment=Qt.AlignmentFlag.AlignBottom)
        self.changed.connect(session.preferences_changed)
        session.changed.connect(self._refresh)
        self._refresh()
        self.setLayout(column(row(*((each, 1) for each in self.fields.values())), texts, spacing=6))

    def summary(self) -> str:
        """The temperature, and whatever else is switched on."""
        sampling, off = self._preferences.sampling, Sampling()
        return joined(
            *(
                f"{field.title.lower()} {value:.10g}"
                for name, field in self.fields.items()
                if (value := getattr(sampling, name)) is not None
                and (name == "temperature" or value != getattr(off, name))
            ),
            "stop strings" if sampling.stop else "",
            "own system prompt" if self._preferences.system_prompt.strip() else "",
        )

    def _refresh(self) -> None:
        against = "" if self._state.model else "No model is loaded."
        set_available(self.defaults, against, "The values in the model's generation config.")

    def _use_defaults(self) -> None:
        if model := self._state.model:
            for name, field in self.fields.items():
                self._set(name, value := getattr(model.facts.sampling, name))
                field.control.set_value(value)

    def _set(self, name: str, value: object) -> None:
        sampling = self._preferences.sampling
        self._preferences.sampling = msgspec.structs.replace(sampling, **{name: value})
        self.changed.emit()

    def _set_stop(self, text: str) -> None:
        self._set("stop", tuple(filter(None, text.replace("\\n", "\n").split(_STOP_SEPARATOR))))
