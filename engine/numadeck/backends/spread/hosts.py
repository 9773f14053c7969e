"""The engines on further machines: starts them through ssh, and names the first that fails."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import NamedTuple

from numadeck.errors import EngineError, NumadeckError
from numadeck.monitor import Monitor
from numadeck.protocol import events
from numadeck.protocol.client import EngineClient
from numadeck.protocol.commands import Command
from numadeck.protocol.remote import connect, parse_remote

_RECONNECT = "Check that machine and the network, then reconnect: load the model again."
_TICK_S = 0.25
_POLL_S = 0.05
_CONNECT_S = 8
_FREEING = 2e9  # Bytes a second, at the least.
_SILENT_S = 6.0
_STARTING_S = 60.0  # Importing torch from a cold disk keeps an engine from speaking.
_HEARSAY_S = 1.5  # For the machine at fault to show itself, once a neighbour has complained.


class Symptom(NamedTuple):
    """A failure, if `progress` stays the same for `limit_s`."""

    cause: str
    progress: object
    limit_s: float


@dataclass(eq=False)
class Host:
    name: str  # Empty for a helper on this machine.
    client: EngineClient
    heard: int = 0
    has_started: bool = False
    sample: events.Sample | None = None
    answers: dict[int, events.Event] = field(default_factory=dict)  # By command.


class Hosts:
    """After a failure, or `close`, all the engines have been told to end."""

    def __init__(
        self,
        names: Sequence[str],
        program: str | None,
        on_event: Callable[[Host, events.Event], None] = lambda host, event: None,
        symptoms: Callable[[], Iterable[Symptom]] = tuple,
        on_end: Callable[[], None] = lambda: None,
    ) -> None:
        self.each = [Host(name, _client(name, program)) for name in names]
        self.failure: NumadeckError | None = None
        self._on_event, self._symptoms, self._on_end = on_event, symptoms, on_end
        self._hearsay: str | None = None
        self._notices: SimpleQueue[tuple[Host, events.Event]] = SimpleQueue()
        self._is_over = threading.Event()
        self._watchdog = threading.Thread(target=self._watch, name="numadeck-hosts", daemon=True)

    def start(self) -> None:
        for host in self.each:
            threading.Thread(target=self._listen, args=(host,), daemon=True).start()
            host.client.start()
        self._watchdog.start()

    def check(self) -> None:
        if failure := self.failure:
            raise type(failure)(failure.cause, failure.remedy, setting="hosts")
        if self._is_over.is_set():
            raise EngineError("The model has been unloaded.", "Load it again.")

    def suspect(self, cause: str) -> None:
        """Becomes the failure, unless a machine soon turns out to be the reason."""
        self._hearsay = self._hearsay or cause

    def send(self, commands: Iterable[tuple[Host, Command]]) -> dict[Host, int]:
        self.check()
        return {host: host.client.send(command) for host, command in commands}

    def answers(self, asked: dict[Host, int], monitor: Monitor) -> list[events.Event]:
        while not all(number in host.answers for host, number in asked.items()):
            self.attend(monitor, _POLL_S)
        self.attend(monitor)
        return [host.answers.pop(number) for host, number in asked.items()]

    def attend(self, monitor: Monitor, wait_s: float = 0.0) -> None:
        """Passes on what the hosts have said. Only one who waits for them shows their progress."""
        monitor.check()
        self.check()
        try:
            while True:
                host, event = self._notices.get(timeout=wait_s)
                match event:
                    case events.Warned():
                        monitor.warn(f"{host.name or 'This machine'}: {event.text}")
                    case events.WeightsLoaded():
                        for name in event.names:
                            monitor.weight_loaded(name)
                    case events.Progress() if wait_s:
                        stage = f"{event.stage} ({host.name})" if host.name else event.stage
                        monitor.progress(stage, event.done, event.total, event.unit)
                wait_s = 0.0
        except Empty:
            return

    def close(self) -> None:
        self._is_over.set()
        if self._watchdog.is_alive():
            self._watchdog.join()

    def _listen(self, host: Host) -> None:
        while event := host.client.next_event():
            host.heard += 1
            match event:
                case events.Sample():
                    host.sample = event
                case events.RingJoined():
                    host.has_started = True
                case events.RingBroken():
                    self.suspect(
                        f"{host.name} has lost its link to another machine: {event.cause}."
                    )
                case events.Failed():
                    self._fail(host, event.to_error())
                case events.EngineEnded():
                    self._fail(host, EngineError(event.cause, event.remedy))
                case events.HostDescribed() | events.ShareLoaded() | events.PlacementProved():
                    host.answers[event.id] = event
                    self._notices.put((host, event))  # Wakes whoever waits.
                case events.Warned() | events.WeightsLoaded() | events.Progress():
                    self._notices.put((host, event))
                case _:
                    self._on_event(host, event)

    def _fail(self, host: Host | None, error: NumadeckError) -> None:
        if not self._is_over.is_set():
            if host and host.name not in error.cause:
                error = type(error)(f"{host.name}: {error.cause}", error.remedy)
            self.failure = self.failure or error
            self._is_over.set()

    def _watch(self) -> None:
        """Counts its own ticks, so that a pause of this process is not blamed on others."""
        seen: dict[tuple[str, object], int] = {}
        while not self._is_over.wait(_TICK_S):
            symptoms = list(self._all_symptoms())
            seen = {each[:2]: seen.get(each[:2], 0) + 1 for each in symptoms}
            for each in symptoms:
                if seen[each[:2]] * _TICK_S >= each.limit_s:
                    self._fail(None, EngineError(each.cause, _RECONNECT))
        for host in self.each:
            host.client.hang_up()
        self._on_end()
        for host in self.each:
            # Its link ends once its memory is free, which the next plan counts on.
            is_blamed = self.failure and host.name in self.failure.cause
            held = host.sample.resident_bytes if host.sample and not is_blamed else 0
            host.client.close(1.0 + held / _FREEING)

    def _all_symptoms(self) -> Iterator[Symptom]:
        for host in self.each:
            limit_s = _SILENT_S if host.has_started else _STARTING_S
            cause = f"{host.name or 'This machine'} has not answered for {limit_s:.0f} s."
            yield Symptom(cause, host.heard, limit_s)
        if self._hearsay:
            yield Symptom(self._hearsay, None, _HEARSAY_S)
        yield from self._symptoms()


def _client(name: str, program: str | None) -> EngineClient:
    if not name:
        return EngineClient()
    return connect(parse_remote(name, program or ""), connect_s=_CONNECT_S)
