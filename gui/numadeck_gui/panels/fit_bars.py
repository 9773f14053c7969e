"""A bar for each node and device: what the plan needs of what is free."""

from PySide6.QtCore import QRectF
from PySide6.QtGui import QPainter, QPaintEvent
from PySide6.QtWidgets import QWidget

from numadeck.protocol.reports import Pool, Topology
from numadeck.units import format_bytes
from numadeck_gui.node_colours import device_colour, node_colour
from numadeck_gui.shell import theme
from numadeck_gui.widgets.bars import draw_bar
from numadeck_gui.widgets.text import RIGHT, draw_text, text_width, tip

_ROW = 16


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
        self.setFixedHeight(_ROW * len(pools))
        self.update()

    def paintEvent(self, event: QPaintEvent) -> None:
        amounts = [
            f"{format_bytes(pool.needed_bytes)} of {format_bytes(pool.headroom_bytes)}"
            for pool in self.pools
        ]
        labels = [pool.device.upper().replace(":", " ") or pool.label for pool in self.pools]
        left = min(max((text_width(label, "small") for label in labels), default=0), 90)
        right = max((text_width(amount, "small") for amount in amounts), default=0)
        with QPainter(self) as painter:
            for at, (pool, amount) in enumerate(zip(self.pools, amounts, strict=True)):
                line = QRectF(0, at * _ROW, self.width(), _ROW)
                colour = (
                    device_colour(pool.device)
                    if pool.device
                    else node_colour(self._topology, pool.node)
                )
                draw_text(painter, QRectF(0, line.top(), left, _ROW), labels[at], colour="text")
                draw_text(
                    painter, line, amount, colour="muted" if pool.fits else "bad", align=RIGHT
                )
                track = line.adjusted(left + 8, 4, -right - 8, -4)
                parts = (
                    (pool.weight_bytes, colour),
                    (pool.cache_bytes, theme.blend(colour, 0.62)),
                    (pool.scratch_bytes, theme.blend(colour, 0.38)),
                )
                draw_bar(painter, track, parts, max(pool.headroom_bytes, pool.needed_bytes))
                if not pool.fits:
                    x = track.left() + track.width() * pool.headroom_bytes / pool.needed_bytes
                    limit = QRectF(x - 1, line.top() + 1, 2, _ROW - 2)
                    painter.fillRect(limit, theme.current().tone("bad"))
