"""Runs a model with the NUMA system calls denied, as a container's default filter does."""

import ctypes
import errno
import platform
import struct
import sys

import msgspec

from numadeck.backends.native.backend import NativeBackend
from numadeck.backends.native.bandwidth import probe_bandwidth
from numadeck.hardware.advice import advise
from numadeck.hardware.topology import read_topology
from numadeck.monitor import Monitor
from tests.numa.guest_job import fill_context, plan_load

# mbind, set_mempolicy, get_mempolicy and move_pages.
_CALLS = {"x86_64": (237, 238, 239, 279), "aarch64": (235, 237, 236, 239)}
_LOAD_WORD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_FAIL, _ALLOW = 0x50000, 0x7FFF0000
_SET_SECCOMP, _SET_NO_NEW_PRIVILEGES, _FILTER_MODE = 22, 38, 2


def deny_numa_calls():
    """Applies to this thread and to those that it starts."""
    steps = [(_LOAD_WORD, 0, 0, 0)]
    for call in _CALLS[platform.machine()]:
        steps += [(_JUMP_IF_EQUAL, 0, 1, call), (_RETURN, 0, 0, _FAIL | errno.EPERM)]
    steps.append((_RETURN, 0, 0, _ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    prctl = ctypes.CDLL(None).prctl
    assert prctl(_SET_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
    assert prctl(_SET_SECCOMP, ctypes.c_ulong(_FILTER_MODE), program) == 0


def main(model):
    deny_numa_calls()
    warnings, monitor, topology = [], Monitor(), read_topology()
    monitor.warn = warnings.append
    backend = NativeBackend(plan_load(model)[0], monitor)
    digest = fill_context(backend)
    seen = {
        "digest": digest,
        "warnings": warnings,
        "placement": backend.prove_placement(),
        "advice": [each.topic for each in advise(topology, (), backend.binding_problem)],
        "bandwidth": probe_bandwidth(topology, monitor, 2 << 20).total_bytes_per_second,
    }
    backend.close()
    sys.stdout.buffer.write(msgspec.json.encode(seen))


if __name__ == "__main__":
    main(sys.argv[1])
