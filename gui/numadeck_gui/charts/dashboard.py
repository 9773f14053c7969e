"""The figures and charts above the tabs."""

from PySide6.QtGui import QShowEvent
from PySide6.QtWidgets import QWidget

from numadeck.units import format_bytes
from numadeck_gui.charts.memory import MemoryChart
from numadeck_gui.charts.strip import Strip
from numadeck_gui.charts.throughput import AcceptanceChart, ThroughputChart, explain_ceiling
from numadeck_gui.charts.tiles import Tile
from numadeck_gui.formatting import counted, duration, rate, short_time
from numadeck_gui.link.session import Session
from numadeck_gui.model.telemetry import is_shared
from numadeck_gui.widgets.layout import column, row
from numadeck_gui.widgets.text import tip


class Dashboard(QWidget):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self._state = state = session.state
        self.decode = Tile("Decode", "Tokens generated each second, for all users.", "accent")
        self.prefill = Tile("Prefill", "Tokens of the prompt read each second.")
        self.first_token = Tile(
            "First token", "From sending a prompt to the first token of its reply."
        )
        self.memory = Tile("Memory", "The engine's resident memory, or its share of the GPU's.")
        self.share = Tile("Of the ceiling", explain_ceiling(state))
        self.memory_chart, self.throughput_chart = MemoryChart(state), ThroughputChart(session)
        self.acceptance_chart = AcceptanceChart(state)
        self.acceptance_chart.hide()
        self._tiles = tiles = self.decode, self.prefill, self.first_token, self.memory, self.share
        self.strip = Strip(tiles)  # The window places it.
        charts = (self.memory_chart, 3), (self.throughput_chart, 3), (self.acceptance_chart, 2)
        figures = row(*((tile, 1) for tile in tiles), spacing=10)
        self.setLayout(column(figures, (row(*charts, spacing=10), 1), spacing=10))
        session.measured.connect(self.refresh)

    def showEvent(self, event: QShowEvent) -> None:
        self.refresh()

    def refresh(self) -> None:
        state = self._state
        users = f"{max(2, round(state.replies))} users" if is_shared(state.replies) else ""
        note = users or (f"links {short_time(state.links_s)}" if state.links_s else "")
        self.decode.show_figure(rate(state.decode_tps), note if state.decode_tps else "")
        self.prefill.show_figure(rate(state.prefill_tps))
        self.first_token.show_figure(duration(state.first_token_s) if state.first_token_s else "")
        self.memory.show_figure(*self._memory())
        self.share.show_figure(*self._share())
        if state.is_silent:
            for tile in self._tiles:
                tile.show_figure("")  # Nothing is being measured.
        self.strip.refresh()
        self.share.setToolTip(tip(explain_ceiling(state)))
        self.acceptance_chart.setVisible(state.is_drafting)
        for chart in (self.memory_chart, self.throughput_chart, self.acceptance_chart):
            chart.refresh()

    def _share(self) -> tuple[str, str]:
        state = self._state
        if (ceiling := state.ceiling) is None or (share := state.ceiling_share) is None:
            return "", ""
        note = "with drafts" if state.is_drafting else "exceeded" if state.is_above_ceiling else ""
        note = note or ("each user" if is_shared(state.replies) else "")
        return f"{share:.0%} of {rate(ceiling.tokens_per_second)}", note

    def _memory(self) -> tuple[str, str]:
        if (sample := self._state.telemetry.latest) is None:
            return "", ""
        used = [each for each in sample.devices if each.allocated_bytes]
        plan = self._state.model.preview.review.plan if self._state.model else None
        if sample.hosts:
            hosted = sum(each.total_bytes for each in sample.hosts)
            here = sample.resident_bytes + sum(each.allocated_bytes for each in used)
            return format_bytes(here + hosted), counted(len(sample.hosts) + 1, "machine")
        if used and plan and plan.parts:
            host = f"+ {format_bytes(sample.resident_bytes)} host"
            return format_bytes(sum(each.allocated_bytes for each in used)), host
        if device := next(iter(used), None):
            peak = f"peak {format_bytes(device.peak_bytes)}" if device.peak_bytes else device.name
            return format_bytes(device.allocated_bytes), peak
        share = sample.resident_bytes / sample.limit_bytes
        part = "<1%" if share < 0.01 else f"{share:.0%}"
        return format_bytes(sample.resident_bytes), f"{part} of the limit"
