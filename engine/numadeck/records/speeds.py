"""The cached measurements of this machine, from which speeds are estimated."""

import hashlib
from pathlib import Path

import msgspec

import numadeck
from numadeck.folders import user_folder
from numadeck.hardware.devices import ResolvedDevice
from numadeck.hardware.machine import Topology
from numadeck.planning.estimate import MachineSpeeds
from numadeck.protocol.runs import describe_machine
from numadeck.storage import write_atomically


def stored_speeds(topology: Topology, device: ResolvedDevice, isa: str) -> MachineSpeeds | None:
    """A damaged file counts as none, since measuring again takes only seconds."""
    try:
        return msgspec.json.decode(_path(topology, device, isa).read_bytes(), type=MachineSpeeds)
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
    executor = numadeck.__version__, device.backend, device.label, device.dtype, isa
    name = hashlib.sha256(msgspec.json.encode((machine, executor))).hexdigest()[:16]
    return user_folder("cache") / "speeds" / f"{name}.json"
