"""The samples of several runs on one pair of axes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyqtgraph as pg
from PySide6.QtGui import QColor

from numadeck.protocol.figures import plain_number, round_limit
from numadeck.protocol.runs import Run
from numadeck_gui.charts.chart import Chart, Key, Legend, pen, quarters
from numadeck_gui.formatting import joined, short_name
from numadeck_gui.shell import theme
from numadeck_gui.widgets.layout import clear, frame, grid
from numadeck_gui.workbench.wording import tell_apart

RUN_NAMES = {
    "bench": "Bench",
    "sweep": "Sweep",
    "trace": "Trace",
    "tune": "Tune",
    "quality": "Quality",
    "generate": "Reply",
    "serve": "Serve",
}
MOST_RUNS = 6
_MOST_POINTS = 128


class Series(NamedTuple):
    title: str
    unit: str
    across: str
    scale: float = 1


SERIES = {
    "decode_tps": Series("Decode", "tok/s", "Repeat, or place in the reply"),
    "prefill_tps": Series("Prefill", "tok/s", "Repeat"),
    "kl": Series("KL by token", "nats", "Token"),
    "layer_error": Series("Error by layer", "%", "Layers passed", 100),
}


class OverlayChart(Chart):
    """It names its runs itself, so that an exported picture stands alone."""

    def __init__(self) -> None:
        self.runs: Sequence[Run] = ()
        self.names: list[str] = []
        self._series = "decode_tps"
        super().__init__("Overlay", "Select runs below. Hold Ctrl or Shift for several.", "")
        self.curves = [self.add(pg.PlotCurveItem(antialias=True)) for _ in range(MOST_RUNS)]
        self._dots = [self.add(pg.ScatterPlotItem(size=7, pen=None), 1) for _ in self.curves]
        self._keys = grid((), 2)
        self._keys.setVerticalSpacing(2)
        self._keys.setContentsMargins(0, 4, 0, 0)
        layout = self.layout()
        assert layout is not None
        layout.addWidget(frame(self._keys))

    def show_runs(self, runs: Sequence[Run], series: str) -> None:
        having = [run for run in runs if run.samples.get(series)]
        self.runs, self._series = having[:MOST_RUNS], series
        self.note.show_text(
            f"{len(self.runs)} of {len(runs)} selected runs" if len(self.runs) < len(runs) else ""
        )
        self.refresh()

    def draw(self) -> bool:
        series, colours = SERIES[self._series], theme.current()
        self.unit.setText(f"{series.title}, {series.unit}" if self.runs else "")
        palette = list(map(colours.series, range(MOST_RUNS)))
        self._name_runs(series, palette)
        for at in range(MOST_RUNS):
            self.curves[at].setVisible(at < len(self.runs))
            self._dots[at].clear()
        if not self.runs:
            return False
        longest, highest = max(len(run.samples[self._series]) for run in self.runs), 0.0
        size = -(-longest // _MOST_POINTS)
        for run, curve, dots, colour in zip(
            self.runs, self.curves, self._dots, palette, strict=False
        ):
            values = np.array(run.samples[self._series]) * series.scale
            starts = np.arange(0, len(values), size)
            means = np.add.reduceat(values, starts) / np.diff(starts, append=len(values))
            curve.setData(starts + 1, means, pen=pen(colour, 2))
            if len(means) <= 32:
                dots.setData(starts + 1, means, brush=colour)
            highest = max(highest, float(means.max()))
        top, step = round_limit(1.08 * highest), -(-longest // 8)
        margin = 0.02 * longest + 0.1
        self.set_range(1 - margin, longest + margin, top)
        self.set_ticks("left", quarters(top))
        self.set_ticks("bottom", [(at, f"{at:,}") for at in range(step, longest + 1, step)])
        self.x_caption.setText(series.across + (f", in means of {size}" if size > 1 else ""))
        return True

    def _name_runs(self, series: Series, palette: Sequence[QColor]) -> None:
        clear(self._keys)
        self.names = []
        setups = tell_apart([run.setup for run in self.runs])
        columns = 1 if len(self.runs) <= 3 else 2
        for at, (run, setup) in enumerate(zip(self.runs, setups, strict=True)):
            value = run.metrics.get(self._series)
            figure = "" if value is None else f"{plain_number(value)} {series.unit}"
            self.names.append(joined(short_name(run.model), RUN_NAMES[run.kind], setup, figure))
            legend = Legend(from_left=True)
            legend.show_keys([Key(self.names[-1], palette[at], "line")])
            self._keys.addWidget(legend, *divmod(at, columns))
            legend.show()
