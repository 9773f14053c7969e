"""The Quality tab: what the planned formats lose against the source weights."""

from functools import partial
from pathlib import Path

from PySide6.QtCore import QRectF, QSize
from PySide6.QtGui import QPainter, QPaintEvent
from PySide6.QtWidgets import QFileDialog, QWidget

from numadeck.protocol import commands, events
from numadeck.protocol.events import Event, Failed
from numadeck.protocol.figures import describe_kl, with_error
from numadeck.protocol.quality_report import DEFAULT_TOKENS, MOST_TOKENS, Estimate, QualityReport
from numadeck.protocol.shapes import random_source
from numadeck.settings import Settings
from numadeck.text_files import read_text_file
from numadeck.units import format_bytes
from numadeck_gui.charts.tiles import Tile
from numadeck_gui.formatting import counted, joined, short_name
from numadeck_gui.link.requests import was_cancelled
from numadeck_gui.link.session import Session
from numadeck_gui.shell import theme
from numadeck_gui.widgets.bars import draw_bar
from numadeck_gui.widgets.controls import Button, Choice, Field, Number, Option, set_available
from numadeck_gui.widgets.dialog import ask_for_path
from numadeck_gui.widgets.layout import STRETCH, EmptyState, column, frame, row, stack
from numadeck_gui.widgets.notice import Notice
from numadeck_gui.widgets.text import Line
from numadeck_gui.workbench.disk import Disk
from numadeck_gui.workbench.error_map import ErrorMap
from numadeck_gui.workbench.token_text import TokenText
from numadeck_gui.workbench.wording import describe_setup

_BUNDLED, _ANOTHER = Option("bundled", "Bundled text"), Option("another", "A file of your own…")


class EstimateTile(Tile):
    """A figure over a bar that starts at zero and carries an error bar."""

    def __init__(self, caption: str, hint: str) -> None:
        super().__init__(caption, f"{hint} The error bar spans one standard error each way.")
        self._estimate, self._whole = Estimate(0, 0), 1.0

    def show_estimate(self, figure: str, estimate: Estimate, whole: float, note: str = "") -> None:
        self._estimate, self._whole = estimate, whole or 1
        self.show_figure(figure, note)
        self.update()

    def sizeHint(self) -> QSize:
        return QSize(140, 80)

    def paintEvent(self, event: QPaintEvent) -> None:
        super().paintEvent(event)
        colours, track = theme.current(), QRectF(13, 63, self.width() - 26, 6)
        share, spread = self._estimate.value / self._whole, self._estimate.error / self._whole
        low, high = (
            track.left() + track.width() * min(max(share + side * spread, 0), 1) for side in (-1, 1)
        )
        with QPainter(self) as painter:
            draw_bar(painter, track, [(share, theme.blend(colours.tone("accent"), 0.7))], 1)
            for stroke in (
                QRectF(low, 65.5, high - low, 1),
                *(QRectF(x, 61, 1, 10) for x in (low, high)),
            ):
                painter.fillRect(stroke, colours.tone("text"))


class QualityView(QWidget):
    def __init__(self, session: Session, disk: Disk) -> None:
        super().__init__()
        self._session, self._disk = session, disk
        self.report: QualityReport | None = None
        self._own_text: tuple[str, str] | None = None  # Its name, and itself.
        self._source = _BUNDLED.value
        self._measured: Settings | None = None
        self._subject = self._setup = ""
        self._number: int | None = None
        self.text = Choice((_BUNDLED, _ANOTHER))
        self.text.edited.connect(self._choose_text)
        self.tokens = Number(32, MOST_TOKENS, doubling=True)
        self.tokens.set_value(DEFAULT_TOKENS)
        self.start = Button("Measure", self._start_or_stop, kind="primary")
        self.start.setMinimumWidth(96)
        text = Field("Text", self.text, "A file may be in any common encoding.")
        tokens = Field("Tokens at most", self.tokens, "More tokens give smaller error bars.")
        controls = row((text, 3), (tokens, 1), column(STRETCH, self.start))
        self.notice, self.empty = Notice(), EmptyState()
        self._pages = stack(self.empty, self._build_results())
        self.setLayout(column(controls, self.notice, (self._pages, 1), margins=(12, 10, 12, 12)))
        session.changed.connect(self._refresh)
        session.requests.work_changed.connect(self._refresh)
        self._refresh()

    def open_text(self, path: str) -> None:
        then = partial(self._use_text, Path(path).name.encode(errors="replace").decode())
        self._disk.run(partial(read_text_file, Path(path)), then, self.notice.report_error)

    def _build_results(self) -> QWidget:
        self.kl = EstimateTile("KL divergence", "How far the predictions moved; 0 is unchanged.")
        self.top1 = EstimateTile("Same top token", "How often both models have one favourite.")
        self.perplexity = EstimateTile("Perplexity", "How surprising the text is; lower is better.")
        self.source = EstimateTile("Source's perplexity", "The same, for the source weights.")
        self.differences, self.errors, self.summary = TokenText(), ErrorMap(), Line()
        tiles = row(*((tile, 1) for tile in (self.kl, self.top1, self.perplexity, self.source)))
        body = row((self.differences, 1), (self.errors, 1))
        return frame(column(tiles, (body, 1), self.summary))

    def _choose_text(self, source: str) -> None:
        if source == _ANOTHER.value:
            self.text.set_value(self._source)
            ask_for_path(self, "Open a text", QFileDialog.FileMode.ExistingFile, self.open_text)
        else:
            self._source = source

    def _use_text(self, name: str, content: tuple[str, str | None]) -> None:
        text, guess = content
        self._own_text, self._source = (name, text), "own"
        read_as = f"read as {guess}, which is a guess" if guess else ""
        own = Option("own", joined(name, counted(len(text), "character"), read_as))
        self.text.set_options((_BUNDLED, own, _ANOTHER))
        self.text.set_value("own")
        self.notice.hide()

    def _start_or_stop(self) -> None:
        session, settings = self._session, self._session.state.settings
        if self._number is not None:
            session.requests.cancel(self._number)
            return
        name, text = self._own_text if self._own_text and self._source == "own" else ("", None)
        self.notice.hide()
        self._number = session.send(
            commands.MeasureQuality(settings, text, name, int(self.tokens.value())),
            partial(self._show, settings),
            title=f"Measuring the quality of {short_name(settings.model)}",
            on_event=self._follow,
            on_failure=self._fail,
        )
        self._refresh()
        self.start.setFocus()

    def _follow(self, event: Event) -> None:
        if isinstance(event, events.RunRecorded):
            self._setup = describe_setup(event.run.setup, ("head_quant", "kv"))

    def _fail(self, failure: Failed) -> None:
        self._number = None
        if not was_cancelled(failure):
            self.notice.report_error(failure)

    def _show(self, settings: Settings, event: events.QualityMeasured) -> None:
        self.report = report = event.report
        self._number, self._measured = None, settings
        kl, own, source = report.kl, report.perplexity, report.source_perplexity
        self.kl.show_estimate(f"{with_error(kl)} nats", kl, 1.2 * (kl.value + kl.error))
        self.top1.show_estimate(with_error(report.top1, 100, "%"), report.top1, 1)
        whole = 1.1 * max(own.value + own.error, source.value + source.error)
        change = f"{own.value / source.value - 1:+.1%}"
        self.perplexity.show_estimate(with_error(own), own, whole, change)
        self.source.show_estimate(with_error(source), source, whole)
        self.differences.show_tokens(report.tokens)
        self.errors.show_report(report)
        read = f"{counted(report.predicted_tokens, 'token')} of {report.text_name}"
        size = format_bytes(report.weight_bytes)
        self._subject = joined(
            describe_kl(kl.value).capitalize(), short_name(settings.model), self._setup, size, read
        )
        self._session.log(joined(f"KL {with_error(kl)}", self._subject))
        self._pages.setCurrentIndex(1)

    def _refresh(self) -> None:
        settings, is_running = self._session.state.settings, self._number is not None
        is_random = random_source(settings.model) is not None
        reason = "Random weights have no quality to lose." if is_random else ""
        self.start.relabel("Stop" if is_running else "Measure")
        if self._session.state.ended:
            self.notice.hide()  # The banner explains it.
        hint = "Compare the settings on the left with the source weights"
        set_available(
            self.start, "" if is_running else reason or self._session.obstacle_to_work, hint
        )
        if self._measured in (None, settings):
            self.summary.show_text(self._subject, "muted")
        else:
            self.summary.show_text(joined("Measured with other settings", self._subject), "warning")
        self.empty.show_text(
            "Measuring…" if is_running else "See what quantization costs",
            reason
            or f"Measure runs a text through {short_name(settings.model)} twice: with its source "
            "weights,\nand in the formats chosen on the left. It needs no loaded model.",
        )
