"""The Bench action: time the present settings, loading them first if need be."""

from msgspec.structs import replace
from PySide6.QtWidgets import QWidget

from numadeck.protocol import commands, events
from numadeck_gui.formatting import counted, joined, rate
from numadeck_gui.link.loading_first import LoadingFirst
from numadeck_gui.link.session import Session
from numadeck_gui.widgets.controls import Button, set_available
from numadeck_gui.widgets.dialog import Dialog
from numadeck_gui.widgets.layout import STRETCH, column
from numadeck_gui.workbench.workload_fields import WorkloadFields


class BenchOptions(Dialog):
    def __init__(self, parent: QWidget, session: Session, bench: Button) -> None:
        super().__init__(parent, "Bench", "Random tokens, without sampling. Sweeps use these too.")
        self.fields = WorkloadFields(session)
        self.start = Button("Bench", self.accept, kind="primary")
        self.accepted.connect(bench.click)
        self.arrange(column(self.fields, STRETCH), STRETCH, self.start)
        self.resize(680, 190)


class BenchButton(Button):
    def __init__(self, session: Session) -> None:
        loading = LoadingFirst(session, self._measure)
        super().__init__("Bench", loading.start, kind="link")
        self._session = session
        for signal in (session.requests.work_changed, session.changed, session.preferences_changed):
            signal.connect(self._refresh)
        self._refresh()

    def _refresh(self) -> None:
        own = self._session.preferences.workload
        hint = (
            f"Load these settings, and time {own.prefill} tokens of prefill and {own.decode} of "
            f"decode at depth {own.depth} for {counted(own.users, 'user')}, "
            f"{counted(own.repeats, 'time')} (Ctrl+B)"
        )
        set_available(self, self._session.obstacle_to_work, hint)

    def _measure(self) -> None:
        session, state = self._session, self._session.state
        assert state.model is not None
        context, own = state.model.preview.review.plan.cache.context, session.preferences.workload
        workload = replace(own, prefill=min(own.prefill, context), decode=min(own.decode, context))
        session.mark("bench")
        session.send(commands.Bench(workload), self._show, title=f"Timing {state.model_name}")

    def _show(self, event: events.Benched) -> None:
        report, state = event.report, self._session.state
        speeds = f"Bench: decode {rate(report.decode_tps)}", f"prefill {rate(report.prefill_tps)}"
        read = f"reading {report.read_gbps:.3g} GB/s" if report.read_gbps else ""
        self._session.log(joined(*speeds, read, state.model_name, state.model_formats))
        self._session.note_bench(report)
