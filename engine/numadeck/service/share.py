"""This engine as a host: it runs some layers of another engine's model."""

import os
import threading
import time
from queue import Empty
from typing import TYPE_CHECKING, NoReturn

from numadeck.backends.backend import Backend, LoadRequest
from numadeck.backends.creation import create_backend
from numadeck.backends.spread.directory import Directory
from numadeck.backends.spread.fingerprint import fetch_the_same
from numadeck.backends.spread.passage import RingError
from numadeck.backends.spread.station import Station
from numadeck.backends.spread.survey import known_speeds, torch_release
from numadeck.errors import EngineError
from numadeck.hardware.devices import resolve_device, with_other_gpus
from numadeck.hardware.topology import read_topology
from numadeck.loading.heap import trim_heap
from numadeck.loading.inspection import inspect_settings
from numadeck.loading.random_weights import RandomCheckpoint
from numadeck.monitor import Quiet
from numadeck.planning.machines import Machine
from numadeck.planning.placement import Placement
from numadeck.planning.plan import LoadPlan
from numadeck.protocol import commands, events
from numadeck.protocol.hosts import Headway
from numadeck.service.job import Job
from numadeck.tuning.probing import machine_speeds

if TYPE_CHECKING:
    from numadeck.backends.spread.ring import Ring

_POLL_S = 0.1


def describe_host(command: commands.DescribeHost, job: Job) -> events.HostDescribed:
    settings = command.settings
    speeds = machine_speeds(settings, job) if command.may_measure else None
    topology, device = read_topology(), with_other_gpus(resolve_device(settings), settings)
    speeds = speeds or known_speeds(topology, device, settings)
    machine = Machine("", topology, device, speeds, _own_address()) if speeds else None
    return events.HostDescribed(machine, torch_release())


class HostedShare:
    def __init__(self) -> None:
        self.directory = Directory()
        self.plan: LoadPlan | None = None
        self._ring: Ring | None = None
        self._backend: Backend | None = None
        self._pulse: _Pulse | None = None
        self._using_backend = threading.Lock()
        self._is_in_a_step = False

    @property
    def headway(self) -> Headway | None:
        ring, pulse = self._ring, self._pulse
        pulses = pulse.count if pulse and self._is_in_a_step else None
        return Headway(ring.received, ring.sent, pulses) if ring else None

    def run(self, job: Job, command: commands.RunShare) -> NoReturn:
        job.may_download, self.plan = command.may_download, command.share.plan
        try:
            ring, station = self._load(job, command)
            job.emit(events.ShareLoaded())
            self._serve(ring, station, job)
        except RingError as error:
            job.emit(events.RingBroken(str(error)))
        while True:  # Until the engine that asked has found who is to blame, and hangs up.
            job.check()
            time.sleep(_POLL_S)

    def prove_placement(self) -> Placement:
        if self._backend is None:
            raise EngineError("No share of a model is loaded.")
        with self._using_backend:
            return self._backend.prove_placement()

    def _load(self, job: Job, command: commands.RunShare) -> tuple["Ring", Station]:
        """The ring comes first, so that a network's fault shows before any download."""
        from numadeck.backends.spread.ring import Ring

        share, settings = command.share, command.settings
        inspection = inspect_settings(settings, job)
        checkpoint, whole = inspection.checkpoint, inspection.mapped.program
        self._ring = ring = Ring(
            command.rank,
            command.size,
            _own_address(),
            share.plan.batch * whole.width(whole.carried),
            self.directory,
            lambda key, value: job.emit(events.Introduced(key, value)),
            job.check,
        )
        job.emit(events.RingJoined())
        section = whole.section(share.start, share.stop)
        fetch_the_same(checkpoint, section, command.expected, job)
        if isinstance(checkpoint, RandomCheckpoint):
            checkpoint = checkpoint.quantized_for(section, share.plan)
        self._backend = create_backend(LoadRequest(checkpoint, section, share.plan, settings), job)
        trim_heap()
        return ring, Station(self._backend, whole, share.start)

    def _serve(self, ring: "Ring", station: Station, job: Job) -> NoReturn:
        # torch may compile within a step, and shows no sign of life meanwhile.
        self._pulse = None if station.backend.plan.abilities.imports_torch else _Pulse(job)
        with station.backend.adopt_thread():
            while True:
                job.check()
                try:
                    arrival = ring.arrivals.get(timeout=_POLL_S)
                except Empty:
                    continue
                if isinstance(arrival, RingError):
                    raise arrival
                with self._using_backend:
                    self._is_in_a_step = True
                    onward = station.pass_on(arrival, self._pulse or job)
                    self._is_in_a_step = False
                ring.send(*onward)


class _Pulse(Quiet):
    """A step checks its monitor as it goes, which shows that it is not stuck."""

    count = 0

    def check(self) -> None:
        self.count += 1
        super().check()


def _own_address() -> str:
    """That of the interface by which ssh came in."""
    words = os.environ.get("SSH_CONNECTION", "").split()
    return words[2] if len(words) == 4 else "localhost"
