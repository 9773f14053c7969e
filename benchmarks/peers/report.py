"""The comparison as a Markdown table and as a plot."""

import os
from pathlib import Path
from typing import Any

Results = dict[str, dict[str, Any]]
HALVES = "prefill", "decode"


def table(results: Results) -> str:
    lines = [
        "| Case | Prefill: numadeck / llama.cpp / ik | Ratio (target) "
        "| Decode: numadeck / llama.cpp / ik | Ratio (target) | Of read limit |",
        "|---|---|---|---|---|---|",
    ]
    for name, result in results.items():
        cells = [name]
        for half in (result[half] for half in HALVES):
            speeds = (f"{tps:,.{0 if tps >= 100 else 1}f}" for tps in half["medians"].values())
            cells += [" / ".join(speeds), f"{half['ratio']:.2f} ({half['target'] or 'none'})"]
        lines.append(f"| {' | '.join(cells)} | {result['share_of_read_limit']:.0%} |")
    return "\n".join(lines)


def plot(results: Results, path: Path) -> None:
    os.environ["QT_QPA_PLATFORM"] = "offscreen"
    import pyqtgraph as pg

    pg.mkQApp()
    pg.setConfigOptions(background="w", foreground="#222", antialias=True)
    figure = pg.GraphicsLayoutWidget(size=(1000, 120 + 30 * len(results)))
    rows = range(0, -len(results), -1)
    for half, colour in zip(HALVES, ("#0072b2", "#009e73"), strict=True):
        chart = figure.addPlot(title=f"{half.capitalize()}, relative to the faster peer")
        ratios = [result[half]["ratio"] for result in results.values()]
        chart.addItem(
            pg.BarGraphItem(x0=0, y=rows, height=0.6, width=ratios, brush=colour, pen=None)
        )
        chart.addLine(x=1, pen=pg.mkPen("#222"))
        for row, ratio in zip(rows, ratios, strict=True):
            label = pg.TextItem(f"{ratio:.2f}×", color="#222", anchor=(0, 0.5))
            label.setPos(ratio, row)
            chart.addItem(label)
        chart.getAxis("left").setTicks([list(zip(rows, results, strict=True))])
        chart.getAxis("left").setWidth(160)
        chart.setXRange(0, 1.15 * max(ratios), padding=0)
        chart.hideButtons()
    figure.show()
    pg.mkQApp().processEvents()
    figure.grab().save(str(path))
