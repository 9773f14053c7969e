"""The caller's side of the scheduler: submits requests, and waits for what they deliver."""

from collections.abc import Callable, Generator, Iterable
from itertools import islice
from queue import Empty, SimpleQueue

from numadeck.monitor import Monitor
from numadeck.runtime.batcher import Batcher
from numadeck.runtime.requests import Delivery, Item, Notice, Paused, PromptProgress, Request
from numadeck.runtime.scheduler import POLL_S, Scheduler

_AHEAD = 3  # Requests of one call that exist at a time, for each seat.


def collect(
    scheduler: Scheduler,
    find_batcher: Callable[[], Batcher],
    requests: Iterable[Request[Item]],
    monitor: Monitor,
) -> Generator[tuple[int, Item], None, None]:
    """Each delivery, with its request's index. Work starts at the first and ends with the loop.

    `find_batcher` raises once the model is closed. The monitor is only used on this thread.
    """
    batcher, coming = find_batcher(), enumerate(requests)
    most = _AHEAD * batcher.backend.plan.cache.parallel
    inbox: SimpleQueue[tuple[Request[Item], Notice[Item]]] = SimpleQueue()
    unfinished: dict[Request[Item], int] = {}
    try:
        monitor.check()
        while True:
            if added := {each: at for at, each in islice(coming, most - len(unfinished))}:
                unfinished |= added
                for request in added:
                    request.inbox, request.caller = inbox, monitor
                    if request.is_done:
                        request.deliver()
                scheduler.submit(batcher, [each for each in added if not each.is_done])
            if not unfinished:
                return
            monitor.check()
            find_batcher()
            try:
                request, notice = inbox.get(timeout=POLL_S)
            except Empty:
                continue
            match notice:
                case Delivery(item, is_last):
                    request.note_taken()
                    yield unfinished.pop(request) if is_last else unfinished[request], item
                case PromptProgress(done, total):
                    monitor.progress("Reading the prompt", done, total, "tokens")
                case Paused():
                    scheduler.submit(batcher, [request])
                case _:
                    raise notice
    finally:
        if unfinished:
            scheduler.abandon(batcher, list(unfinished))
