"""Where the model lies: planned, loading, and as the kernel finds it."""

from PySide6.QtCore import Signal
from PySide6.QtGui import QHideEvent, QResizeEvent, QShowEvent
from PySide6.QtWidgets import QCheckBox, QWidget

from numadeck.protocol import commands
from numadeck.protocol.preview import Preview
from numadeck.protocol.reports import describe_shards
from numadeck.units import format_bytes
from numadeck_gui.charts.chart import Legend
from numadeck_gui.formatting import rate
from numadeck_gui.link.session import Session
from numadeck_gui.link.watch import ActivityWatch
from numadeck_gui.model.prompts import PROMPTS
from numadeck_gui.model.state import State
from numadeck_gui.shell.theme import Tone
from numadeck_gui.views.heat_map import HeatMap
from numadeck_gui.views.host_map import HostMap
from numadeck_gui.views.live_view import LiveView
from numadeck_gui.views.node_map import NodeMap, cards_in_a_row
from numadeck_gui.views.tensor_map import TensorMap
from numadeck_gui.widgets.advice import AdviceList
from numadeck_gui.widgets.controls import Button, set_available
from numadeck_gui.widgets.layout import STRETCH, column, row, scrolled
from numadeck_gui.widgets.text import Label

_REPLY_TOKENS = 256
_SIDE_WIDTH = 264
_GAPS_WIDTH = 60  # Margins, the gap between the columns, and a scroll bar.


class PlacementView(QWidget):
    crowding_changed = Signal()

    def __init__(self, session: Session, watch: ActivityWatch) -> None:
        super().__init__()
        self._session, self._watch = session, watch
        self._has_chosen = False  # Until then, work brings up the live view.
        self.is_crowded = False  # The node cards need more than one row.
        self.verdict = Label(wrap=True)
        self.check = Button("Check again", session.prove_placement, kind="link")
        self.nodes, self.tensors, self._legend = NodeMap(), TensorMap(), Legend()
        self.hosts = HostMap()
        self.live = LiveView(session, watch)
        self.shows_live = Button("Live", self._choose_view, kind="link")
        self.shows_live.setCheckable(True)
        self.reply = Button("Run a reply", self._run_reply, kind="link")
        self.heat, self.advice = HeatMap(), AdviceList()
        self.measure = Button("Measure", self._measure, kind="link")
        self.ceiling = Label(style="small", tone="muted", wrap=True)
        at_start = QCheckBox("Measure when the window opens")
        at_start.setChecked(session.preferences.measure_bandwidth)
        at_start.toggled.connect(lambda on: setattr(session.preferences, "measure_bandwidth", on))
        at_start.toggled.connect(session.preferences_changed)

        main = column(
            row((self.verdict, 1), self.check, self.reply, self.shows_live, spacing=4),
            self.hosts,
            (self.live, 100),
            self.nodes,
            self._legend,
            (self.tensors, 100),
            STRETCH,
            spacing=6,
        )
        heading = row(Label("Read bandwidth", "strong"), Label("GB/s", "small", "muted"), STRETCH)
        heading.addWidget(self.measure)
        advice = 8, Label("Advice", "strong"), self.advice
        side = column(heading, self.heat, self.ceiling, at_start, *advice, STRETCH, spacing=6)
        side.addStrut(_SIDE_WIDTH)  # A command's longest word may widen it further.
        page = row((main, 7), (side, 2), spacing=22, margins=(14, 9, 14, 6))
        self.page = scrolled(page)
        self.setLayout(column(self.page))
        for signal in (session.changed, session.placement_changed, session.requests.work_changed):
            signal.connect(self.refresh)
        session.measured.connect(self._show_hosts)
        watch.changed.connect(self._follow_work)

    def showEvent(self, event: QShowEvent) -> None:
        self.refresh()
        self._watch.want(self, True)
        self._session.prove_placement()  # The KV cache has filled since the last look.

    def hideEvent(self, event: QHideEvent) -> None:
        self._watch.want(self, False)

    def resizeEvent(self, event: QResizeEvent) -> None:
        self._note_crowding()

    def refresh(self) -> None:
        if not self.isVisible():
            return
        self._note_crowding()
        state = self._session.state
        preview = _shown(state)
        plan = preview.review.plan if preview else None
        text, tone = _verdict(state)
        self.verdict.setText(text)
        self.verdict.set_tone(tone)
        can_prove = state.model is not None and state.model.preview.review.plan.is_provable
        self.check.setVisible(can_prove and (state.proof is not None or not state.is_proving))
        self._show_hosts()
        self.nodes.show_nodes(state.topology, plan, state.proof)
        is_live = self.shows_live.isChecked() and state.model is not None
        self.live.setVisible(is_live)
        self.nodes.setHidden(is_live)
        self._legend.setHidden(is_live)
        self.tensors.setVisible(plan is not None and not is_live)
        self.shows_live.setVisible(state.model is not None)
        set_available(self.shows_live, "", "Cores, reads and experts while the model works")
        self.reply.setVisible(bool(state.model and state.model.preview.summary.task == "generate"))
        set_available(self.reply, self._session.obstacle_to_engine, "Give the live view some work")
        if plan:
            self.tensors.show_weights(state.topology, plan, state.loaded_weights, state.proof)
        self._legend.show_keys(self.tensors.keys() if plan else ())
        self.heat.show_links(state.bandwidth.links if state.bandwidth else (), state.topology)
        self.ceiling.setText(_ceiling(state))
        self.advice.show_advice(state.advice)
        set_available(self.measure, self._session.obstacle_to_probe)

    def _show_hosts(self) -> None:
        if not self.isVisible():
            return
        state = self._session.state
        preview = _shown(state)
        is_live = self.shows_live.isChecked() and state.model is not None
        self.hosts.show_machines(preview.review if preview and not is_live else None, state)

    def _measure(self) -> None:
        self._session.measure_bandwidth()
        if (preview := self._session.state.preview) and preview.review.formats[0].estimate:
            self._session.measure_machine()

    def _choose_view(self) -> None:
        self._has_chosen = True
        self.refresh()

    def _follow_work(self) -> None:
        if self._watch.latest and not (self._has_chosen or self.shows_live.isChecked()):
            self.shows_live.setChecked(True)
            self.refresh()
        elif self._session.state.model is None:
            self.shows_live.setChecked(False)

    def _run_reply(self) -> None:
        self.shows_live.setChecked(True)
        self._session.mark("run")
        command = commands.AskTogether(PROMPTS[:1], _REPLY_TOKENS)
        self._session.send(command, lambda _: None, title="Running a reply")

    def _note_crowding(self) -> None:
        # Not by the cards' own width: that changes with the scroll bar, which this decides.
        width = min(self.width() - _SIDE_WIDTH, self.width() * 7 // 9) - _GAPS_WIDTH
        topology = self._session.state.topology
        is_crowded = topology is not None and len(topology.nodes) > cards_in_a_row(width)
        if is_crowded != self.is_crowded:
            self.is_crowded = is_crowded
            self.crowding_changed.emit()


def _shown(state: State) -> Preview | None:
    """What is loaded, or else loading, or else planned."""
    return state.model.preview if state.model else state.incoming or state.preview


def _verdict(state: State) -> tuple[str, Tone]:
    if proof := state.proof:
        problems = [problem for problem in proof.problems if problem not in proof.summary]
        return " ".join((proof.summary, *problems)), "good" if proof.proven else "warning"
    preview = _shown(state)
    if preview is None:
        return "Choose a model to see where its tensors would go.", "muted"
    plan, device = preview.review.plan, preview.device
    if plan.placed_part is None:
        labels = " and ".join(each.label for each in device.each)
        return f"{device.backend} places the memory on {labels} itself.", "muted"
    devices = (part.label for part in plan.parts[1:])
    where = " + ".join((describe_shards(plan.placed_part.shards), *devices))
    if state.model:
        asking = " Asking the kernel where the pages are…" * state.is_proving
        return f"Loaded on {where}.{asking}", "text"
    if state.incoming:
        return f"Loading onto {where}…", "text"
    return f"Planned for {where}. Load the model to see where its pages land.", "muted"


def _ceiling(state: State) -> str:
    if state.bandwidth is None:
        return "Measure how fast each node reads each node's memory, to learn the decode ceiling."
    ceiling = state.ceiling if state.model else state.ceiling_of(state.preview)
    if ceiling is None:
        return state.bandwidth.problem or ""
    limit = (  # The rate comes first, as a line may break at its slash.
        f"Decode is limited to {rate(ceiling.tokens_per_second)} by {ceiling.bottleneck}, "
        f"at {format_bytes(ceiling.bytes_per_token)} a token."
    )
    return " ".join(filter(None, (limit, state.bandwidth.problem)))
