"""The machines of a spread model, in the order in which a token passes them."""

import math
from typing import NamedTuple

from PySide6.QtCore import QRectF, Qt
from PySide6.QtGui import QColor, QPainter, QPaintEvent, QResizeEvent
from PySide6.QtWidgets import QWidget

from numadeck.protocol.reports import (
    Machine,
    PlanReview,
    Share,
    describe_shards,
    shard_weight_bytes,
)
from numadeck.units import format_bytes
from numadeck_gui.formatting import counted, host_name, joined, short_time
from numadeck_gui.model.state import State
from numadeck_gui.node_colours import host_colour, node_colour
from numadeck_gui.shell import theme
from numadeck_gui.widgets.bars import draw_bar
from numadeck_gui.widgets.text import CENTRE, RIGHT, draw_text, text_width, tip

_ARROW, _GAP, _PAD = 16, 8, 11
_NARROWEST, _HEIGHT, _CAPTION = 150, 70, 18


class Card(NamedTuple):
    name: str
    layers: str
    hardware: str
    step: str
    weights: str
    resident_share: float
    colour: QColor


class HostMap(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self.cards: list[Card] = []
        self.caption = ""

    def show_machines(self, review: PlanReview | None, state: State) -> None:
        pairs = zip(review.plan.shares, review.machines, strict=True) if review else ()
        self.cards = [_card(place, *pair, state) for place, pair in enumerate(pairs)]
        self.caption = "Each token passes these machines in turn"
        if state.links_s is not None:
            self.caption += f", and spends {short_time(state.links_s)} on the links"
        words = "\n".join(joined(*card[:5]) for card in self.cards)
        self.setToolTip(tip(words))
        self.setAccessibleName(words)
        self.setVisible(bool(self.cards))
        self._fit_height()
        self.update()

    def resizeEvent(self, event: QResizeEvent) -> None:
        self._fit_height()

    def paintEvent(self, event: QPaintEvent) -> None:
        columns = self._columns()
        pitch = (self.width() + _ARROW) / columns
        with QPainter(self) as painter:
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            draw_text(painter, QRectF(0, 0, self.width(), _CAPTION - 3), self.caption)
            for at, card in enumerate(self.cards):
                down, across = divmod(at, columns)
                top = _CAPTION + down * (_HEIGHT + _GAP)
                box = QRectF(across * pitch, top, pitch - _ARROW, _HEIGHT)
                _draw_card(painter, card, box)
                if across:
                    gap = QRectF(box.left() - _ARROW, top, _ARROW, _HEIGHT)
                    draw_text(painter, gap, "→", align=CENTRE)

    def _columns(self) -> int:
        count = max(1, len(self.cards))
        return math.ceil(count / math.ceil(count / max(1, self.width() // (_NARROWEST + _ARROW))))

    def _fit_height(self) -> None:
        rows = math.ceil(len(self.cards) / self._columns())
        self.setFixedHeight(_CAPTION + rows * (_HEIGHT + _GAP) - _GAP)


def _card(place: int, share: Share, machine: Machine, state: State) -> Card:
    plan, placed = share.plan, share.plan.placed_part
    proof = state.proof and (state.proof.hosts.get(share.host) if share.host else state.proof)
    weights, resident = format_bytes(sum(shard_weight_bytes(plan))), 0.0
    if proof and proof.measured:
        resident = proof.weights.placed_share
        weights += f", {resident:.0%} in place"
    threads = sum(placed.threads) if placed else 0
    step_s = state.step_s(share.host)
    layers = f"layers {share.start}–{share.stop - 1}"
    if share.stop - share.start < 2:
        layers = f"layer {share.start}"
    return Card(
        name=host_name(share.host) or "Here",
        layers=layers,
        hardware=joined(
            f"{describe_shards(placed.shards)}, {counted(threads, 'thread')}" if placed else "",
            *(part.label for part in plan.each_part if part is not placed),
        ),
        step=short_time(step_s) if step_s else "",
        weights=weights,
        resident_share=resident,
        colour=host_colour(state.topology, place)
        if share.host
        else node_colour(machine.topology, plan.shards[0].node),
    )


def _draw_card(painter: QPainter, card: Card, box: QRectF) -> None:
    painter.setPen(Qt.PenStyle.NoPen)
    painter.setBrush(QColor(theme.current().raised))
    painter.drawRoundedRect(box, 8, 8)
    line = QRectF(box.left() + _PAD, box.top() + 6, box.width() - 2 * _PAD, 16)
    for left, right, style, colour in (
        (card.name, card.layers, "strong", card.colour),
        (card.hardware, card.step, "small", theme.current().tone("muted")),
    ):
        room = line.adjusted(0, 0, -text_width(right, "small") - 6, 0)
        draw_text(painter, room, left, "strong" if style == "strong" else "small", colour)
        draw_text(painter, line, right, colour="text", align=RIGHT)
        line.translate(0, 16)
    draw_text(painter, line, card.weights)
    track = QRectF(line.left(), line.bottom() + 2, line.width(), 6)
    draw_bar(painter, track, [(card.resident_share, card.colour)], 1)
