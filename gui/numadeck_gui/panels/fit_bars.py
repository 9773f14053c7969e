"""A bar for each node, device and host: what the plan needs of what is free."""

import math

from PySide6.QtCore import QRectF
from PySide6.QtGui import QPainter, QPaintEvent
from PySide6.QtWidgets import QWidget

from numadeck.protocol.reports import Pool, Topology
from numadeck.units import format_bytes
from numadeck_gui.formatting import host_name
from numadeck_gui.node_colours import device_colour, host_colour, node_colour
from numadeck_gui.shell import theme
from numadeck_gui.widgets.bars import draw_bar
from numadeck_gui.widgets.text import RIGHT, draw_text, text_width, tip

_ROW, _GAP = 16, 14


class FitBars(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self.pools: tuple[Pool, ...] = ()
        self._topology: Topology | None = None

    def show_pools(self, pools: tuple[Pool, ...], topology: Topology | None) -> None:
        self.pools, self._topology = pools, topology
        details = "\n".join(
            f"{pool.label}: weights {format_bytes(pool.weight_bytes)}, KV cache "
            f"{format_bytes(pool.cache_bytes)} and scratch {format_bytes(pool.scratch_bytes)}, "
            f"of {format_bytes(pool.headroom_bytes)} free"
            for pool in pools
        )
        self.setToolTip(tip(details))
        self.setAccessibleName(details)
        self.setFixedHeight(_ROW * math.ceil(len(pools) / self._columns()))
        self.update()

    def paintEvent(self, event: QPaintEvent) -> None:
        labels = [self._label(pool) for pool in self.pools]
        is_brief = (columns := self._columns()) > 1
        amounts = [_amount(pool, is_brief) for pool in self.pools]
        left = min(max((text_width(label, "small") for label in labels), default=0), 90)
        right = max((text_width(amount, "small") for amount in amounts), default=0)
        width = (self.width() + _GAP) / columns - _GAP
        with QPainter(self) as painter:
            for at, (pool, label, amount) in enumerate(
                zip(self.pools, labels, amounts, strict=True)
            ):
                line = QRectF(at % columns * (width + _GAP), at // columns * _ROW, width, _ROW)
                draw_text(painter, line.adjusted(0, 0, left - width, 0), label, colour="text")
                draw_text(
                    painter, line, amount, colour="muted" if pool.fits else "bad", align=RIGHT
                )
                self._draw_track(painter, pool, line.adjusted(left + 6, 4, -right - 6, -4))

    def _label(self, pool: Pool) -> str:
        own = pool.device.upper().replace(":", " ")
        if not pool.host:
            return own or pool.label
        is_alone = sum(each.host == pool.host for each in self.pools) == 1
        return f"{host_name(pool.host)} {'' if is_alone else own or pool.node}".strip()

    def _columns(self) -> int:
        return 2 if len(self.pools) > 2 else 1

    def _draw_track(self, painter: QPainter, pool: Pool, track: QRectF) -> None:
        colour = node_colour(self._topology, pool.node)
        if pool.host:
            place = list(dict.fromkeys(each.host for each in self.pools)).index(pool.host)
            colour = host_colour(self._topology, place, pool.device)
        elif pool.device:
            colour = device_colour(self._topology, pool.device)
        parts = (
            (pool.weight_bytes, colour),
            (pool.cache_bytes, theme.blend(colour, 0.62)),
            (pool.scratch_bytes, theme.blend(colour, 0.38)),
        )
        draw_bar(painter, track, parts, max(pool.headroom_bytes, pool.needed_bytes))
        if not pool.fits:
            x = track.left() + track.width() * pool.headroom_bytes / pool.needed_bytes
            limit = QRectF(x - 1, track.top() - 3, 2, _ROW - 2)
            painter.fillRect(limit, theme.current().tone("bad"))


def _amount(pool: Pool, is_brief: bool) -> str:
    needed = format_bytes(pool.needed_bytes)
    return needed if is_brief else f"{needed} of {format_bytes(pool.headroom_bytes)}"
