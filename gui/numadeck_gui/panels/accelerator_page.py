"""Every device, and what can be done with the chosen one."""

from functools import partial
from typing import Literal

import msgspec
from PySide6.QtWidgets import QFileDialog, QWidget

from numadeck.protocol.commands import DeviceAction
from numadeck.protocol.events import Done, Failed
from numadeck.protocol.reports import DeviceCard, DeviceReport
from numadeck.units import format_bytes
from numadeck_gui.formatting import joined
from numadeck_gui.link.session import Session
from numadeck_gui.panels.form import Form, section
from numadeck_gui.panels.paths import ask_engine_path
from numadeck_gui.widgets.controls import Button, Number, copy_button, set_available
from numadeck_gui.widgets.layout import STRETCH, column, frame, row
from numadeck_gui.widgets.table import Row, Table
from numadeck_gui.widgets.text import Label

_Action = Literal["free_cache", "reset_peak", "memory_cap", "snapshot"]


class AcceleratorPage(QWidget):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session
        self._report: DeviceReport | None = None
        self.form = Form(session)
        self.devices, self.peers = Table("Devices"), Table("Peer access")
        self.devices.setMinimumHeight(150)
        self._runtime = Label(style="small", tone="muted", wrap=True)
        self.cap = Number(1, 100, 5, blank="None")
        self.cap.setSuffix("%")
        self.cap.start = 100
        self.cap.edited.connect(self._set_cap)
        cap = self.form.add("memory_fraction", self.cap, bound=False)
        self.buttons = {
            "free_cache": Button("Free cache", partial(self._act, "free_cache")),
            "reset_peak": Button("Reset peak", partial(self._act, "reset_peak")),
            "snapshot": Button("Save snapshot…", self._ask_for_snapshot),
        }
        self.outcome = Label(style="small", tone="muted", wrap=True)
        self._no_peers = Label("It takes two GPUs or NPUs.", "small", "muted")
        self.training = Label(style="code")
        copy = column(copy_button(self.training.text), STRETCH)
        training = frame(row((self.training, 1), copy, margins=(11, 8, 8, 8)), "inset")
        memory = section("Device memory", "", cap, row(*self.buttons.values()), self.outcome)
        peers = section("Peer access", "", self._no_peers, self.peers)
        lower = row(
            (column(memory, peers, STRETCH, spacing=14), 1),
            (section("Safe training settings", "", training, STRETCH), 1),
            spacing=22,
        )
        self.setLayout(column((self.devices, 1), self._runtime, 6, lower))

    def refresh(self) -> None:
        state = self._session.state
        if state.machine is None:
            return
        if state.machine.devices != self._report:
            self._report = state.machine.devices
            self._show_devices(self._report)
        card = self._card()
        fraction = state.settings.memory_fraction
        lacks = card.lacks if card else dict.fromkeys((*self.buttons, "memory_cap"), "no device")
        reasons = {name: f"Not available: {why}." for name, why in lacks.items()}
        against = "" if fraction else reasons.get("memory_cap", "")
        self.form.show("memory_fraction", fraction and round(100 * fraction), against)
        for name, button in self.buttons.items():
            set_available(button, reasons.get(name, ""))
        self._say(reasons.get("snapshot", ""))
        settings = msgspec.json.format(msgspec.json.encode(card.training)) if card else b""
        self.training.setText(settings.decode())

    def save_snapshot(self, path: str) -> None:
        self._act("snapshot", path=path)

    def _card(self) -> DeviceCard | None:
        device, cards = self._session.state.device, self._report.cards if self._report else ()
        return next((card for card in cards if device and card.name == device.name), None)

    def _show_devices(self, report: DeviceReport) -> None:
        rows: list[Row] = [
            (card.label, format_bytes(card.total_bytes), card.capability or "", card.default_dtype)
            for card in report.cards
        ]
        rows += [(f"No {kind.upper()}: {why}", "", "", "") for kind, why in report.absent.items()]
        self.devices.show_rows(("Device", "Memory", "Capability", "Default dtype"), rows)
        self._runtime.setText(joined(*(f"{name} {text}" for name, text in report.runtime.items())))
        names = report.peer_names
        access = [
            (name, *("–" if to == at else "yes" if can else "no" for to, can in enumerate(reads)))
            for at, (name, reads) in enumerate(zip(names, report.peer_access, strict=True))
        ]
        self.peers.show_rows(("Reads from", *names), access)
        self.peers.setVisible(len(names) > 1)
        self._no_peers.setVisible(len(names) < 2)

    def _set_cap(self, percent: int | None) -> None:
        self._session.edit(memory_fraction=percent and percent / 100)
        if (card := self._card()) and "memory_cap" not in card.lacks:
            self._act("memory_cap", fraction=(percent or 100) / 100)

    def _ask_for_snapshot(self) -> None:
        mode = QFileDialog.FileMode.AnyFile
        ask_engine_path(
            self,
            self._session,
            "Save a memory snapshot",
            mode,
            self.save_snapshot,
            "snapshot.pickle",
        )

    def _act(self, action: _Action, fraction: float = 1.0, path: str = "") -> None:
        if card := self._card():
            command = DeviceAction(action, card.name, fraction, path)
            self._session.send(command, self._done, on_failure=self._failed)

    def _done(self, done: Done) -> None:
        self._say(done.message)
        self._session.log(done.message)

    def _failed(self, failure: Failed) -> None:
        self._say(f"{failure.cause} {failure.remedy}")
        self.outcome.set_tone("bad")

    def _say(self, text: str) -> None:
        self.outcome.setText(text)
        self.outcome.set_tone("muted")
