"""A CPU list for each node, and a store method for each role."""

from functools import partial
from typing import get_args

from PySide6.QtWidgets import QWidget

from numadeck.settings import SETTINGS, Role, Store
from numadeck.settings.id_lists import format_cpus
from numadeck.units import format_bytes
from numadeck_gui.formatting import counted, joined
from numadeck_gui.link.session import Session
from numadeck_gui.panels.form import Form, auto_text, section, why_unused, with_auto
from numadeck_gui.widgets.controls import Choice, Entry, Field, set_available
from numadeck_gui.widgets.layout import column, grid
from numadeck_gui.widgets.table import Figure, Table
from numadeck_gui.widgets.text import Label

_ROLES: tuple[Role, ...] = tuple(role for role in get_args(Role) if role not in ("norm", "bias"))
_HEADERS = ("Node", "CPUs", "Cores", "Memory", "Free", "Distances")


class NumaPage(QWidget):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session
        self.form = Form(session)
        self.cpus = Entry()
        cpus = self.form.add("cpus", self.cpus)
        self.roles = {role: Choice() for role in _ROLES}
        self._fields = {role: Field(role, choice) for role, choice in self.roles.items()}
        for role, choice in self.roles.items():
            choice.edited.connect(partial(self._place, role))
        self.nodes = Table("Nodes")
        self.nodes.setMinimumHeight(96)
        self._facts = Label(style="small", tone="muted", wrap=True)
        stores = grid(self._fields.values(), 5)
        self.setLayout(
            column(
                section("CPU list for each node", cpus.hint, cpus),
                section(SETTINGS["role_placement"].title, SETTINGS["placement"].help, stores),
                (section("Topology", "", self._facts, self.nodes), 1),
                spacing=16,
            )
        )

    def refresh(self) -> None:
        state = self._session.state
        settings, against = state.settings, why_unused(state, "role_placement")
        plan = state.preview.review.plan if state.preview else None
        chosen = format_cpus(shard.cpus for shard in plan.each_part[0].shards) if plan else ""
        self.cpus.setPlaceholderText(auto_text("" if settings.cpus else chosen))
        unused = "" if settings.cpus else why_unused(state, "cpus")
        self.form.show("cpus", format_cpus(settings.cpus), unused)
        stores = {weight.role: weight.store for weight in plan.weights} if plan else {}
        loaded = (
            state.model_settings.role_placement if state.model and state.model_settings else None
        )
        for role, choice in self.roles.items():
            own = settings.role_placement.get(role)
            choice.set_options(with_auto(get_args(Store), None if own else stores.get(role)))
            choice.set_value(own or "auto")
            absent = f"This model has no {role} of its own." if plan and role not in stores else ""
            set_available(choice, "" if own else against or absent)
            self._fields[role].mark(loaded is not None and loaded.get(role) != own)
        self._show_topology()

    def _place(self, role: Role, store: str) -> None:
        chosen = {**self._session.state.settings.role_placement, role: store}
        self._session.edit(role_placement={k: v for k, v in chosen.items() if v != "auto"})

    def _show_topology(self) -> None:
        if (topology := self._session.state.topology) is None:
            return
        limits = topology.limits
        self._facts.setText(
            joined(
                topology.cpu_model,
                counted(topology.sockets, "socket"),
                f"allowed CPUs {format_cpus([limits.cpus])}",
                f"CPU quota {limits.cpu_quota:g}" if limits.cpu_quota else "",
                f"memory limit {format_bytes(limit)}"
                if (limit := limits.memory_limit_bytes)
                else "",
                topology.huge_pages and f"huge pages {topology.huge_pages}",
            )
        )
        rows = [
            (
                Figure(node.id, f"Node {node.id}"),
                format_cpus([node.cpus]) or "none",
                Figure(len(node.cores), str(len(node.cores))),
                Figure(node.memory_bytes, format_bytes(node.memory_bytes)),
                Figure(node.available_bytes, format_bytes(node.available_bytes)),
                " ".join(map(str, node.distances.values())),
            )
            for node in topology.nodes
        ]
        self.nodes.show_rows(_HEADERS, rows)
