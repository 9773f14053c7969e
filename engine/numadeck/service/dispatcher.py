"""Runs commands: work in order on one thread, queries beside it, and cancels at once."""

import queue
import threading
import traceback
from collections.abc import Callable

from numadeck.errors import CancelledError, EngineError, FitError, NumadeckError
from numadeck.protocol.commands import Cancel, Command, Plan, Query
from numadeck.protocol.events import Event, Failed, Result
from numadeck.service.job import Job


class Dispatcher:
    def __init__(self, handle: Callable[[Job], Result], send: Callable[[Event], None]) -> None:
        self._handle = handle
        self._send = send
        self._lock = threading.Lock()
        self._jobs: dict[int, Job] = {}
        self._work: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._working: Job | None = None

    @property
    def jobs(self) -> list[Job]:
        """The commands that have no result yet."""
        with self._lock:
            return list(self._jobs.values())

    def submit(self, command: Command) -> None:
        """Never waits for work."""
        if isinstance(command, Cancel):
            self._cancel(command.target)
            return
        if isinstance(command, Plan):
            for older in self.jobs:
                if isinstance(older.command, Plan):
                    self._cancel(older.command.id)
        job = Job(command, self._send)
        with self._lock:
            self._jobs[command.id] = job
        if isinstance(command, Query):
            # A thread each, because one query may be waiting for the network.
            threading.Thread(target=self._run, args=(job,), daemon=True).start()
        else:
            self._work.put(job)

    def work(self) -> None:
        """Run work on this thread until `stop`."""
        while job := self._work.get():
            with self._lock:
                self._working = job
            self._run(job)

    def stop(self) -> None:
        for job in self.jobs:
            job.cancel()
        self._work.put(None)

    def _cancel(self, command_id: int) -> None:
        with self._lock:
            if (job := self._jobs.get(command_id)) is None:
                return
            job.cancel()
            # Running work answers for itself, once it has really stopped.
            if job is self._working:
                return
        self._finish(job, Failed.from_error(CancelledError()))

    def _run(self, job: Job) -> None:
        try:
            job.check()
            self._finish(job, self._handle(job))
            return
        except NumadeckError as error:
            failure = Failed.from_error(error)
        except MemoryError:
            remedy = "Choose a smaller format, context or batch."
            failure = Failed.from_error(FitError("The engine ran out of memory.", remedy))
        except Exception as error:
            traceback.print_exc()
            cause = f"Something unexpected went wrong: {error!r}."
            failure = Failed.from_error(EngineError(cause, "Please report it with the log."))
        # Sent only now, when the traceback no longer keeps the failed work's memory alive.
        self._finish(job, failure)

    def _finish(self, job: Job, result: Result) -> None:
        job.finish(result)
        with self._lock:
            self._jobs.pop(job.command.id, None)
