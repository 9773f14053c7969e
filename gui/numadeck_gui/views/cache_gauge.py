"""How full the shared KV cache is, and how much of the prompts it has saved."""

from PySide6.QtCore import QRectF
from PySide6.QtGui import QPainter, QPaintEvent
from PySide6.QtWidgets import QWidget

from numadeck.protocol.server_report import CacheUse
from numadeck_gui.formatting import joined
from numadeck_gui.shell import theme
from numadeck_gui.widgets.bars import draw_bar
from numadeck_gui.widgets.text import RIGHT, draw_text, text_width, tip

_CAPTION = "Cache"
_WIDEST = joined("100% in use", "100% kept", "100% hits")


class CacheGauge(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self.setFixedHeight(16)
        self.setAccessibleName(_CAPTION)
        self.show_use(None)

    def show_use(self, use: CacheUse | None) -> None:
        self.use = use if use and use.pages else None
        self.text, detail = "–", "The KV cache that all requests share."
        if use and use.pages:
            self.text = joined(
                f"{use.running_pages / use.pages:.0%} in use",
                f"{use.kept_pages / use.pages:.0%} kept",
                f"{use.reused_tokens / use.prompt_tokens:.0%} hits" if use.prompt_tokens else "",
            )
            detail = (
                f"Of {use.pages:,} pages, running requests hold {use.running_pages:,}, and "
                f"{use.kept_pages:,} are kept for prompts that start alike. "
                f"{use.reused_tokens:,} of {use.prompt_tokens:,} prompt tokens came from the cache."
            )
        self.setToolTip(tip(detail))
        self.setAccessibleDescription(detail)
        self.update()

    def paintEvent(self, event: QPaintEvent) -> None:
        line, use, accent = QRectF(self.rect()), self.use, theme.current().tone("accent")
        left, right = (text_width(text, "small") + 10 for text in (_CAPTION, _WIDEST))
        with QPainter(self) as painter:
            draw_text(painter, line, _CAPTION)
            draw_text(painter, line, self.text, colour="text", align=RIGHT)
            track = line.adjusted(left, 4, -right, -4)
            if track.width() > 0:
                sizes = (use.running_pages, use.kept_pages) if use else (0, 0)
                parts = zip(sizes, (accent, theme.blend(accent, 0.4)), strict=True)
                draw_bar(painter, track, parts, use.pages if use else 1)
