"""Further machines for a model that outgrows this one."""

from PySide6.QtWidgets import QWidget

from numadeck.protocol.reports import shard_weight_bytes
from numadeck.protocol.runs import describe_machine
from numadeck.settings import SETTINGS
from numadeck.units import format_bytes
from numadeck_gui.link.session import Session
from numadeck_gui.panels.form import Form, auto_text, explain, section
from numadeck_gui.widgets.controls import Entry
from numadeck_gui.widgets.layout import column, row
from numadeck_gui.widgets.table import Figure, Table

_HEADERS = ("Machine", "Hardware", "Devices", "Free", "Layers", "Weights")


class HostsPage(QWidget):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self._state, self.form = session.state, Form(session)
        self.hosts, self.layers = Entry("me@rack2,me@rack3"), Entry()
        self.program = Entry("numadeck")
        fields = (
            (self.form.add("hosts", self.hosts), 2),
            (self.form.add("host_layers", self.layers), 1),
            (self.form.add("host_program", self.program), 1),
        )
        self.machines = Table("Machines")
        self.setLayout(
            column(
                section("Hosts", SETTINGS["hosts"].help, row(*fields, spacing=8)),
                (section("In the order of their layers", "", self.machines), 1),
                spacing=16,
            )
        )

    def refresh(self) -> None:
        settings, preview = self._state.settings, self._state.preview
        shares = preview.review.plan.shares if preview else ()
        chosen = ",".join(str(share.stop - share.start) for share in shares[:-1])
        self.layers.setPlaceholderText(auto_text(chosen))
        self.form.show("hosts", ",".join(settings.hosts))
        idle = "" if settings.hosts or settings.host_layers else "Name some hosts first."
        why = explain(preview.review.choices.get("host_layers") if preview else None)
        self.form.show("host_layers", ",".join(map(str, settings.host_layers)), idle, why)
        self.form.show("host_program", settings.host_program)
        rows = []
        for share, machine in zip(shares, preview.review.machines if preview else (), strict=True):
            free, size = machine.topology.headroom_bytes, sum(shard_weight_bytes(share.plan))
            rows.append(
                (
                    share.host or "This machine",
                    describe_machine(machine.topology),
                    ", ".join(each.label for each in machine.device.each),
                    Figure(free, format_bytes(free)),
                    Figure(share.stop - share.start, str(share.stop - share.start)),
                    Figure(size, format_bytes(size)),
                )
            )
        self.machines.show_rows(_HEADERS, rows)
