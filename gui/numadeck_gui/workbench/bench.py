"""The Bench action: time the present settings, loading them first if need be."""

from numadeck.protocol import commands, events
from numadeck.protocol.bench_report import Workload
from numadeck_gui.formatting import joined, rate
from numadeck_gui.link.session import Session
from numadeck_gui.widgets.controls import Button, set_available

_USUAL = Workload()


class BenchButton(Button):
    def __init__(self, session: Session) -> None:
        super().__init__("Bench", self._start, kind="link")
        self._session = session
        self._awaits_load = False
        session.requests.work_changed.connect(self._refresh)
        session.changed.connect(self._refresh)
        self._refresh()

    def _is_loaded(self) -> bool:
        return self._session.state.model is not None and not self._session.state.changed

    def _start(self) -> None:
        if self._session.obstacle_to_work:
            return  # The click entered a value that was rejected.
        if self._is_loaded():
            self._measure()
        else:
            self._session.load()
            self._awaits_load = True

    def _refresh(self) -> None:
        hint = (
            f"Load these settings, and time {_USUAL.prefill} tokens of prefill and "
            f"{_USUAL.decode} of decode, {_USUAL.repeats} times (Ctrl+B)"
        )
        set_available(self, self._session.obstacle_to_work, hint)
        if self._awaits_load and not self._session.state.is_loading:
            self._awaits_load = False
            if self._is_loaded():
                self._measure()

    def _measure(self) -> None:
        session, state = self._session, self._session.state
        assert state.model is not None
        context = state.model.preview.review.plan.cache.context
        workload = Workload(min(_USUAL.prefill, context), min(_USUAL.decode, context))
        session.mark("bench")
        session.send(commands.Bench(workload), self._show, title=f"Timing {state.model_name}")

    def _show(self, event: events.Benched) -> None:
        report, state = event.report, self._session.state
        speeds = f"Bench: decode {rate(report.decode_tps)}", f"prefill {rate(report.prefill_tps)}"
        read = f"reading {report.read_gbps:.3g} GB/s" if report.read_gbps else ""
        self._session.log(joined(*speeds, read, state.model_name, state.model_formats))
        self._session.note_bench(report)
