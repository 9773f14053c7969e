"""A trace in Chrome's format, which Perfetto and chrome://tracing open."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from numadeck.protocol.trace_report import Stretch, TraceReport
from numadeck.storage import write_atomically

_DEVICES = 1 << 16  # A process beyond those of any node.


def export_trace(report: TraceReport, path: Path) -> None:
    """Each node is a process, and each worker a thread."""
    events = list(_thread(1, "Host", 1, "scheduler", report.host))
    for at, lane in enumerate(report.lanes):
        process = (_DEVICES, "Devices") if lane.is_device else (2 + lane.node, f"Node {lane.node}")
        events += _thread(*process, 2 + at, lane.name, report.stretches(lane))
    about = {"model": report.model, "depth": report.depth}
    write_atomically(path, msgspec.json.encode({"traceEvents": events, "otherData": about}))


def _thread(
    pid: int, process: str, tid: int, thread: str, stretches: Iterable[Stretch]
) -> Iterator[dict[str, object]]:
    where = {"pid": pid, "tid": tid}
    yield {"ph": "M", "name": "process_name", **where, "args": {"name": process}}
    yield {"ph": "M", "name": "thread_name", **where, "args": {"name": thread}}
    for name, part, start, end in stretches:
        times = {"ts": start / 1e3, "dur": (end - start) / 1e3}
        yield {"ph": "X", "name": name, "cat": part, **where, **times}
