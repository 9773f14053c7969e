"""Displays for what the embed, classify and reward tasks answer."""

import json
from collections.abc import Sequence

import msgspec
import numpy as np
from PySide6.QtCore import QEvent, QRectF, Qt
from PySide6.QtGui import QColor, QImage, QPainter, QPaintEvent, QTextCharFormat
from PySide6.QtWidgets import QSizePolicy, QTextEdit, QWidget

from numadeck.protocol.results import LabelScore, Reward
from numadeck_gui.shell import theme
from numadeck_gui.widgets.layout import column, row
from numadeck_gui.widgets.text import CENTRE, RIGHT, Label, draw_text, text_width

_ROW = 30
_MOST_LABELS = 100
_MOST_COMPARED = 8
_MOST_TOKENS = 2_000


def signed_colour(value: float, strength: float = 1) -> QColor:
    """Violet above zero and amber below, for values from -1 to 1."""
    tone = theme.current().tone("accent" if value >= 0 else "warning")
    return theme.blend(tone, min(abs(value), 1) * strength)


class LabelBars(QWidget):
    """A bar for each label, likeliest first."""

    def __init__(self) -> None:
        super().__init__()
        self.scores: Sequence[LabelScore] = ()

    def show_scores(self, scores: Sequence[LabelScore]) -> None:
        self.scores = sorted(scores, key=lambda score: -score.probability)
        self.setMinimumHeight(_ROW * min(len(scores), _MOST_LABELS))
        self.setAccessibleName(", ".join(score.label for score in self.scores[:5]))
        self.update()

    def as_text(self) -> str:
        return json.dumps({each.label: each.probability for each in self.scores})

    def paintEvent(self, event: QPaintEvent) -> None:
        scores, colours = self.scores[:_MOST_LABELS], theme.current()
        names = min(max((text_width(each.label, "strong") for each in scores), default=0), 240)
        track = self.width() - names - 180
        with QPainter(self) as painter:
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            for place, score in enumerate(scores):
                y, x = place * _ROW, names + 14
                style: theme.TextStyle = "body" if place else "strong"
                draw_text(painter, QRectF(0, y, names, _ROW), score.label, style, "text")
                painter.setPen(Qt.PenStyle.NoPen)
                painter.setBrush(QColor(colours.raised))
                painter.drawRoundedRect(QRectF(x, y + 9, track, 12), 4, 4)
                painter.setBrush(signed_colour(0.5 if place else 1))
                painter.drawRoundedRect(QRectF(x, y + 9, track * score.probability, 12), 4, 4)
                share = QRectF(x + track, y, 62, _ROW)
                draw_text(painter, share, f"{score.probability:.1%}", style, "text", RIGHT)
                logit = QRectF(share.right(), y, 96, _ROW)
                draw_text(painter, logit, f"logit {score.logit:+.3f}", align=RIGHT)


class EmbeddingRows(QWidget):
    """Each text's vector as a strip of colour, and the cosines between the texts."""

    def __init__(self) -> None:
        super().__init__()
        self.texts: Sequence[str] = ()
        self.vectors = np.empty((0, 0), np.float32)

    def show_vectors(self, texts: Sequence[str], vectors: Sequence[Sequence[float]]) -> None:
        self.texts, self.vectors = texts, np.asarray(vectors, np.float32)
        self.setMinimumHeight(_ROW * (len(texts) + 1))
        self.setAccessibleName(f"{len(texts)} embeddings")
        self.update()

    def as_text(self) -> str:
        return json.dumps(self.vectors.tolist())

    def paintEvent(self, event: QPaintEvent) -> None:
        compared = min(len(self.texts), _MOST_COMPARED) if len(self.texts) > 1 else 0
        names, cosines_at = self.width() * 0.3, self.width() - 48 * compared
        strip_width = cosines_at - names - 24
        indent = text_width("0" * len(str(len(self.texts))), "body") + 8
        with QPainter(self) as painter:
            draw_text(painter, QRectF(0, 0, names, _ROW), "Text")
            heading = QRectF(names + 12, 0, strip_width, _ROW)
            draw_text(painter, heading, f"{self.vectors.shape[1]:,} dimensions")
            draw_text(painter, heading, "Cosine with" if compared else "", align=RIGHT)
            for other in range(compared):
                box = QRectF(cosines_at + 48 * other, 0, 46, _ROW)
                draw_text(painter, box, str(other + 1), align=CENTRE)
            first = max(event.rect().top() // _ROW - 1, 0)
            for at in range(first, min(event.rect().bottom() // _ROW + 1, len(self.texts))):
                y, name = (at + 1) * _ROW, self.texts[at][:200]
                draw_text(painter, QRectF(0, y, indent, _ROW), str(at + 1), "body")
                draw_text(painter, QRectF(indent, y, names - indent, _ROW), name, "body", "text")
                painter.drawImage(QRectF(names + 12, y + 4, strip_width, 22), self._strip(at))
                for other, cosine in enumerate(self.vectors[:compared] @ self.vectors[at]):
                    box = QRectF(cosines_at + 48 * other, y + 1, 46, _ROW - 2)
                    # Cubed, because the cosines of texts crowd near 1.
                    painter.fillRect(box, signed_colour(float(cosine) ** 3, 0.5))
                    draw_text(painter, box, f"{cosine:.2f}", "small", "text", CENTRE)

    def _strip(self, at: int) -> QImage:
        vector = self.vectors[at]
        # A few huge dimensions are usual, and would wash the rest out.
        scale = float(np.percentile(np.abs(vector), 95)) or 1
        levels = (np.clip(vector / scale, -1, 1) * 16 + 16.5).astype(np.uint8).tobytes()
        image = QImage(levels, len(levels), 1, len(levels), QImage.Format.Format_Indexed8)
        image.setColorTable([signed_colour(level / 16 - 1).rgb() for level in range(33)])
        return image.convertToFormat(QImage.Format.Format_RGB32)


class RewardText(QWidget):
    """The final score, and the text with each token shaded by its own."""

    def __init__(self) -> None:
        self.reward: Reward | None = None
        super().__init__()
        self.score = Label(style="figure", tone="accent")
        self._caption = Label(tone="muted", wrap=True)
        self.tokens = QTextEdit(readOnly=True, tabChangesFocus=True)
        self.tokens.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Ignored)
        self.tokens.setAccessibleName("Reward by token")
        self.setLayout(column(row(self.score, (self._caption, 1), spacing=14), (self.tokens, 1)))

    def show_reward(self, reward: Reward) -> None:
        self.reward = reward
        low, high = min(reward.scores), max(reward.scores)
        self.score.setText(f"{reward.score:+.3f}")
        shown = f" The last {_MOST_TOKENS:,} are shown." * (len(reward.tokens) > _MOST_TOKENS)
        self._caption.setText(
            f"Reward at the last token. Tokens range from {low:+.3f} to {high:+.3f}: "
            f"amber below zero, violet above.{shown}"
        )
        self.tokens.clear()
        cursor, shading = self.tokens.textCursor(), QTextCharFormat()
        shading.setFont(theme.font("reading"))
        cursor.beginEditBlock()
        for token, score in list(zip(reward.tokens, reward.scores, strict=True))[-_MOST_TOKENS:]:
            shading.setBackground(signed_colour(score / (max(-low, high) or 1), 0.45))
            shading.setToolTip(f"{score:+.4f}")
            cursor.insertText(token, shading)
        cursor.endEditBlock()

    def as_text(self) -> str:
        return msgspec.json.encode(self.reward).decode()

    def changeEvent(self, event: QEvent) -> None:
        super().changeEvent(event)
        if event.type() == QEvent.Type.StyleChange and self.reward:
            self.show_reward(self.reward)
