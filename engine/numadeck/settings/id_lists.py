"""Reads and spells lists of nodes and CPUs."""

import numbers
import re
from collections.abc import Iterable

from numadeck.settings.readers import Reader, Unreadable, whole

# Far above anything real, so that a slip of the finger is refused instead of allocated.
MAX_CPUS = 8192
MAX_SHARDS = 1024


def format_cpus(cpus: Iterable[Iterable[int]]) -> str:
    """CPU lists as `CpuLists` reads them: "0-3,8;4-7"."""
    return ";".join(map(format_ranges, cpus))


class NodeIds(Reader):
    wanted = "node ids such as 0, 0,1 or 0-3"

    def read(self, value: object) -> tuple[int, ...]:
        return _ids(value, MAX_SHARDS)

    def spell(self, value: tuple[int, ...]) -> str:
        return ",".join(map(str, value))


class CpuLists(Reader):
    wanted = "a CPU list for each node, such as 0-3,8;4-7"

    def read(self, value: object) -> tuple[tuple[int, ...], ...]:
        groups: list[object] = [value]
        if isinstance(value, str):
            groups = list(re.split(r"[;/]", value.strip(" ;")))
        elif isinstance(value, Iterable):
            items = list(value)
            groups = items if all(isinstance(item, Iterable) for item in items) else [items]
        cpus = tuple(_ids(group, MAX_CPUS) for group in groups)
        if not all(cpus):
            raise Unreadable
        return cpus

    def spell(self, value: tuple[tuple[int, ...], ...]) -> str:
        return format_cpus(value)


def _ids(value: object, most: int) -> tuple[int, ...]:
    """Reads 3, [0, 1] or "0-3,8", keeping the order and any repeats."""
    if isinstance(value, str | numbers.Number) or not isinstance(value, Iterable):
        text = re.sub(r"\s*-\s*", "-", str(value)).strip(" ,[]()")
        items: Iterable[object] = re.split(r"\s*,\s*|\s+", text)
    else:
        items = value
    ids: list[int] = []
    for item in items:
        first, dash, last = str(item).partition("-")
        start = whole(first, 0, MAX_CPUS - 1)
        ids += range(start, whole(last if dash else first, start, MAX_CPUS - 1) + 1)
        if len(ids) > most:
            raise Unreadable
    return tuple(ids)


def format_ranges(ids: Iterable[int]) -> str:
    """As "0-3,8", keeping the order and any repeats."""
    runs: list[list[int]] = []
    for number in ids:
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)
