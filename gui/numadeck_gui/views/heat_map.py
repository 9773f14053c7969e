"""Read bandwidth from each node's CPUs to each node's memory."""

from PySide6.QtCore import QRectF, Qt
from PySide6.QtGui import QPainter, QPaintEvent
from PySide6.QtWidgets import QWidget

from numadeck.protocol.reports import Link, Topology
from numadeck_gui.node_colours import node_colour
from numadeck_gui.shell import theme
from numadeck_gui.widgets.text import CENTRE, draw_text, tip

_LABELS = 62
_HEADER = 20


class HeatMap(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self.links: tuple[Link, ...] = ()
        self._topology: Topology | None = None
        self._readers: list[int] = []
        self._memories: list[int] = []

    def show_links(self, links: tuple[Link, ...], topology: Topology | None) -> None:
        self.links, self._topology = links, topology
        self._readers = sorted({link.cpu_node for link in links})
        self._memories = sorted({link.memory_node for link in links})
        text = "\n".join(
            f"CPUs of node {link.cpu_node} read node {link.memory_node} at "
            f"{link.bytes_per_second / 1e9:.3g} GB/s"
            for link in links[:32]
        )
        self.setToolTip(tip(text))
        self.setAccessibleName(text)
        rise = max(96 // max(len(self._readers), 2), 24)
        self.setFixedHeight(_HEADER + rise * len(self._readers) if links else 0)
        self.setMinimumWidth(_LABELS + 30 * len(self._memories))
        self.update()

    def paintEvent(self, event: QPaintEvent) -> None:
        if not self.links:
            return
        pitch = (self.width() - _LABELS) / len(self._memories)
        rise = (self.height() - _HEADER) / len(self._readers)
        best = max(link.bytes_per_second for link in self.links)
        with QPainter(self) as painter:
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            for at, node in enumerate(self._memories):
                box = QRectF(_LABELS + at * pitch, 0, pitch - 3, _HEADER - 5)
                draw_text(painter, box, f"Memory {node}" if pitch > 64 else str(node), align=CENTRE)
                stripe = QRectF(box.left() + 3, _HEADER - 5, box.width() - 6, 2)
                painter.fillRect(stripe, node_colour(self._topology, node))
            for at, node in enumerate(self._readers):
                box = QRectF(0, _HEADER + at * rise, _LABELS - 8, rise - 3)
                draw_text(painter, box, f"CPUs {node}")
                stripe = QRectF(_LABELS - 5, box.top() + 3, 2, box.height() - 6)
                painter.fillRect(stripe, node_colour(self._topology, node))
            for link in self.links:
                x = _LABELS + self._memories.index(link.memory_node) * pitch
                y = _HEADER + self._readers.index(link.cpu_node) * rise
                box, share = QRectF(x, y, pitch - 3, rise - 3), link.bytes_per_second / best
                painter.setPen(Qt.PenStyle.NoPen)
                painter.setBrush(theme.blend(theme.current().tone("accent"), 0.05 + 0.4 * share**2))
                painter.drawRoundedRect(box, 5, 5)
                speed = link.bytes_per_second / 1e9
                figure = f"{speed:.{1 if pitch > 40 and speed < 100 else 0}f}"
                draw_text(painter, box, figure, "strong" if pitch > 40 else "small", "text", CENTRE)
