"""Each node at work: its cores' working and waiting, and how fast its memory is read."""

import math

from PySide6.QtCore import QPointF, QRectF, Qt
from PySide6.QtGui import QColor, QPainter, QPaintEvent, QPolygonF
from PySide6.QtWidgets import QWidget

from numadeck.protocol.activity import Activity, WorkerLoad
from numadeck.protocol.figures import plain_number
from numadeck.protocol.reports import LoadPlan
from numadeck_gui.charts.chart import pen
from numadeck_gui.link.watch import MOST_READINGS, ActivityWatch
from numadeck_gui.model.state import State
from numadeck_gui.node_colours import node_colour, part_colour
from numadeck_gui.shell import theme
from numadeck_gui.widgets.text import CENTRE, RIGHT, draw_text, tip

_GAP, _PAD = 8, 11
_NARROWEST = 210
_WIDEST_CORE = 52


class MachineView(QWidget):
    def __init__(self, state: State, watch: ActivityWatch) -> None:
        super().__init__()
        self._state, self._watch = state, watch
        self.zoom = 1.0
        self.setMinimumSize(_NARROWEST, 150)
        self.setAccessibleName("The machine at work")
        self.setToolTip(
            tip(
                "Each column is a worker: coloured while it computes, grey while it waits for "
                "others, and empty while the host prepares a step. The curve is the bytes of "
                "weights and cache that the steps read from this node, over their time."
            )
        )
        watch.changed.connect(self.update)

    def paintEvent(self, event: QPaintEvent) -> None:
        if (model := self._state.model) is None:
            return
        plan = model.preview.review.plan
        shards = plan.each_part[0].shards if plan.placed_part or not plan.parts else ()
        nodes: list[int | str] = [*sorted({n for e in shards for n in (e.node, e.memory_node)})]
        nodes += [part.label for part in plan.parts if not part.placed_part]
        width, height = self.width() / self.zoom + _GAP, self.height() / self.zoom + _GAP
        rows = math.ceil(len(nodes) / max(width // (_NARROWEST + _GAP), 1))
        columns = math.ceil(len(nodes) / rows)
        with QPainter(self) as painter:
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            painter.scale(self.zoom, self.zoom)
            for at, node in enumerate(nodes):
                across, down = width / columns, height / rows
                box = QRectF(
                    at % columns * across, at // columns * down, across - _GAP, down - _GAP
                )
                self._draw_node(painter, plan, node, box)

    def _draw_node(self, painter: QPainter, plan: LoadPlan, node: int | str, box: QRectF) -> None:
        """A name stands for a torch part of a divided model, or a host."""
        latest, device = self._watch.latest, node if isinstance(node, str) else plan.device
        is_node = isinstance(node, int) and (plan.device == "cpu" or bool(plan.parts))
        if is_node and isinstance(node, int):
            colour = node_colour(self._state.topology, node)
        else:
            part = next((each for each in plan.parts if each.label == node), plan)
            colour = part_colour(self._state.topology, plan, part)
        painter.setPen(Qt.PenStyle.NoPen)
        painter.setBrush(QColor(theme.current().raised))
        painter.drawRoundedRect(box, 8, 8)
        inside = box.adjusted(_PAD, 7, -_PAD, -_PAD)
        heading = QRectF(inside.left(), inside.top(), inside.width(), 20)
        name = f"Node {node}" if is_node else device
        draw_text(painter, heading, name, "strong", "text")
        reading = f"{plain_number(_rate(latest, node))} GB/s" if latest else "At rest"
        draw_text(painter, heading, reading, "title", colour if latest else "muted", RIGHT)
        cores = curve = inside.adjusted(0, 26, 0, 0)
        cpus = [cpu for shard in plan.shards if shard.node == node for cpu in shard.cpus]
        if isinstance(node, int) and cpus and plan.placed_part is plan:
            if (taken := len(cpus) * _WIDEST_CORE) < inside.width() / 2:
                cores = cores.adjusted(0, 0, taken - inside.width(), 0)
                curve = curve.adjusted(taken + 6, 0, 0, 0)
            else:
                cores = cores.adjusted(0, 0, 0, -0.42 * cores.height())
                curve = curve.adjusted(0, cores.height() + 6, 0, 0)
            loads = [each for each in latest.workers if each.node == node] if latest else []
            loads = loads or [WorkerLoad(node, cpu, 0, 0) for cpu in cpus]
            self._draw_cores(painter, loads, colour, cores)
        self._draw_reads(painter, node, self._limit(node if is_node else device), colour, curve)

    def _draw_cores(
        self, painter: QPainter, loads: list[WorkerLoad], colour: QColor, box: QRectF
    ) -> None:
        colours, pitch = theme.current(), box.width() / len(loads)
        has_labels = pitch >= 38
        height, gap = box.height() - 30 * has_labels, min(pitch / 5, 6)
        for at, load in enumerate(loads):
            x = box.left() + at * pitch
            for share, shade in (
                (1, QColor(colours.surface)),
                (load.working + load.waiting, colours.part("waiting")),
                (load.working, colour),
            ):
                filled = height * min(share, 1)
                painter.fillRect(QRectF(x, box.top() + height - filled, pitch - gap, filled), shade)
            if has_labels:
                label = QRectF(x - 3, box.top() + height + 2, pitch - gap + 6, 14)
                draw_text(painter, label, f"{load.working:.0%}", "strong", "text", CENTRE)
                draw_text(painter, label.translated(0, 14), f"CPU {load.cpu}", align=CENTRE)

    def _limit(self, memory: int | str) -> float:
        shares = model.preview.review.plan.shares if (model := self._state.model) else ()
        if share := next((each for each in shares if each.host == memory), None):
            return (share.read_limit or 0) / 1e9
        if (bandwidth := self._state.bandwidth) is None:
            return 0
        if isinstance(memory, str):
            return bandwidth.devices.get(memory, 0) / 1e9
        rates = (each.bytes_per_second for each in bandwidth.links if each.memory_node == memory)
        return max(rates, default=0) / 1e9

    def _draw_reads(
        self, painter: QPainter, node: int | str, limit: float, colour: QColor, box: QRectF
    ) -> None:
        readings = [_rate(each, node) for each in self._watch.readings]
        top = 1.05 * max(limit, *readings, 1e-6)
        painter.fillRect(box, QColor(theme.current().surface))
        if len(readings) > 1:
            pitch = box.width() / min(max(len(readings) - 1, 20), MOST_READINGS)
            points = [
                QPointF(box.left() + at * pitch, box.bottom() - box.height() * reading / top)
                for at, reading in enumerate(readings)
            ]
            painter.setPen(Qt.PenStyle.NoPen)
            painter.setBrush(theme.blend(colour, 0.2))
            ends = QPointF(points[-1].x(), box.bottom()), box.bottomLeft()
            painter.setRenderHint(QPainter.RenderHint.Antialiasing, False)
            painter.drawPolygon(QPolygonF([*points, *ends]))
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            painter.setPen(pen(colour))
            painter.drawPolyline(points)
        if limit:
            y = box.bottom() - box.height() * limit / top
            painter.setPen(pen(theme.current().muted, dashed=True))
            painter.drawLine(QPointF(box.left(), y), QPointF(box.right(), y))
            label = QRectF(box.left(), y + 1, box.width() - 5, 14)
            draw_text(painter, label, f"limit {plain_number(limit)} GB/s", align=RIGHT)


def _rate(activity: Activity, node: int | str) -> float:
    if isinstance(node, str):
        return activity.device_gbps.get(node, 0)
    return activity.read_gbps.get(node, 0)
