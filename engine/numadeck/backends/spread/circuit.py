"""The engine's end of the ring: the hosts with their shares, and the way through them."""

import socket
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from queue import Empty
from typing import NoReturn

import numpy as np

from numadeck.backends.backend import LoadRequest
from numadeck.backends.spread.directory import Directory
from numadeck.backends.spread.fingerprint import take_fingerprint
from numadeck.backends.spread.hosts import Host, Hosts, Symptom
from numadeck.backends.spread.passage import Arrival, RingError
from numadeck.backends.spread.ring import Ring
from numadeck.backends.spread.survey import forget_surveys
from numadeck.errors import NumadeckError
from numadeck.monitor import Monitor, Quiet, Unit
from numadeck.planning.machines import settings_on
from numadeck.planning.placement import Placement
from numadeck.protocol import commands, events
from numadeck.protocol.hosts import Headway, HostSample
from numadeck.settings.paths import with_whole_paths

_POLL_S = 0.02
_STALLED_S = 7.5  # Longer than silence takes, which names a frozen machine better.
_JOINING_S = 5.0  # Once every address is known.
_SLOWEST_LINK = 5e6  # Bytes a second.
_NO_ROWS = np.empty(0, np.float32)


class Circuit:
    def __init__(self, request: LoadRequest) -> None:
        self._request, settings = request, request.settings
        self._directory = Directory()
        self._ring: Ring | None = None
        self._loading: dict[Host, int] = {}
        self._step_bytes = deque[int](maxlen=len(request.plan.shares))  # Of the latest steps.
        self._hosts = Hosts(
            settings.hosts, settings.host_program, self._relay, self._symptoms, self._end
        )

    @property
    def failure(self) -> NumadeckError | None:
        return self._hosts.failure

    def open(self, monitor: Monitor) -> Monitor:
        """The hosts go on loading. The monitor that is returned passes on what they say."""
        request, hosts = self._request, self._hosts
        program, shares = request.program, request.plan.shares
        attentive = _Attentive(monitor, hosts)
        hosts.start()
        orders = []
        for rank, (host, share) in enumerate(zip(hosts.each, shares, strict=False)):
            section = program.section(share.start, share.stop)
            expected = take_fingerprint(request.checkpoint, section, attentive)
            settings = with_whole_paths(settings_on(host.name, request.settings))
            place = rank, len(shares), monitor.may_download
            orders.append((host, commands.RunShare(settings, share, expected, *place)))
        self._loading = hosts.send(orders)
        # gloo cannot be interrupted while it connects, and tries for long.
        threading.Thread(target=self._join, name="numadeck-joining", daemon=True).start()
        while not self._joined_ring():
            hosts.attend(monitor, _POLL_S)
        return attentive

    def await_hosts(self, monitor: Monitor) -> None:
        self._hosts.answers(self._loading, monitor)
        forget_surveys()

    def send(self, note: bytes, step_bytes: int) -> None:
        self._hosts.check()
        assert self._ring is not None
        self._step_bytes.append(step_bytes)
        try:
            self._ring.send(note, _NO_ROWS)
        except RingError as error:
            self._broken(f"The link to {self._hosts.each[0].name} has failed: {error}.")

    def receive(self) -> Arrival | None:
        """None if nothing comes within a moment."""
        self._hosts.check()
        assert self._ring is not None
        try:
            arrival = self._ring.arrivals.get(timeout=_POLL_S)
        except Empty:
            return None
        if isinstance(arrival, RingError):
            self.refuse(arrival)
        return arrival

    def refuse(self, error: RingError) -> NoReturn:
        self._broken(f"The link from {self._hosts.each[-1].name} has failed: {error}.")

    def samples(self) -> list[HostSample]:
        found = [] if self.failure else [(host.name, host.sample) for host in self._hosts.each]
        return [
            HostSample(name, own.resident_bytes, {e.name: e.reserved_bytes for e in own.devices})
            for name, own in found
            if own
        ]

    def prove(self) -> dict[str, Placement]:
        """Of the hosts that place their memory."""
        pairs = zip(self._hosts.each, self._request.plan.shares, strict=False)
        asked = self._hosts.send((h, commands.ProveShare()) for h, s in pairs if s.plan.placed_part)
        found = zip(asked, self._hosts.answers(asked, Monitor()), strict=True)
        return {
            host.name: own.proof for host, own in found if isinstance(own, events.PlacementProved)
        }

    def close(self) -> None:
        self._hosts.close()
        forget_surveys()

    def _join(self) -> None:
        request, count = self._request, len(self._hosts.each)
        most = request.plan.batch * request.program.width(request.program.carried)
        try:
            seat = count, count + 1, _address_towards(request.machines[0].address)
            self._ring = Ring(*seat, most, self._directory, self._announce, self._hosts.check)
            self._hosts.check()
        except (RingError, OSError) as error:
            self._hosts.suspect(f"{self._unjoined()} ({error}).")
        except NumadeckError:  # It was given up meanwhile.
            self._end()

    def _joined_ring(self) -> Ring | None:
        """The ring, once every machine is in it."""
        return self._ring if all(host.has_started for host in self._hosts.each) else None

    def _unjoined(self) -> str:
        pairs = list(zip(self._hosts.each, self._request.machines, strict=False))
        late = [(host, machine) for host, machine in pairs if not host.has_started] or pairs
        names = ", ".join(f"{host.name} (at {machine.address})" for host, machine in late)
        return f"Not every machine can open a TCP connection with {names}"

    def _end(self) -> None:
        forget_surveys()
        if self._ring:
            self._ring.close()

    def _broken(self, cause: str) -> NoReturn:
        """Waits for the verdict, which may name another machine."""
        self._hosts.suspect(cause)
        while True:
            self._hosts.attend(Monitor(), _POLL_S)

    def _relay(self, sender: Host, event: events.Event) -> None:
        if isinstance(event, events.Introduced):
            self._directory.add(event.key, event.value)
            self._announce(event.key, event.value, sender)

    def _announce(self, key: str, value: bytes, sender: Host | None = None) -> None:
        with suppress(NumadeckError):  # Whoever waits for the ring hears of it.
            others = (host for host in self._hosts.each if host is not sender)
            self._hosts.send((host, commands.Introduce(key, value)) for host in others)

    def _symptoms(self) -> Iterator[Symptom]:
        if not (ring := self._joined_ring()):
            if len(self._directory) > len(self._hosts.each):
                yield Symptom(f"{self._unjoined()}.", None, _JOINING_S)
            return
        here = "this machine", Headway(ring.received, ring.sent)
        hosts = [(e.name, (e.sample and e.sample.headway) or Headway()) for e in self._hosts.each]
        limit_s = _STALLED_S + max(self._step_bytes.copy(), default=0) / _SLOWEST_LINK
        for (sender, before), (receiver, after) in pairwise([here, *hosts, here]):
            if before.sent > after.received:
                cause = f"Activations from {sender} no longer reach {receiver}."
                yield Symptom(cause, after.received, limit_s)
        for name, own in hosts:
            if own.pulses is not None:
                yield Symptom(
                    f"{name} has stalled within a step.", (own.sent, own.pulses), _STALLED_S
                )


class _Attentive(Quiet):
    def __init__(self, parent: Monitor, hosts: Hosts) -> None:
        super().__init__(parent)
        self._hosts = hosts

    def progress(self, stage: str, done: int, total: int, unit: Unit = "bytes") -> None:
        self.parent.progress(stage, done, total, unit)

    def weight_loaded(self, name: str) -> None:
        self.parent.weight_loaded(name)

    def check(self) -> None:
        self._hosts.attend(self.parent)


def _address_towards(address: str) -> str:
    """Ours, on the interface that leads there. Connecting a datagram socket sends nothing."""
    family, kind, _, _, target = socket.getaddrinfo(address, 22, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(target)
        return str(probe.getsockname()[0])
