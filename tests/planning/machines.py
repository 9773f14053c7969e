"""Machines that are not here, written out as the sysfs, procfs and cgroup files they would have."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from numadeck.hardware.topology import read_topology

GIB = 1 << 30


@dataclass(frozen=True)
class FakeNode:
    cores: tuple[tuple[int, ...], ...] = ()
    gibibytes: float = 0
    free: float | None = None  # GiB; all of it unless given.
    cached: float = 0


def cores(first, count, sibling_offset=None):
    return tuple(
        (cpu, cpu + sibling_offset) if sibling_offset else (cpu,)
        for cpu in range(first, first + count)
    )


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


def write_machine(root, nodes, files=None):
    """`nodes` maps ids to FakeNodes, each on a socket of its own. `files` adds or replaces."""

    def listed(ids):
        return ",".join(map(str, sorted(ids)))

    def kilobytes(gibibytes):
        return f"{int(gibibytes * (1 << 20)):>12} kB"

    made, online, total, available = {}, [], 0, 0
    for socket, (node_id, node) in enumerate(nodes.items()):
        cpus = [cpu for core in node.cores for cpu in core]
        free = node.gibibytes if node.free is None else node.free
        online, total = online + cpus, total + node.gibibytes
        available += free + node.cached
        folder = f"sys/devices/system/node/node{node_id}"
        made[f"{folder}/cpulist"] = listed(cpus)
        made[f"{folder}/distance"] = " ".join("10" if n == node_id else "21" for n in nodes)
        sizes = {"MemTotal": node.gibibytes, "MemFree": free, "Inactive(file)": node.cached}
        made[f"{folder}/meminfo"] = "\n".join(
            f"Node {node_id} {name}: {kilobytes(size)}" for name, size in sizes.items()
        )
        for core in node.cores:
            folder = f"sys/devices/system/cpu/cpu{core[0]}/topology"
            made[f"{folder}/thread_siblings_list"] = listed(core)
            made[f"{folder}/physical_package_id"] = socket
    made["sys/devices/system/node/online"] = listed(nodes)
    made["sys/devices/system/cpu/online"] = listed(online)
    made["proc/meminfo"] = f"MemTotal: {kilobytes(total)}\nMemAvailable: {kilobytes(available)}"
    made["proc/cpuinfo"] = "processor\t: 0\nmodel name\t: Imaginary 9000"
    write_files(root, made | (files or {}))
    return root


def machine(nodes, files=None):
    with tempfile.TemporaryDirectory() as root:
        return read_topology(write_machine(Path(root), nodes, files))


def two_sockets(count=4, gibibytes=64, files=None):
    """Two nodes of `count` cores with SMT, numbered as Linux does."""
    nodes = {node: FakeNode(cores(node * count, count, 2 * count), gibibytes) for node in (0, 1)}
    return machine(nodes, files)


def cgroup_v2(groups):
    """Files for a process in /jobs/ours; `groups` maps paths below the mount to their text."""
    return {
        "proc/self/cgroup": "0::/jobs/ours",
        "proc/self/mountinfo": "35 24 0:30 / /sys/fs/cgroup rw shared:9 - cgroup2 cgroup2 rw",
        **{f"sys/fs/cgroup/{name}": text for name, text in groups.items()},
    }
