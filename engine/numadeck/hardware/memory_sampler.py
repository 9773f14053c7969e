"""This process's resident bytes on each node, cheap enough for a live chart."""

import re
import time
from collections import Counter
from pathlib import Path

import psutil

from numadeck.hardware.kernel_files import read_text
from numadeck.hardware.machine import Topology

# The most of one CPU that walking page tables may take: usually, and after the resident size has
# changed by a fifth, which a load or an unload does and a decode step does not.
_WALK_SHARE, _HURRIED_WALK_SHARE = 0.005, 0.05
_LARGE_CHANGE = 0.2
# While the resident size holds still, pages only move if the kernel migrates them.
_STEADY_SECONDS = 30.0
_STEADY_BYTES = 1 << 20


def read_numa_maps(root: Path = Path("/")) -> dict[int, int]:
    """Resident bytes by node. The kernel walks every page table to answer."""
    totals: Counter[int] = Counter()
    mappings = re.findall(
        r"((?: N\d+=\d+)+) kernelpagesize_kB=(\d+)$", read_text(root / "proc/self/numa_maps"), re.M
    )
    for counts, page_kilobytes in mappings:
        for node, pages in re.findall(r"N(\d+)=(\d+)", counts):
            totals[int(node)] += int(pages) * int(page_kilobytes) * 1024
    return dict(totals)


class MemorySampler:
    """The total is always the current resident size; its division is that of the latest walk."""

    def __init__(self, topology: Topology, root: Path = Path("/")) -> None:
        self._root = root
        self._nodes = [node.id for node in topology.nodes if node.memory_bytes]
        self._process = psutil.Process()
        self._walked: dict[int, int] = {}
        self._walked_resident = 0
        self._walked_at = -_STEADY_SECONDS
        self._walk_seconds = 0.0

    def sample(self) -> dict[int, int]:
        """Bytes for every node with memory."""
        resident = self._process.memory_info().rss
        if len(self._nodes) > 1:
            self._walk_if_due(resident)
        shares = self._walked or {self._nodes[0]: 1}
        total = sum(shares.values())
        return {node: resident * shares.get(node, 0) // total for node in self._nodes}

    def _walk_if_due(self, resident: int) -> None:
        waited, change = time.monotonic() - self._walked_at, abs(resident - self._walked_resident)
        if change < _STEADY_BYTES and waited < _STEADY_SECONDS:
            return
        share = _HURRIED_WALK_SHARE if change > _LARGE_CHANGE * resident else _WALK_SHARE
        if share * waited < self._walk_seconds:
            return
        started = time.thread_time()
        self._walked, self._walked_resident = read_numa_maps(self._root), resident
        self._walked_at, self._walk_seconds = time.monotonic(), time.thread_time() - started
