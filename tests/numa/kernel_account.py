"""Placement as procfs tells it, which shares no code with the proof under test."""

import mmap
import os
import re
from bisect import bisect_left, bisect_right
from collections import Counter
from pathlib import Path


def pages_by_node(spans):
    """Resident bytes by node of every mapping that overlaps one of the (address, size) spans."""
    lines = Path("/proc/self/numa_maps").read_text().splitlines()
    starts = [int(line.split()[0], 16) for line in lines]
    touched = {
        index
        for address, size in spans
        for index in range(bisect_right(starts, address) - 1, bisect_left(starts, address + size))
    }
    totals = Counter()
    for index in touched:
        for node, pages in re.findall(r" N(\d+)=(\d+)", lines[index]):
            totals[int(node)] += int(pages) * mmap.PAGESIZE
    return dict(totals)


def thread_affinities():
    return [
        sorted(os.sched_getaffinity(int(task.name))) for task in Path("/proc/self/task").iterdir()
    ]


def peak_resident_bytes():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
