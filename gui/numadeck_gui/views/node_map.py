"""Nodes with their cores, and the bytes planned for each against those found there."""

import math

from PySide6.QtCore import QRectF, Qt
from PySide6.QtGui import QColor, QPainter, QPaintEvent, QResizeEvent
from PySide6.QtWidgets import QWidget

from numadeck.protocol.reports import (
    LoadPlan,
    Node,
    Placement,
    Topology,
    by_memory_node,
    shard_weight_bytes,
)
from numadeck.units import format_bytes
from numadeck_gui.formatting import counted, joined
from numadeck_gui.node_colours import node_colour, shard_colours
from numadeck_gui.shell import theme
from numadeck_gui.widgets.bars import draw_bar
from numadeck_gui.widgets.text import RIGHT, draw_text, tip

_GAP = 8
_PAD = 11
_NARROWEST = 196


def cards_in_a_row(width: int) -> int:
    return max((width + _GAP) // (_NARROWEST + _GAP), 1)


class NodeMap(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self._topology: Topology | None = None
        self._plan: LoadPlan | None = None
        self._proof: Placement | None = None
        self.setMinimumWidth(_NARROWEST)
        self.setToolTip(
            tip(
                "Each square is a core, filled when a thread of the plan runs on it. Bars show "
                "the share of the planned bytes that the kernel finds on the node. KV cache "
                "takes pages only as the context fills."
            )
        )

    def show_nodes(
        self, topology: Topology | None, plan: LoadPlan | None, proof: Placement | None
    ) -> None:
        self._topology = topology
        self._plan = plan.placed_part if plan else None
        self._proof = proof if proof and proof.measured else None
        self._fit_height()
        self.update()

    def resizeEvent(self, event: QResizeEvent) -> None:
        self._fit_height()

    def paintEvent(self, event: QPaintEvent) -> None:
        with QPainter(self) as painter:
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            for node, box in self._boxes():
                painter.setPen(Qt.PenStyle.NoPen)
                painter.setBrush(QColor(theme.current().raised))
                painter.drawRoundedRect(box, 8, 8)
                inside = box.adjusted(_PAD, 7, -_PAD, -7)
                self._draw_heading(painter, node, inside)
                self._draw_cores(painter, node, inside.adjusted(0, 21, 0, 0))
                if self._plan:
                    self._draw_bytes(painter, node, self._plan, inside)

    def _fit_height(self) -> None:
        self.setFixedHeight(max((math.ceil(box.bottom()) for _, box in self._boxes()), default=0))

    def _pitch(self) -> int:
        nodes = self._topology.nodes if self._topology else ()
        return 15 if all(len(node.cores) <= 24 for node in nodes) else 9

    def _boxes(self) -> list[tuple[Node, QRectF]]:
        if self._topology is None:
            return []
        nodes = self._topology.nodes
        rows = math.ceil(len(nodes) / cards_in_a_row(self.width()))
        columns = math.ceil(len(nodes) / rows)
        width = (self.width() + _GAP) / columns - _GAP
        per_line = int((width - 2 * _PAD) // self._pitch())
        lines = max(math.ceil(len(node.cores) / per_line) for node in nodes)
        height = 36 + lines * self._pitch() + (54 if self._plan else 0)
        places = (divmod(at, columns) for at in range(len(nodes)))
        boxes = (QRectF(x * (width + _GAP), y * (height + _GAP), width, height) for y, x in places)
        return list(zip(nodes, boxes, strict=True))

    def _draw_heading(self, painter: QPainter, node: Node, box: QRectF) -> None:
        line = QRectF(box.left(), box.top(), box.width(), 17)
        draw_text(painter, line, f"Node {node.id}", "strong", "text")
        shards = [
            each for each in (self._plan.shards if self._plan else ()) if each.node == node.id
        ]
        threads = sum(len(shard.cpus) for shard in shards)
        detail = joined(
            counted(len(shards), "shard") if len(shards) > 1 else "",
            counted(threads, "thread") if threads else counted(len(node.cores), "core"),
            format_bytes(node.memory_bytes) if node.memory_bytes else "no memory",
        )
        draw_text(painter, line.adjusted(50, 0, 0, 0), detail, align=RIGHT)

    def _draw_cores(self, painter: QPainter, node: Node, box: QRectF) -> None:
        shards = self._plan.shards if self._plan else ()
        colour, pitch = node_colour(self._topology, node.id), self._pitch()
        shades = {
            cpu: shade if shard.memory_node == node.id else colour
            for shard, shade in zip(shards, shard_colours(self._topology, shards), strict=True)
            for cpu in shard.cpus
        }
        for at, core in enumerate(node.cores):
            y, x = divmod(at, int(box.width() // pitch))
            shade = next((shades[cpu] for cpu in core.cpus if cpu in shades), None)
            painter.setPen(theme.blend(colour, 0.55) if shade is None else shade)
            painter.setBrush(Qt.BrushStyle.NoBrush if shade is None else shade)
            square = QRectF(box.left() + x * pitch, box.top() + y * pitch, pitch - 4, pitch - 4)
            radius = pitch if core.efficient else pitch // 7
            painter.drawRoundedRect(square.translated(0.5, 0.5), radius, radius)

    def _draw_bytes(self, painter: QPainter, node: Node, plan: LoadPlan, box: QRectF) -> None:
        proof, colour = self._proof, node_colour(self._topology, node.id)
        rows = (
            ("Weights", shard_weight_bytes(plan), proof and proof.weights, colour),
            ("KV cache", plan.cache.shard_bytes, proof and proof.cache, theme.blend(colour, 0.62)),
        )
        for at, (name, sizes, found, shade) in enumerate(rows):
            planned = (
                found.planned.get(node.id, 0) if found else by_memory_node(plan, sizes)[node.id]
            )
            resident = found.resident.get(node.id, 0) if found else 0
            amount = f"{format_bytes(planned)} planned"
            if found:
                amount = f"{format_bytes(resident)} of {format_bytes(planned)}"
            line = QRectF(box.left(), box.bottom() - 54 + 27 * at, box.width(), 16)
            draw_text(painter, line, name)
            draw_text(painter, line, amount, colour="text", align=RIGHT)
            track = QRectF(line.left(), line.bottom() + 1, line.width(), 6)
            draw_bar(painter, track, [(resident, shade)], max(planned, resident))
