"""Affinity, cpusets, and the CPU and memory limits of cgroup v1 and v2."""

import ctypes
import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path, PurePosixPath

from numadeck.hardware.kernel_files import (
    parse_ids,
    read_counters,
    read_ids,
    read_number,
    read_text,
)
from numadeck.hardware.machine import Limits

_UNLIMITED = 1 << 60  # cgroup v1 spells "no limit" as a number near 2^63.


def read_limits(root: Path, cpus: Iterable[int], nodes: Iterable[int]) -> Limits:
    """The limits on this process, given the machine's online CPUs and its nodes."""
    memory_version, memory_groups = _groups(root, "memory")
    rooms = [room for group in memory_groups if (room := _memory_room(group))]
    quotas = [quota for group in _groups(root, "cpu")[1] if (quota := _quota(group))]
    return Limits(
        cpus=_narrow(cpus, _cpuset(root), _starting_affinity(root)),
        memory_nodes=_narrow(nodes, _status_ids(root, "Mems_allowed_list")),
        cpu_quota=min(quotas, default=None),
        memory_limit_bytes=min((limit for limit, _ in rooms), default=None),
        memory_headroom_bytes=min((headroom for _, headroom in rooms), default=None),
        cgroup_version=memory_version,
    )


def _narrow(ids: Iterable[int], *masks: tuple[int, ...]) -> tuple[int, ...]:
    """Apply each mask that leaves something; an unreadable one is empty."""
    kept = set(ids)
    for mask in masks:
        kept = kept.intersection(mask) or kept
    return tuple(sorted(kept))


def _status_ids(root: Path, key: str) -> tuple[int, ...]:
    match = re.search(rf"^{key}:(.*)$", read_text(root / "proc/self/status"), re.MULTILINE)
    return parse_ids(match[1]) if match else ()


@cache
def _starting_affinity(root: Path) -> tuple[int, ...]:
    """Read once: `taskset` counts, but a library that later pins the main thread does not."""
    own = _status_ids(root, "Cpus_allowed_list")
    return own + _openmp_places() if own and root == Path("/") else own


def _openmp_places() -> tuple[int, ...]:
    """Under OMP_PROC_BIND, loading torch pins the main thread; its places are the mask it found."""
    process = ctypes.CDLL(None)
    if not hasattr(process, "omp_get_place_proc_ids"):
        return ()
    cpus: list[int] = []
    for place in range(process.omp_get_num_places()):
        ids = (ctypes.c_int * process.omp_get_place_num_procs(place))()
        process.omp_get_place_proc_ids(place, ids)
        cpus += ids
    return tuple(cpus)


def _cpuset(root: Path) -> tuple[int, ...]:
    version, groups = _groups(root, "cpuset")
    name = "cpuset.effective_cpus" if version == 1 else "cpuset.cpus.effective"
    return next((cpus for group in groups if (cpus := read_ids(group / name))), ())


def _groups(root: Path, controller: str) -> tuple[int | None, list[Path]]:
    """The cgroup version, and the folders of this process's group and its visible ancestors."""
    memberships = re.findall(r"^\d+:([^:]*):(.*)$", read_text(root / "proc/self/cgroup"), re.M)
    legacy = [path for names, path in memberships if controller in names.split(",")]
    unified = [path for names, path in memberships if not names]
    if not legacy and not unified:
        return None, []
    own = PurePosixPath((legacy or unified)[0])
    subtrees: dict[Path, str] = {}  # By mount point, where a later mount hides an earlier one.
    for line in read_text(root / "proc/self/mountinfo").splitlines():
        mount, _, filesystem = (part.split() for part in line.partition(" - "))
        if filesystem[:1] != ["cgroup" if legacy else "cgroup2"]:
            continue
        if not legacy or controller in filesystem[-1].split(","):
            subtrees[root / _unescape(mount[4]).lstrip("/")] = _unescape(mount[3])
    if not subtrees:
        return None, []
    # Other trees may be mounted beside ours, such as the host's in a container.
    ours = [point for point, subtree in subtrees.items() if own.is_relative_to(subtree)]
    point = (ours or list(subtrees))[-1]
    # A container may see only its own group, under a name that says otherwise.
    inside = own.relative_to(subtrees[point]) if ours else PurePosixPath()
    return 1 if legacy else 2, [point / part for part in (inside, *inside.parents)]


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def _quota(group: Path) -> float | None:
    words = read_text(group / "cpu.max").split() or [
        read_text(group / "cpu.cfs_quota_us"),
        read_text(group / "cpu.cfs_period_us"),
    ]
    if len(words) == 2 and all(word.isdecimal() and int(word) for word in words):
        return int(words[0]) / int(words[1])
    return None


def _memory_room(group: Path) -> tuple[int, int] | None:
    """One group's limit and headroom. Past `memory.high` a process crawls, so that counts too."""
    stat = read_counters(group / "memory.stat")
    names = ("memory.max", "memory.high", "memory.limit_in_bytes")
    limits = [*(read_number(group / name) for name in names), stat.get("hierarchical_memory_limit")]
    limit = min((value for value in limits if value is not None), default=_UNLIMITED)
    if limit >= _UNLIMITED:
        return None
    used = read_number(group / "memory.current") or read_number(group / "memory.usage_in_bytes")
    reclaimable = sum(
        stat.get(f"total_{name}", stat.get(name, 0))
        for name in ("active_file", "inactive_file", "slab_reclaimable")
    )
    return limit, max(0, limit - max(0, (used or 0) - reclaimable))


_starting_affinity(Path("/"))
