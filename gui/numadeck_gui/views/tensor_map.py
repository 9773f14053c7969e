"""Layers across, tensors down, each cell divided among the nodes and devices that hold it."""

from collections.abc import Set

from PySide6.QtCore import QEvent, QRectF
from PySide6.QtGui import QColor, QHelpEvent, QPainter, QPaintEvent
from PySide6.QtWidgets import QToolTip, QWidget

from numadeck.protocol.reports import LoadPlan, Placement, Residency, Topology, WeightPlan
from numadeck.units import format_bytes
from numadeck_gui.charts.chart import Key
from numadeck_gui.node_colours import node_colour, part_colour, shard_colours, shard_names
from numadeck_gui.shell import theme
from numadeck_gui.widgets.text import CENTRE, draw_text, tip

_LABELS = 70
_AXIS = 15
_SMALL_ROLES = ("norm", "bias", "router")  # Left out: tiny, and on every node.
_ORDER = ("embedding", "query", "key", "value", "output", "gate", "up", "down", "head")


class TensorMap(QWidget):
    """Cells are faint until their weights have loaded. The kernel's account overrules the plan."""

    def __init__(self) -> None:
        super().__init__()
        self._topology: Topology | None = None
        self._plan: LoadPlan | None = None
        self._loaded: Set[str] = set()
        self._strays: dict[str, Residency] = {}
        self._cells: dict[tuple[str, int | None], list[WeightPlan]] = {}
        self._roles: list[str] = []
        self._layers = 1

    def show_weights(
        self, topology: Topology | None, plan: LoadPlan, loaded: Set[str], proof: Placement | None
    ) -> None:
        self._topology, self._loaded = topology, loaded
        found = proof.by_weight if proof and proof.measured else ()
        self._strays = {
            each.name: each.residency for each in found if each.residency.misplaced_bytes
        }
        if plan is not self._plan:
            self._plan, self._cells = plan, {}
            for weight in plan.weights:
                if weight.role not in _SMALL_ROLES:
                    self._cells.setdefault((weight.role, weight.layer), []).append(weight)
            self._roles = [role for role in _ORDER if any(role == each for each, _ in self._cells)]
            self._layers = 1 + max(layer or 0 for _, layer in self._cells)
            self.setMinimumHeight(_AXIS + 14 * len(self._roles))
            self.setMaximumHeight(_AXIS + 44 * len(self._roles))
        self.setAccessibleName(f"{len(loaded)} of {len(plan.weights)} weights are loaded")
        self.update()

    def keys(self) -> list[Key]:
        return list({key.text: key for key in self._shard_keys()}.values())

    def _shard_keys(self) -> list[Key]:
        keys = []
        for part in plan.each_part if (plan := self._plan) else ():
            if part.placed_part:
                colours = shard_colours(self._topology, part.shards)
                keys += [Key(*each) for each in zip(shard_names(part.shards), colours, strict=True)]
            elif plan:
                keys += [Key(part.label, part_colour(self._topology, plan, part))] * len(
                    part.shards
                )
        return keys

    def event(self, event: QEvent) -> bool:
        if not isinstance(event, QHelpEvent):
            return super().event(event)
        under = (key for key in self._cells if self._box(*key).contains(event.pos()))
        text = "\n".join(self._describe(weight) for key in under for weight in self._cells[key])
        QToolTip.showText(event.globalPos(), tip(text), self)
        return True

    def paintEvent(self, event: QPaintEvent) -> None:
        colours = [key.colour for key in self._shard_keys()]
        faint = [theme.blend(colour, 0.22) for colour in colours]
        with QPainter(self) as painter:
            for role in self._roles:
                line = self._box(role, None)
                draw_text(painter, QRectF(0, line.top(), _LABELS, line.height()), role)
            every = next(step for step in (1, 2, 5, 10, 50, 1000) if step * self._pitch() >= 24)
            for layer in range(0, self._layers, every):
                middle = _LABELS + (layer + 0.5) * self._pitch()
                box = QRectF(middle - 14, self.height() - _AXIS, 28, _AXIS)
                draw_text(painter, box, str(layer), align=CENTRE)
            draw_text(painter, QRectF(0, self.height() - _AXIS, _LABELS, _AXIS), "layer")
            for key, weights in self._cells.items():
                is_loaded = all(weight.name in self._loaded for weight in weights)
                parts = self._parts(weights, colours if is_loaded else faint)
                _fill(painter, self._box(*key), parts, upright=key[1] is not None)

    def _pitch(self) -> float:
        return (self.width() - _LABELS) / self._layers

    def _box(self, role: str, layer: int | None) -> QRectF:
        pitch, rise = self._pitch(), (self.height() - _AXIS) // len(self._roles)
        left, right = (0, self._layers) if layer is None else (layer, layer + 1)
        start, gap = round(_LABELS + left * pitch), 2 if pitch > 7 else 1
        width = round(_LABELS + right * pitch) - start - gap
        return QRectF(start, self._roles.index(role) * rise, width, rise - max(3, rise // 5))

    def _parts(self, weights: list[WeightPlan], colours: list[QColor]) -> list[tuple[int, QColor]]:
        if stray := next((self._strays[w.name] for w in weights if w.name in self._strays), None):
            found = sorted(stray.resident.items())
            return [(size, node_colour(self._topology, node)) for node, size in found]
        sizes = map(sum, zip(*(weight.shard_bytes for weight in weights), strict=True))
        return list(zip(sizes, colours, strict=True))

    def _describe(self, weight: WeightPlan) -> str:
        shares = zip(self._shard_keys(), weight.shard_bytes, strict=True)
        lines = [f"{weight.name}: {weight.format}, {weight.store}"]
        lines += [f"    {key.text}: {format_bytes(size)}" for key, size in shares if size]
        if stray := self._strays.get(weight.name):
            lines.append(f"    {format_bytes(stray.misplaced_bytes)} lie on another node")
        return "\n".join(lines)


def _fill(painter: QPainter, box: QRectF, parts: list[tuple[int, QColor]], upright: bool) -> None:
    whole, done = max(sum(size for size, _ in parts), 1), 0
    for size, colour in parts:
        start, done = done / whole, done + size
        # Each part covers the rest of the box, so rounding leaves no seams.
        offset = (0, round(box.height() * start)) if upright else (round(box.width() * start), 0)
        if size:
            painter.fillRect(box.adjusted(*offset, 0, 0), colour)
