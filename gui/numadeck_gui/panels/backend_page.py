"""Backend, instruction set, dtype, compiling and weight layout."""

from functools import partial

import msgspec
from PySide6.QtWidgets import QWidget

from numadeck.protocol.commands import ClearCompileCache
from numadeck.protocol.events import Done
from numadeck.protocol.reports import ABILITIES
from numadeck.settings import SETTINGS
from numadeck_gui.formatting import duration, joined
from numadeck_gui.link.session import Session
from numadeck_gui.panels.form import (
    Form,
    auto_text,
    chosen,
    explain,
    options_of,
    section,
    why_unused,
    with_auto,
)
from numadeck_gui.widgets.controls import Button, Choice, Entry, Field, Option, set_available
from numadeck_gui.widgets.layout import STRETCH, clear, column, grid, row
from numadeck_gui.widgets.text import Label, Line

_LAYOUT = {
    "transpose_layers": "Transpose layers",
    "transpose_head": "Transpose head",
    "pad_gemm": "Pad GEMM rows",
    "pad_attention": "Pad attention",
    "pad_4bit": "Pad 4-bit weights",
}


class BackendPage(QWidget):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session
        self.form = form = Form(session)
        self.backend, self.isa, self.dtype, self.compile = Choice(), Choice(), Choice(), Choice()
        fields = (
            form.add("backend", self.backend),
            form.add("isa", self.isa),
            form.add("dtype", self.dtype),
        )
        self.kernels = Choice([Option(True, "on"), Option(False, "off")])
        self.device_layers, self.cpu_experts = Entry(), Entry()
        dividing = (
            form.add("device_layers", self.device_layers),
            form.add("cpu_experts", self.cpu_experts),
            form.add("kernels", self.kernels),
        )
        self._reasons = Label(style="small", tone="muted", wrap=True)
        clear_cache = Button("Clear the compile cache", self._clear_cache)
        self._outcome, self._loaded = Line(), Line()
        self._checks = column(spacing=2)
        mode = column(form.add("compile", self.compile), STRETCH)
        compiling = row((mode, 1), (self._checks, 3), spacing=16)
        cache = row(clear_cache, (self._outcome, 1), (self._loaded, 2))
        self.switches = {name: Choice() for name in _LAYOUT}
        self._fields = {name: Field(title, self.switches[name]) for name, title in _LAYOUT.items()}
        for name, choice in self.switches.items():
            choice.edited.connect(partial(self._lay_out, name))
        self._layout_note = Label(style="small", tone="muted", wrap=True)
        self.setLayout(
            column(
                section("Execution", "", grid((*fields, *dividing), 3), self._reasons),
                section("Compiling", SETTINGS["compile"].help, compiling, cache),
                section("Weight layout", "", self._layout_note, grid(self._fields.values(), 5)),
                STRETCH,
                spacing=18,
            )
        )

    def refresh(self) -> None:
        state = self._session.state
        settings, machine, device = state.settings, state.machine, state.device
        on_cpu = device is None or device.kind == "cpu"
        backends = (
            Option(name, name, "" if on_cpu or each.accelerates else "runs only on the CPU")
            for name, each in ABILITIES.items()
        )
        backend = settings.backend == "auto" and device and device.backend
        self.backend.set_options([Option("auto", auto_text(backend)), *backends])
        isas = machine.isas if machine else ()
        self.isa.set_options(with_auto(isas, isas and isas[0]))
        dtype = settings.dtype == "auto" and device and device.dtype
        self.dtype.set_options(options_of("dtype", dtype))
        mode = settings.compile == "auto" and machine and machine.compile_mode
        self.compile.set_options(options_of("compile", mode))
        self.form.show("backend", settings.backend)
        # A control that holds a choice stays usable, so that the choice can be taken back.
        for name in ("isa", "dtype", "compile"):
            value = getattr(settings, name)
            self.form.show(name, value, why_unused(state, name) if value == "auto" else "")
        choices = state.preview.review.choices if state.preview else {}
        for name, entry, choice in (
            ("device_layers", self.device_layers, choices.get("device_layers")),
            ("cpu_experts", self.cpu_experts, choices.get("cpu_experts")),
        ):
            value = getattr(settings, name)
            entry.setPlaceholderText(auto_text(chosen(choice, value)))
            text = "" if value is None else str(value)
            self.form.show(name, text, "" if text else why_unused(state, name), explain(choice))
        why = f"Now: {device.kernels_reason}." if device else ""
        self.form.show(
            "kernels", settings.kernels, why_unused(state, "kernels") * settings.kernels, why
        )
        if device:
            reasons = (
                f"{device.backend}: {device.backend_reason}",
                f"{device.dtype}: {device.dtype_reason}",
            )
            self._reasons.setText(joined(*reasons))
        self._show_checks()
        self._show_layout()

    def _show_checks(self) -> None:
        state = self._session.state
        clear(self._checks)
        for check in state.machine.compile.checks if state.machine else ():
            text = f"{'✓' if check.ok else '✕'}  {check.name}: {check.detail}"
            self._checks.addWidget(Line(text, tone="muted" if check.ok else "bad"))
        if state.model and state.model.preview.device.abilities.compiles:
            facts = state.model.facts
            took = f"compiled in {duration(facts.compile_s)}" if facts.compile_s else ""
            running = f"Loaded with compile {facts.compile_mode}"
            self._loaded.show_text(joined(running, took, ", ".join(facts.fast_paths)))
        else:
            self._loaded.show_text("")

    def _show_layout(self) -> None:
        state = self._session.state
        against = why_unused(state, "layout")
        self._layout_note.setText(against or "Auto takes the default of the model's family.")
        for name, choice in self.switches.items():
            own = getattr(state.settings.layout, name)
            default = state.preview and ("on" if getattr(state.preview.layout, name) else "off")
            choice.set_options(
                [Option(None, auto_text(default)), Option(True, "on"), Option(False, "off")]
            )
            choice.set_value(own)
            set_available(choice, against if own is None else "")
            loaded = state.model_settings if state.model else None
            self._fields[name].mark(loaded is not None and getattr(loaded.layout, name) != own)

    def _lay_out(self, name: str, value: bool | None) -> None:
        layout = self._session.state.settings.layout
        self._session.edit(layout=msgspec.structs.replace(layout, **{name: value}))

    def _clear_cache(self) -> None:
        self._session.send(
            ClearCompileCache(), self._show_outcome, title="Clearing the compile cache"
        )

    def _show_outcome(self, done: Done) -> None:
        self._outcome.show_text(done.message)
        self._session.log(done.message)
