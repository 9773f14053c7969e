"""Progress and warnings on standard error, and a Ctrl-C that is prompt in every stage."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from numadeck.cli.exits import INTERRUPTED
from numadeck.monitor import Monitor, Unit

if TYPE_CHECKING:
    from rich.progress import Progress

_OTHER_ENDS = (signal.SIGTERM, signal.SIGHUP)  # A service manager's, and a closed terminal's.
_CANCEL_GRACE_S = 0.2
_QUIET_S = 0.3  # A stage that is over sooner is not worth importing rich for.
_LOG_EVERY_S = 5.0


class TerminalMonitor(Monitor):
    """Draws a bar on a terminal; anywhere else, writes a line now and then."""

    def __init__(self) -> None:
        super().__init__()
        self._lock = threading.RLock()
        self._stage: str | None = None
        self._show_at = 0.0
        self._bar: Progress | None = None
        self.grace_s = _CANCEL_GRACE_S  # How long a cancel waits for the work to end.

    def progress(self, stage: str, done: int, total: int, unit: Unit = "bytes") -> None:
        now = time.monotonic()
        with self._lock:
            if stage != self._stage:
                self.clear()
                self._stage, self._show_at = stage, now + _QUIET_S
                if not sys.stderr.isatty():
                    print(f"{stage}...", file=sys.stderr)
                    self._show_at = now + _LOG_EVERY_S
            if 0 < total <= done:
                self.clear()
            elif now >= self._show_at and sys.stderr.isatty():
                self._bar = self._bar or _start_bar(stage, unit)
                self._bar.update(self._bar.task_ids[0], completed=done, total=total or None)
            elif now >= self._show_at and total:
                print(f"{stage}: {done / total:.0%}", file=sys.stderr)
                self._show_at = now + _LOG_EVERY_S

    def warn(self, message: str) -> None:
        with self._lock:
            self.clear()
            print(f"Warning: {message}", file=sys.stderr)

    def clear(self) -> None:
        """Take the bar off the screen."""
        with self._lock:
            if self._bar:
                self._bar.stop()
                self._bar = None


def run_interruptibly(work: Callable[[TerminalMonitor], None]) -> None:
    """Run `work` on another thread, since a thread inside native code sees no signal."""
    from numadeck.loading.heap import use_one_heap

    use_one_heap()
    monitor, finished = TerminalMonitor(), threading.Event()
    failures: list[BaseException] = []
    status = INTERRUPTED

    def run() -> None:
        try:
            work(monitor)
        except BaseException as error:
            failures.append(error)
        finally:
            finished.set()

    def interrupt(number: int, frame: object) -> None:
        nonlocal status
        status = 128 + number
        raise KeyboardInterrupt

    # One that was ignored at the start, as under nohup, stays ignored.
    ends = [each for each in _OTHER_ENDS if signal.getsignal(each) == signal.SIG_DFL]
    try:
        for number in ends:
            signal.signal(number, interrupt)
        threading.Thread(target=run, daemon=True).start()
        while not finished.wait(0.05):  # The signal may be delivered to any thread.
            pass
    except KeyboardInterrupt:
        try:
            monitor.cancel()
            finished.wait(monitor.grace_s)
            monitor.clear()
            sys.stdout.flush()
            print("\nCancelled.", file=sys.stderr, flush=True)
        finally:
            os._exit(status)  # The work may be in a stage that cannot be interrupted.
    for number in ends:
        signal.signal(number, signal.SIG_DFL)
    monitor.clear()
    if failures:
        raise failures[0]


def _start_bar(stage: str, unit: Unit) -> "Progress":
    from rich import progress
    from rich.console import Console

    amounts = (
        [progress.DownloadColumn(binary_units=True), progress.TransferSpeedColumn()]
        if unit == "bytes"
        else [progress.MofNCompleteColumn()]
    )
    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        *amounts,
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
        refresh_per_second=4,
    )
    bar.add_task(stage)
    bar.start()
    return bar
