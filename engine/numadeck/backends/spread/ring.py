"""Each machine sends tensors to the next, through torch.distributed's gloo."""

import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from queue import SimpleQueue
from typing import Any

import torch

from numadeck.arrays import Floats
from numadeck.backends.spread.directory import Directory
from numadeck.backends.spread.passage import Arrival, RingError

# torch's stubs leave out most of these two.
_Gloo: Any = vars(torch.distributed)["ProcessGroupGloo"]
_Meeting: Any = vars(torch.distributed)["Store"]

_CONNECTING = timedelta(seconds=6)
_FOREVER = timedelta(days=3650)  # Stalls are found through ssh, which can name their machine.
_MOST_NOTE_BYTES = 1 << 28
_SIZES, _NOTE, _ROWS, _NOTHING = range(4)  # Tags.


class _Store(_Meeting):  # type: ignore[misc]
    """In place of torch's TCPStore, which would listen on every interface."""

    def __init__(self, announce: Callable[[str, bytes], None], find: Callable[[str], bytes]):
        super().__init__()
        self._announce, self._find = announce, find

    def set(self, key: str, value: bytes) -> None:
        self._announce(key, value)

    def get(self, key: str) -> bytes:
        return self._find(key)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self._find(key)


class Ring:
    """It listens on `address` alone. A thread takes in whatever comes, so no sender waits long."""

    def __init__(
        self,
        rank: int,
        size: int,
        address: str,
        most_values: int,
        directory: Directory,
        announce: Callable[[str, bytes], None],
        check: Callable[[], None],
    ) -> None:
        def tell(key: str, value: bytes) -> None:
            directory.add(key, value)
            announce(key, value)

        self.arrivals: SimpleQueue[Arrival | RingError] = SimpleQueue()
        self.received = self.sent = 0
        self._before, self._after = (rank - 1) % size, (rank + 1) % size
        self._most_values = most_values
        self._store = _Store(tell, lambda key: directory.find(key, size, check))
        self._receiver = threading.Thread(target=self._receive, name="numadeck-ring", daemon=True)
        with _explained(), _starting_patient_threads():
            options = _Gloo._Options()
            options._devices = [_Gloo.create_device(hostname=address, lazy_init=False)]
            options._timeout, options._threads = _CONNECTING, 1
            self._group = _Gloo(self._store, rank, size, options)
            self._receiver.start()

    def send(self, note: bytes, rows: Floats) -> None:
        self.sent += 1
        tensors = (
            torch.tensor([len(note), rows.size]),
            torch.frombuffer(bytearray(note), dtype=torch.uint8),
            torch.from_numpy(rows).view(-1),
        )
        with _explained():
            group = self._open()
            sends = [
                group.send([each], self._after, tag)
                for tag, each in enumerate(tensors)
                if each.numel()
            ]
            for work in sends:
                work.wait(_FOREVER)

    def close(self) -> None:
        """Any thread may. gloo has no abort, but one wait that runs out ends all the others."""
        group, self._group = self._group, None
        if group:
            with suppress(RuntimeError):
                group.recv([torch.empty(1)], self._before, _NOTHING).wait(timedelta(milliseconds=1))
        self._receiver.join()

    def _open(self) -> Any:
        if (group := self._group) is None:
            raise RingError("the link is closed")
        return group

    def _receive(self) -> None:
        try:
            while True:
                with _explained():
                    arrival = self._take(self._open())
                self.received += 1
                self.arrivals.put(arrival)
        except RingError as error:
            self.arrivals.put(RingError(str(error)))  # Without the frames that hold the group.

    def _take(self, group: Any) -> Arrival:
        sizes = torch.zeros(2, dtype=torch.int64)
        group.recv([sizes], self._before, _SIZES).wait(_FOREVER)
        length, values = sizes.tolist()
        if not (0 < length <= _MOST_NOTE_BYTES and 0 <= values <= self._most_values):
            raise RingError("a message has an impossible size")
        note, rows = (
            torch.empty(length, dtype=torch.uint8),
            torch.empty(values, dtype=torch.float32),
        )
        wanted = (_NOTE, note), (_ROWS, rows)
        for work in [group.recv([each], self._before, tag) for tag, each in wanted if each.numel()]:
            work.wait(_FOREVER)
        return Arrival(note.numpy().tobytes(), rows.numpy(), time.perf_counter_ns())


@contextmanager
def _starting_patient_threads() -> Iterator[None]:
    """They do not take a CPU from others as they wake.

    gloo's thread spins while a sender holds its lock, for a whole time slice if it displaced that.
    """
    is_usual = sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER
    if is_usual:
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        yield
    finally:
        if is_usual:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # gloo begins with a line of its source, and ends with general advice.
        words = re.sub(r"\[[^\]]*\.cc?:\d+\]\s*", "", str(error))
        raise RingError(words.partition("\n")[0].partition(". ")[0].rstrip(".")[:300]) from None
