"""Colours, fonts and icons: the one place that decides how things look."""

from dataclasses import asdict, dataclass
from functools import cache
from string import Template
from typing import Literal

from PySide6.QtCore import QByteArray
from PySide6.QtGui import QColor, QFont, QFontDatabase, QIcon, QImage, QPalette, QPixmap
from PySide6.QtWidgets import QApplication

from numadeck.bundled import resource
from numadeck.protocol.trace_report import PART_NAMES, PartName

ThemeName = Literal["dark", "light"]
Tone = Literal["text", "muted", "accent", "good", "warning", "bad"]
TextStyle = Literal["body", "strong", "small", "heading", "title", "figure", "reading", "code"]


@dataclass(frozen=True)
class Theme:
    name: ThemeName
    background: str
    surface: str
    raised: str
    border: str
    strong_border: str
    text: str
    muted: str
    faint: str
    accent: str
    accent_fill: str
    accent_wash: str
    good: str
    warning: str
    warning_wash: str
    bad: str
    bad_wash: str
    nodes: tuple[str, ...]  # Okabe and Ito's palette, which colour-blind readers can tell apart.
    parts: tuple[str, ...]  # Of a token, in the order of `PART_NAMES`. None is a node's.

    def tone(self, tone: Tone) -> QColor:
        return QColor(getattr(self, tone))

    def part(self, name: PartName) -> QColor:
        return QColor(self.parts[PART_NAMES.index(name)])

    def series(self, index: int) -> QColor:
        """For curves and bars that stand for no node."""
        return self.tone("accent") if index % 6 == 0 else self.node((1, 2, 3, 4, 7)[index % 6 - 1])

    def node(self, index: int | None) -> QColor:
        """The colour of a node or shard. None stands for memory that belongs to no node."""
        return QColor(self.accent if index is None else self.nodes[index % len(self.nodes)])


DARK = Theme(
    "dark", background="#0d1017", surface="#151924", raised="#1d2230", border="#272d3e",
    strong_border="#414a63", text="#e8ebf3", muted="#97a0b6", faint="#5f6880",
    accent="#9aa0ff", accent_fill="#5a5fe6", accent_wash="#282c52", good="#54d19f",
    warning="#f2c14e", warning_wash="#2b2617", bad="#ff8585", bad_wash="#2f1a20",
    nodes=("#56b4e9", "#e69f00", "#1fb78c", "#cc79a7", "#f0e442", "#2f84c6", "#e0691a", "#b4b9c6"),
    parts=("#8489f5", "#4fd1c5", "#f08fc0", "#b9d96a", "#4a5270", "#f2c14e", "#c4cadb", "#ff9466"),
)  # fmt: skip
LIGHT = Theme(
    "light", background="#eef0f6", surface="#ffffff", raised="#f4f5fa", border="#dde1ec",
    strong_border="#b4bbcf", text="#181c2a", muted="#5a637a", faint="#9aa1b5",
    accent="#4a4fd6", accent_fill="#5257e0", accent_wash="#e7e8fd", good="#087a55",
    warning="#94600a", warning_wash="#fdf5e0", bad="#c22d3a", bad_wash="#fdeced",
    nodes=("#2f9bdb", "#e69f00", "#009e73", "#cc79a7", "#c9bb12", "#005a91", "#d55e00", "#6c7385"),
    parts=("#5257e0", "#1aa89b", "#d9589b", "#86ab2b", "#c3c9d9", "#d99a12", "#5a637a", "#e2603a"),
)  # fmt: skip

_FONTS: dict[TextStyle, tuple[int, QFont.Weight]] = {
    "body": (12, QFont.Weight.Normal),
    "strong": (12, QFont.Weight.DemiBold),
    "small": (11, QFont.Weight.Normal),
    "heading": (11, QFont.Weight.DemiBold),
    "title": (15, QFont.Weight.DemiBold),
    "figure": (25, QFont.Weight.DemiBold),
    "reading": (14, QFont.Weight.Normal),
    "code": (12, QFont.Weight.Normal),
}
_current = DARK


def current() -> Theme:
    return _current


def apply(name: ThemeName) -> None:
    """Restyle the application. Widgets that keep colours renew them on `StyleChange`."""
    global _current
    theme, application = DARK if name == "dark" else LIGHT, QApplication.instance()
    assert isinstance(application, QApplication)
    if theme is _current and application.styleSheet():
        return
    _current = theme
    palette = QPalette(QColor(theme.raised), QColor(theme.surface))
    role = QPalette.ColorRole
    for colour, roles in (
        (theme.text, (role.WindowText, role.Text, role.ButtonText)),
        (theme.surface, (role.Base,)),
        (theme.muted, (role.PlaceholderText,)),
        (theme.accent_fill, (role.Highlight, role.Accent)),
        ("#ffffff", (role.HighlightedText,)),
    ):
        for each in roles:
            palette.setColor(each, QColor(colour))
    if not application.styleSheet():
        application.setStyle("Fusion")
        application.setFont(font("body"))
    application.setStyleSheet("")  # Replacing one sheet by another restyles each widget many times.
    application.setPalette(palette)
    sheet = Template(resource("styles", "window.qss").read_text(encoding="utf-8"))
    application.setStyleSheet(sheet.substitute(asdict(theme), icons=resource("icons").as_posix()))


@cache
def font(style: TextStyle) -> QFont:
    """Inter where it is installed, else the desktop's own font."""
    kind = QFontDatabase.SystemFont
    result = QFontDatabase.systemFont(kind.FixedFont if style == "code" else kind.GeneralFont)
    if style == "code":
        result.setStyleHint(QFont.StyleHint.Monospace)
    elif QFontDatabase.hasFamily("Inter"):
        result.setFamilies(["Inter"])
    size, weight = _FONTS[style]
    result.setPixelSize(size)
    result.setWeight(weight)
    result.setHintingPreference(QFont.HintingPreference.PreferVerticalHinting)
    result.setStyleStrategy(QFont.StyleStrategy.NoSubpixelAntialias)
    if style == "heading":
        result.setCapitalization(QFont.Capitalization.AllUppercase)
        result.setLetterSpacing(QFont.SpacingType.AbsoluteSpacing, 0.8)
    if style == "figure":
        result.setFeature(QFont.Tag("tnum"), 1)  # Digits of one width keep a live figure still.
    return result


def icon(name: str, colour: str) -> QIcon:
    """A line icon from `resources/icons`, in this colour and faint when disabled."""
    return _icon(name, colour, _current.faint)


@cache
def _icon(name: str, colour: str, faint: str) -> QIcon:
    source = resource("icons", f"{name}.svg").read_text(encoding="utf-8")
    source = source.replace('width="16" height="16"', 'width="64" height="64"')
    result = QIcon()
    for mode, paint in ((QIcon.Mode.Normal, colour), (QIcon.Mode.Disabled, faint)):
        image = QImage.fromData(QByteArray(source.replace("currentColor", paint).encode()))
        result.addPixmap(QPixmap.fromImage(image), mode)
    return result


def logo() -> QIcon:
    return QIcon(str(resource("icons", "numadeck.svg")))


def blend(colour: QColor, share: float) -> QColor:
    """A share of `colour` over a card's surface. Opaque fills paint faster than translucent."""
    base = QColor(_current.surface)
    channels = (
        (base.redF(), colour.redF()),
        (base.greenF(), colour.greenF()),
        (base.blueF(), colour.blueF()),
    )
    return QColor.fromRgbF(*(under + (over - under) * share for under, over in channels))
