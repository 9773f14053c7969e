"""Discover sockets, nodes, cores and caches from sysfs."""

import ctypes
import mmap
import os
import platform
import re
from collections import Counter
from pathlib import Path

import psutil

from numadeck.hardware.kernel_files import read_counters, read_ids, read_number, read_text
from numadeck.hardware.limits import read_limits
from numadeck.hardware.machine import Core, Node, SharedCache, Topology

# Favoured cores rate a few percent above their peers; efficiency cores, far below.
_EFFICIENT_BELOW = 0.75
_NO_NUMA = "This system shows no NUMA nodes, so it runs as one unbound node."


def read_topology(root: Path = Path("/")) -> Topology:
    """The machine as it is now. `root` is the folder that holds `sys` and `proc`."""
    cpu_folder = root / "sys/devices/system/cpu"
    online = read_ids(cpu_folder / "online")
    cores = _read_cores(root, online) if online else _portable_cores()
    total, available = _host_memory(root)
    nodes = _read_nodes(root, cores) if online else ()
    problem = None if nodes else _NO_NUMA
    nodes = nodes or (Node(0, cores, total, available, {0: 10}),)
    huge_pages = root / "sys/kernel/mm/transparent_hugepage"
    huge_mode = re.search(r"\[(\w+)\]", read_text(huge_pages / "enabled"))
    cpus = [cpu for core in cores for cpu in core.cpus]
    return Topology(
        cpu_model=cpu_model(root),
        nodes=nodes,
        limits=read_limits(root, cpus, [node.id for node in nodes]),
        memory_bytes=total,
        available_bytes=available,
        caches=_read_caches(cpu_folder, online),
        huge_pages=huge_mode[1] if huge_mode else None,
        huge_page_bytes=read_number(huge_pages / "hpage_pmd_size") or 0,
        numa_balancing=bool(read_number(root / "proc/sys/kernel/numa_balancing")),
        numa_problem=problem,
    )


def cpu_model(root: Path = Path("/")) -> str:
    match = re.search(r"^model name\s*:\s*(.+)$", read_text(root / "proc/cpuinfo"), re.MULTILINE)
    return match[1] if match else platform.machine()


def _host_memory(root: Path) -> tuple[int, int]:
    counters = read_counters(root / "proc/meminfo")
    if {"MemTotal", "MemAvailable"} <= counters.keys():
        return counters["MemTotal"], counters["MemAvailable"]
    memory = psutil.virtual_memory()
    return memory.total, memory.available


def _portable_cores() -> tuple[Core, ...]:
    """Without sysfs only the counts are known. Nothing is pinned there, so the ids are labels."""
    logical = os.cpu_count() or 1
    physical = min(psutil.cpu_count(logical=False) or logical, logical)
    fast = _fast_core_count() or physical
    return tuple(
        Core(tuple(range(first, logical, physical)), efficient=first >= fast)
        for first in range(physical)
    )


def _fast_core_count() -> int:
    """The cores of macOS's best performance level, or 0 where the system does not say."""
    ask = getattr(ctypes.CDLL(None), "sysctlbyname", None)
    count = ctypes.c_int()
    size = ctypes.c_size_t(ctypes.sizeof(count))
    answer = ctypes.pointer(count), ctypes.pointer(size)
    if ask is None or ask(b"hw.perflevel0.physicalcpu", *answer, None, ctypes.c_size_t(0)):
        return 0
    return count.value


def _read_cores(root: Path, online: tuple[int, ...]) -> tuple[Core, ...]:
    efficient = _efficient_cpus(root, online)
    unseen, cores = set(online), []
    for cpu in online:
        if cpu not in unseen:
            continue
        folder = root / f"sys/devices/system/cpu/cpu{cpu}/topology"
        siblings = unseen.intersection((cpu, *read_ids(folder / "thread_siblings_list")))
        unseen -= siblings
        socket = read_number(folder / "physical_package_id") or 0
        cores.append(Core(tuple(sorted(siblings)), socket, cpu in efficient))
    return tuple(cores)


def _efficient_cpus(root: Path, online: tuple[int, ...]) -> set[int]:
    """Intel lists its efficiency cores; ARM gives each a capacity; AMD only a top frequency."""
    if atoms := read_ids(root / "sys/devices/cpu_atom/cpus"):
        return set(atoms)
    for rating in ("cpu_capacity", "cpufreq/cpuinfo_max_freq"):
        ratings = {
            cpu: value
            for cpu in online
            if (value := read_number(root / f"sys/devices/system/cpu/cpu{cpu}" / rating))
        }
        threshold = _EFFICIENT_BELOW * max(ratings.values(), default=0)
        if slow := {cpu for cpu, value in ratings.items() if value < threshold}:
            return slow
    return set()


def _read_caches(cpu_folder: Path, online: tuple[int, ...]) -> tuple[SharedCache, ...]:
    seen: set[int] = set()
    caches = []
    for cpu in online:
        if cpu in seen:
            continue
        folders = (cpu_folder / f"cpu{cpu}/cache").glob("index*")
        levels = {level: each for each in folders if (level := read_number(each / "level"))}
        if not levels:
            continue
        last = levels[max(levels)]
        size = re.fullmatch(r"(\d+)K", read_text(last / "size"))
        cpus = read_ids(last / "shared_cpu_list") or (cpu,)
        seen.update(cpus)
        caches.append(SharedCache(max(levels), int(size[1]) * 1024 if size else 0, cpus))
    return tuple(caches)


def _read_nodes(root: Path, cores: tuple[Core, ...]) -> tuple[Node, ...]:
    folder = root / "sys/devices/system/node"
    ids = read_ids(folder / "online")
    reserves = _kernel_reserves(root)
    nodes = []
    for node_id in ids:
        own = folder / f"node{node_id}"
        cpus = set(read_ids(own / "cpulist"))
        memory = read_counters(own / "meminfo")
        kinds = ("MemFree", "Active(file)", "Inactive(file)", "SReclaimable")
        available = sum(memory.get(kind, 0) for kind in kinds) - reserves[node_id]
        distances = map(int, read_text(own / "distance").split())
        nodes.append(
            Node(
                id=node_id,
                cores=tuple(core for core in cores if core.cpus[0] in cpus),
                memory_bytes=memory.get("MemTotal", 0),
                available_bytes=max(0, available),
                distances=dict(zip(ids, distances, strict=False)),
                reserved_huge_bytes=_reserved_huge_bytes(own),
            )
        )
    is_complete = any(node.cores for node in nodes) and any(node.memory_bytes for node in nodes)
    return tuple(nodes) if is_complete else ()


def _kernel_reserves(root: Path) -> Counter[int]:
    """Bytes of each node that the kernel keeps free: the high watermarks of its zones."""
    zones = re.findall(
        r"^Node (\d+), zone.*?^ +high +(\d+)$",
        read_text(root / "proc/zoneinfo"),
        re.MULTILINE | re.DOTALL,
    )
    reserves: Counter[int] = Counter()
    for node_id, pages in zones:
        reserves[int(node_id)] += int(pages) * mmap.PAGESIZE
    return reserves


def _reserved_huge_bytes(node_folder: Path) -> int:
    return sum(
        1024 * int(re.sub(r"\D", "", pool.name)) * (read_number(pool / "nr_hugepages") or 0)
        for pool in node_folder.glob("hugepages/hugepages-*kB")
    )
