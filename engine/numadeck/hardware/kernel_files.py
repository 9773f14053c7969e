"""Reading the small text files of sysfs, procfs and cgroupfs, any of which may be absent."""

import re
from collections.abc import Iterable
from pathlib import Path

from numadeck.settings.id_lists import format_ranges

_COUNTER = re.compile(r"([\w()]+):?[ \t]+(\d+)( kB)?$", re.MULTILINE)


def read_text(path: Path) -> str:
    """The stripped text, or "" when the file cannot be read."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def read_number(path: Path) -> int | None:
    text = read_text(path)
    return int(text) if text.isdecimal() else None


def read_counters(path: Path) -> dict[str, int]:
    """The `name value` lines of a file such as meminfo, with kB turned into bytes."""
    return {
        name: int(value) * (1024 if unit else 1)
        for name, value, unit in _COUNTER.findall(read_text(path))
    }


def read_ids(path: Path) -> tuple[int, ...]:
    return parse_ids(read_text(path))


def parse_ids(text: str) -> tuple[int, ...]:
    """Expand the kernel's list syntax, as in "0-3,8"."""
    return tuple(
        number
        for first, last in re.findall(r"(\d+)(?:-(\d+))?", text)
        for number in range(int(first), int(last or first) + 1)
    )


def format_ids(ids: Iterable[int]) -> str:
    """The inverse of `parse_ids`."""
    return format_ranges(sorted(set(ids)))
