"""The cached measurements of this machine, from which speeds are estimated."""

import hashlib
from pathlib import Path

import msgspec

import numadeck
from numadeck.folders import user_folder
from numadeck.hardware.devices import HOST, ResolvedDevice
from numadeck.hardware.machine import Topology
from numadeck.planning.estimate import MachineSpeeds, speeds_key
from numadeck.protocol.runs import describe_machine
from numadeck.storage import write_atomically


def stored_speeds(topology: Topology, device: ResolvedDevice, isa: str) -> MachineSpeeds | None:
    """With those of whatever a model on this device can be divided with, if they are known."""
    own = _read(_path(topology, device, isa))
    if own is None or not device.abilities.accelerates:
        return own
    found = ((each, _read(_path(topology, each, isa))) for each in (*device.each, HOST))
    beside = {speeds_key(each.backend, each.name): speeds for each, speeds in found if speeds}
    return msgspec.structs.replace(own, beside=beside)


def _read(path: Path) -> MachineSpeeds | None:
    """A damaged file counts as none, since measuring again takes only seconds."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=MachineSpeeds)
    except (OSError, msgspec.DecodeError):
        return None


def store_speeds(
    speeds: MachineSpeeds, topology: Topology, device: ResolvedDevice, isa: str
) -> None:
    write_atomically(_path(topology, device, isa), msgspec.json.encode(speeds))


def _path(topology: Topology, device: ResolvedDevice, isa: str) -> Path:
    """Machines may share a home folder, and a process may be given only a part of one."""
    limits = topology.limits
    machine = describe_machine(topology), limits.cpus, limits.cpu_quota, limits.memory_nodes
    how = (device.label, device.dtype, device.has_kernels) if device.abilities.accelerates else isa
    executor = numadeck.__version__, device.backend, how
    name = hashlib.sha256(msgspec.json.encode((machine, executor))).hexdigest()[:16]
    return user_folder("cache") / "speeds" / f"{name}.json"
