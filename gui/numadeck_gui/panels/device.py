"""Where the model runs: the device, its nodes and their threads."""

from functools import cached_property

from numadeck.protocol.machine_report import MachineReport
from numadeck.protocol.reports import MAX_THREADS, Node, Topology, describe_shards
from numadeck.settings import Settings
from numadeck.units import format_bytes
from numadeck_gui.formatting import counted, joined, setting_names
from numadeck_gui.link.session import Session
from numadeck_gui.model.carrying_over import differences
from numadeck_gui.node_colours import node_colour
from numadeck_gui.panels.device_dialog import DeviceDialog
from numadeck_gui.panels.division import DivisionSlider
from numadeck_gui.panels.form import (
    DEVICE_SETTINGS,
    Panel,
    auto_text,
    chosen,
    explain,
    failure_among,
    options_of,
    show_failure,
    why_unused,
)
from numadeck_gui.widgets.chips import ChipGrid, Face
from numadeck_gui.widgets.controls import Button, Choice, Entry, Number, set_available
from numadeck_gui.widgets.layout import row
from numadeck_gui.widgets.text import Line

_DIVIDING = "cpu_experts", "device_layers"
_ADVANCED = DEVICE_SETTINGS - {"device", "nodes", "threads", "placement", *_DIVIDING}


class DevicePanel(Panel):
    def __init__(self, session: Session) -> None:
        super().__init__(session, "Device")
        self.advice = Button("", lambda: self.dialog.present_advice(), kind="link")
        self.more = Button("Advanced…", lambda: self.dialog.present(), kind="link")
        self.devices = ChipGrid()
        self.devices.chosen.connect(lambda device: session.edit(device=device))
        self.why, self.division = Line(), DivisionSlider(session)
        self.node_cards = ChipGrid()
        self.node_cards.chosen.connect(self._toggle_node)
        self.nodes, self.threads = Entry(), Number(1, MAX_THREADS, blank="Auto")
        fields = (
            self.form.add("nodes", self.nodes),
            self.form.add("threads", self.threads),
            self.form.add("placement", Choice(options_of("placement"))),
        )
        controls = row(*((field, 1) for field in fields), spacing=6)
        body = self.devices, self.why, self.division, self.node_cards, controls, self.notice
        self.arrange((self.advice, self.more), *body)

    @cached_property
    def dialog(self) -> DeviceDialog:
        return DeviceDialog(self, self.session)

    def refresh(self) -> None:
        state = self.session.state
        settings, machine = state.settings, state.machine
        self.mark_changes(DEVICE_SETTINGS)
        # They are remembered like the others, but nothing else here would show them.
        hidden = differences(settings, Settings()) & _ADVANCED
        self.more.setText(f"Advanced ({len(hidden)} set)…" if hidden else "Advanced…")
        set_available(self.more, "", f"Set there: {setting_names(hidden)}" if hidden else "")
        self.advice.setText(counted(len(state.advice), "tip"))
        self.advice.setVisible(bool(state.advice))
        if machine:
            faces = self._device_faces(machine)
            self.devices.show_faces(faces, columns=5)
            nodes = [self._node_face(machine.topology, node) for node in machine.topology.nodes]
            self.node_cards.show_faces(nodes, columns=min(len(nodes), 2 if len(nodes) < 3 else 4))
        summary, detail = self._explanation()
        self.why.show_text(summary, detail=detail)
        self.division.refresh(detail)
        # The slider needs their room. Its tool tip and the Nodes field say the same.
        for widget in (self.why, self.node_cards):
            widget.setVisible(self.division.isHidden())

        choices = state.preview.review.choices if state.preview else {}
        nodes_choice, threads_choice = choices.get("nodes"), choices.get("threads")
        in_use = ",".join(map(str, self._nodes_in_use()))
        self.nodes.setPlaceholderText(auto_text(None if settings.nodes else in_use))
        self.threads.set_blank(auto_text(chosen(threads_choice, settings.threads)))
        by_list = "The CPU lists under Advanced give each CPU one thread." if settings.cpus else ""
        against = why_unused(state, "nodes")
        listed = ",".join(map(str, settings.nodes))
        self.form.show("nodes", listed, "" if listed else against, explain(nodes_choice))
        self.form.show("threads", settings.threads, by_list, explain(threads_choice))
        self.form.show("placement", settings.placement, why_unused(state, "placement"))
        show_failure(self.notice, failure_among(state, DEVICE_SETTINGS), self.session)

    def _explanation(self) -> tuple[str, str]:
        state = self.session.state
        if state.machine is None:
            return "" if state.ended else "Looking at the machine…", ""
        if (device := state.device) is None:
            return "The chosen device cannot be used.", ""
        isa = state.machine.isas[0] if state.settings.isa == "auto" else state.settings.isa
        how = f"{device.backend}, {isa if device.abilities.takes('isa') else device.dtype}"
        detail = [f"{device.label}: {device.device_reason}"]
        detail += [f"{device.backend}: {device.backend_reason}"]
        detail += [f"{device.dtype}: {device.dtype_reason}"]
        if device.kind != "cpu":
            detail += [
                f"GPU kernels {'on' if device.has_kernels else 'off'}: {device.kernels_reason}"
            ]
        summary = f"{' + '.join(device.names).upper()}: {device.device_reason}"
        return joined(summary, how), "\n".join(detail)

    def _device_faces(self, machine: MachineReport) -> list[Face]:
        asked, device = self.session.state.settings.device, machine.resolved
        name = ",".join(device.names) if device else asked
        result = f"→ {name.upper()}" if asked == "auto" and device else "off"
        if asked == "auto" and (preview := self.session.state.preview) and preview.device.others:
            result = f"→ {len(preview.device.each)} GPUs"
        hint = "The first of CUDA, NPU, MPS and CPU that is present."
        faces = [Face("auto", "Auto", result, hint, checked=asked == "auto")]
        for card in machine.devices.cards:
            title, size = card.name.upper().replace(":", " "), format_bytes(card.total_bytes)
            checked = asked != "auto" and name == card.name
            faces.append(Face(card.name, title, size, card.label, checked=checked))
        if len(gpus := machine.devices.peer_names) > 1:
            hint, together = "They take consecutive layers, by their free memory.", ",".join(gpus)
            faces.append(Face(together, "All", f"{len(gpus)} GPUs", hint, checked="," in asked))
        for kind, why in machine.devices.absent.items() if len(gpus) < 2 else ():
            reason = f"Not available: {why}."
            faces.append(Face(kind, kind.upper(), "absent", reason_against=reason))
        return faces

    def _node_face(self, topology: Topology, node: Node) -> Face:
        state = self.session.state
        shards = state.preview.review.plan.each_part[0].shards if state.preview else ()
        own = tuple(shard for shard in shards if shard.node == node.id)
        free = f"{format_bytes(node.available_bytes)} free" if node.memory_bytes else "no memory"
        cores = counted(len(node.cores), "core")
        against = unused = why_unused(state, "nodes")
        if node.id not in topology.cpu_nodes:
            against = "This process may use none of its CPUs." if node.cores else "It has no CPUs."
        threads = counted(sum(len(shard.cpus) for shard in own), "thread") if own else ""
        total = f"{format_bytes(node.memory_bytes)} in all"
        return Face(
            node.id,
            f"Node {node.id}",
            free if len(topology.nodes) > 2 else joined(cores, free),
            hint=joined(
                topology.cpu_model, cores, free, total, (own and describe_shards(own)) or ""
            ),
            aside=joined(counted(len(own), "shard") if len(own) > 1 else "", threads)
            * (not unused),
            checked=node.id in self._nodes_in_use() and not unused,
            reason_against=against,
            colour=node_colour(topology, node.id),
        )

    def _nodes_in_use(self) -> tuple[int, ...]:
        state = self.session.state
        if state.settings.nodes:
            return state.settings.nodes
        if state.preview and not state.is_planning:
            return tuple(shard.node for shard in state.preview.review.plan.each_part[0].shards)
        return state.topology.cpu_nodes if state.topology else ()

    def _toggle_node(self, node: int) -> None:
        used = self._nodes_in_use()
        nodes = [each for each in used if each != node] if node in used else sorted((*used, node))
        if nodes:
            self.session.edit(nodes=tuple(nodes), cpus=None)
