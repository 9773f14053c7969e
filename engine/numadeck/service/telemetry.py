"""Measured samples for the live charts."""

import time
from collections.abc import Callable, Iterator
from weakref import WeakSet

from numadeck.errors import DeviceError
from numadeck.hardware.device_report import DeviceSample, sample_device
from numadeck.protocol.events import Event, HostLost, Log, Sample
from numadeck.runtime.meter import Totals
from numadeck.runtime.runner import Runner
from numadeck.service.dispatcher import Dispatcher
from numadeck.service.state import EngineState

_TICK_S = 0.25
_IDLE_TICKS = 4
_NOTABLE_BYTES = 1 << 20


class Telemetry:
    """Samples on every tick while something happens, and once a second otherwise."""

    def __init__(
        self, state: EngineState, dispatcher: Dispatcher, send: Callable[[Event], None]
    ) -> None:
        self._state = state
        self._dispatcher = dispatcher
        self._send = send
        self._totals = state.meter.totals
        self._replies: dict[int, Totals] = {}
        self._reported = WeakSet[Runner]()
        self._devices: dict[str, None] = {}
        self._silent_devices: set[str] = set()
        topology = state.topology
        limit = topology.limits.memory_limit_bytes
        self._limit_bytes = min(topology.memory_bytes, limit or topology.memory_bytes)

    def run(self) -> None:
        quiet_ticks, resident = _IDLE_TICKS, 0
        while True:
            jobs = self._dispatcher.jobs
            for job in jobs:
                job.flush()
            self._state.hosting.report(self._send)
            self._report_lost_hosts()
            sample = self._sample()
            has_moved = abs(sample.resident_bytes - resident) > _NOTABLE_BYTES
            has_rate = sample.prefill_tps or sample.decode_tps or sample.activity
            quiet_ticks += 1
            if jobs or has_moved or has_rate or quiet_ticks >= _IDLE_TICKS:
                self._send(sample)
                quiet_ticks, resident = 0, sample.resident_bytes
            time.sleep(_TICK_S)

    def _sample(self) -> Sample:
        totals = self._state.meter.totals
        work, self._totals = totals.since(self._totals), totals
        node_bytes = self._state.memory.sample()
        devices = tuple(self._sample_devices())
        return Sample(
            time_s=time.time(),
            resident_bytes=sum(node_bytes.values()),
            node_bytes=node_bytes,
            limit_bytes=self._limit_bytes,
            device=devices[0] if devices else None,
            further_devices=devices[1:],
            prefill_tps=work.prefill_tps,
            decode_tps=work.decode_tps,
            acceptance=work.acceptance,
            replies=work.replies,
            reply_tps=self._reply_rates(),
            activity=self._state.watcher.take(),
            hosts=runner.sample_hosts() if (runner := self._state.models.find()) else (),
            headway=self._state.share.headway,
            work_s=max(work.prefill_s, work.decode_s),  # A shared step counts in both.
        )

    def _report_lost_hosts(self) -> None:
        for runner in self._state.models.runners:
            if (failure := runner.failure) and runner not in self._reported:
                self._reported.add(runner)
                is_main = runner is self._state.models.find()
                self._send(HostLost(runner.name, failure.cause, failure.remedy, is_main))

    def _reply_rates(self) -> dict[int, float]:
        running = (each for runner in self._state.models.runners for each in runner.running)
        before, self._replies = self._replies, {each.number: each.meter.totals for each in running}
        return {
            number: rate
            for number, totals in self._replies.items()
            if (rate := totals.since(before.get(number, Totals())).decode_tps)
        }

    def _sample_devices(self) -> Iterator[DeviceSample]:
        """Every accelerator used so far, so that the chart also shows one being emptied."""
        plan = review.plan.own if (review := self._state.review) else self._state.share.plan
        for part in plan.each_part if plan else ():
            self._devices[part.device] = None
        for name in sorted(self._devices.keys() - self._silent_devices - {"cpu"}):
            try:
                yield from filter(None, [sample_device(name)])
            except (DeviceError, RuntimeError) as error:
                self._silent_devices.add(name)
                self._send(Log(f"{name} can no longer be measured: {error}"))
