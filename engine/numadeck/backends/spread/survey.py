"""Asks the machines of a spread model for their memory, devices and measured speeds."""

import importlib.metadata
import threading
import time
from collections.abc import Iterator
from contextlib import closing
from typing import cast

from msgspec.structs import replace

from numadeck.backends.spread.hosts import Host, Hosts
from numadeck.errors import EngineError
from numadeck.hardware.devices import HOST, ResolvedDevice
from numadeck.hardware.machine import Topology
from numadeck.monitor import Monitor
from numadeck.planning.estimate import MachineSpeeds, speeds_key
from numadeck.planning.machines import Machine, settings_on
from numadeck.protocol.commands import DescribeHost
from numadeck.protocol.events import HostDescribed
from numadeck.records.speeds import stored_speeds
from numadeck.settings import Settings, settings_in

_FRESH_S = 30.0  # So that a panel's every change does not log in again.
_POLL_S = 0.1

_asking = threading.Lock()
_known: dict[str, tuple[float, Machine]] = {}  # Each with the time at which it expires.


def survey(
    settings: Settings, topology: Topology, device: ResolvedDevice, monitor: Monitor
) -> tuple[Machine, ...]:
    """The hosts, and last this machine. Each measures its speeds the first time."""
    while not _asking.acquire(timeout=_POLL_S):
        monitor.check()
    try:
        speeds = known_speeds(topology, device, settings)
        *hosts, last = found = _ask([*settings.hosts, *[""] * (speeds is None)], settings, monitor)
    finally:
        _asking.release()
    own = Machine("", topology, device, speeds or last.speeds)
    return tuple(map(_with_own_speeds, (*(found if speeds else hosts), own)))


def known_speeds(
    topology: Topology, device: ResolvedDevice, settings: Settings
) -> MachineSpeeds | None:
    """None until all that a share could run on has been measured."""
    speeds = stored_speeds(topology, device, settings.isa)
    needed = {speeds_key(each.backend, each.name) for each in (*device.each, HOST)}
    is_whole = speeds and (device.kind == "cpu" or needed <= speeds.beside.keys())
    return speeds if is_whole else None


def forget_surveys() -> None:
    """After a load or an unload, the hosts' free memory is another."""
    _known.clear()


def torch_release() -> str:
    return ".".join(importlib.metadata.version("torch").split(".")[:2])


def _ask(names: list[str], settings: Settings, monitor: Monitor) -> list[Machine]:
    asked = {name: _about_devices(settings_on(name, settings)) for name in names}
    keys = {name: repr((name, settings.host_program, own)) for name, own in asked.items()}
    known = {key: each for key, each in _known.copy().items() if time.monotonic() < each[0]}
    if missing := [name for name in names if keys[name] not in known]:
        with closing(Hosts(missing, settings.host_program)) as hosts:
            hosts.start()
            for name, machine in _describe(hosts, asked, monitor):
                found = time.monotonic() + _FRESH_S, replace(machine, host=name)
                known[keys[name]] = _known[keys[name]] = found
    return [known[keys[name]][1] for name in names]


def _describe(
    hosts: Hosts, asked: dict[str, Settings], monitor: Monitor
) -> Iterator[tuple[str, Machine]]:
    """They are measured in turn, since virtual machines may share their cores or memory."""

    def ask(some: list[Host], *, may_measure: bool) -> list[HostDescribed]:
        sent = hosts.send((host, DescribeHost(asked[host.name], may_measure)) for host in some)
        return cast(list[HostDescribed], hosts.answers(sent, monitor))

    answers = dict(zip(hosts.each, ask(hosts.each, may_measure=False), strict=True))
    for host, answer in answers.items():
        _require_same_torch(host.name, answer.torch_version)
    for host, answer in answers.items():
        machine = answer.machine or ask([host], may_measure=True)[0].machine
        assert machine is not None
        yield host.name, machine


def _about_devices(settings: Settings) -> Settings:
    return Settings(**{name: getattr(settings, name) for name in settings_in("Device")})


def _require_same_torch(host: str, theirs: str) -> None:
    if theirs != torch_release():
        raise EngineError(
            f"{host} has torch {theirs}, and this machine {torch_release()}.",
            "Install the same release of torch on every machine: gloo's messages may differ.",
            setting="hosts",
        )


def _with_own_speeds(machine: Machine) -> Machine:
    """So that they can be looked up by key, whatever device a plan was made on."""
    speeds, key = machine.speeds, speeds_key(machine.device.backend, machine.device.name)
    return replace(machine, speeds=replace(speeds, beside=speeds.beside or {key: speeds}))
