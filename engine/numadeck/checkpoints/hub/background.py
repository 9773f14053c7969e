"""Waiting for the hub so that a cancel gets through, even while the link is stalled."""

import queue
import threading
import time
from collections.abc import Callable, Generator
from contextlib import closing
from typing import TypeVar

from numadeck.checkpoints.hub.failures import explain_request, require_online
from numadeck.monitor import Monitor

T = TypeVar("T")
POLL_SECONDS = 0.05
SILENCE_SECONDS = 3.0
_WAITING = "Waiting for the hub"


def in_background(
    request: Callable[[], Generator[T, None, None]], subject: str, monitor: Monitor
) -> Generator[T, None, None]:
    """Run `request` on a thread that touches no file, so that it is safe to abandon."""
    require_online(subject, monitor)
    items: queue.Queue[tuple[T] | Exception | None] = queue.Queue(maxsize=64)
    abandoned = threading.Event()

    def produce() -> None:
        try:
            with closing(request()) as answers:
                for answer in answers:
                    items.put((answer,))
                    if abandoned.is_set():
                        return
            items.put(None)
        except Exception as error:
            items.put(error)

    threading.Thread(target=produce, name="hub request", daemon=True).start()
    try:
        while (item := _next_item(items, monitor)) is not None:
            if isinstance(item, Exception):
                raise explain_request(item, subject) from item
            yield item[0]
    finally:
        abandoned.set()
        while not items.empty():  # Makes room for a producer that waits to hand over.
            items.get_nowait()


def pause(seconds: float, monitor: Monitor) -> None:
    monitor.progress(_WAITING, 0, 0)
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        monitor.check()
        time.sleep(min(left, POLL_SECONDS))


def _next_item(items: queue.Queue[T], monitor: Monitor) -> T:
    notice_at = time.monotonic() + SILENCE_SECONDS
    while True:
        monitor.check()
        try:
            return items.get(timeout=POLL_SECONDS)
        except queue.Empty:
            if time.monotonic() >= notice_at:  # A rate limit can last for minutes.
                monitor.progress(_WAITING, 0, 0)
                notice_at += SILENCE_SECONDS
