"""One engine process, seen from outside: its streams, and how it ended."""

import contextlib
import os
import queue
import signal
import subprocess
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import IO

import msgspec

import numadeck
from numadeck.errors import EngineError
from numadeck.protocol.commands import KeepAlive
from numadeck.protocol.events import AnyEvent, Event, Log
from numadeck.protocol.wire import GREETING, GREETING_PREFIX, encode_frame, read_frames

_TAIL_LINES = 20
_LINE_LIMIT = 1 << 14
_RESTART = "Restart the engine and load the model again."
_KEEP_ALIVES = 8  # Within the engine's patience.

# Given the exit status, the last output and whether the engine had started: a cause, if it knows.
Explain = Callable[[int, list[str], bool], EngineError | None]


class Link:
    """Starts a process and calls back, from its own threads, with each event and with its end."""

    def __init__(
        self,
        command_line: Sequence[str],
        on_event: Callable[[Event], None],
        on_end: Callable[[EngineError], None],
        patience_s: float | None = None,
        explain: Explain | None = None,
    ) -> None:
        self._patience_s = patience_s
        self._explain = explain
        self._was_ready = False
        self._is_over = False
        self._on_event = on_event
        self._on_end = on_end
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._tail: deque[str] = deque(maxlen=_TAIL_LINES)
        self._process: subprocess.Popen[bytes] | None = None
        self._started = threading.Event()
        # The kernel ends the engine when the thread that started it ends, so that thread is ours.
        self._thread = _spawn(self._supervise, command_line)
        self._started.wait()

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    def write(self, frame: bytes) -> None:
        """Queue a frame. Never blocks."""
        self._outbox.put(frame)

    def hang_up(self) -> None:
        """Close the engine's input, which asks it to end."""
        self._outbox.put(None)

    def kill(self) -> None:
        """End the engine at once, with any compiler that it started."""
        if self._process and not self._is_over:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def join(self, timeout: float | None = None) -> None:
        self._thread.join(timeout)

    def _supervise(self, command_line: Sequence[str]) -> None:
        pipe = subprocess.PIPE
        try:
            process = subprocess.Popen(
                command_line, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True
            )
        except OSError as error:
            self._started.set()
            cause = f"The engine could not be started: {command_line[0]}: {error.strerror}."
            self._on_end(EngineError(cause, "Check that the program is installed."))
            return
        self._process = process
        self._started.set()
        assert process.stdout is not None
        writer = _spawn(self._write_input, process.stdin)
        logger = _spawn(self._read_log, process.stderr)
        with process.stdout:
            problem = self._read_events(process.stdout)
        self.hang_up()
        if problem is None:
            logger.join(1)  # Lets a dying engine say its last words.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(1)  # ssh closes its streams before it has the engine's status.
        self.kill()
        self._is_over = True
        status = process.wait()
        writer.join()
        if problem is None and self._explain:
            problem = self._explain(status, list(self._tail), self._was_ready)
        self._on_end(problem or _explain_exit(status, list(self._tail)))

    def _read_events(self, stream: IO[bytes]) -> EngineError | None:
        same_version = "Install the same version of numadeck on both sides."
        while not (line := stream.readline(_LINE_LIMIT)).endswith(GREETING):
            if not line:
                return None
            if GREETING_PREFIX in line:
                theirs = line.partition(GREETING_PREFIX)[2].decode(errors="replace").strip()
                cause = f"The engine is numadeck {theirs}, and this is {numadeck.__version__}."
                return EngineError(cause, same_version)
            self._log(line)
        self._was_ready = True
        decoder = msgspec.msgpack.Decoder(AnyEvent)
        try:
            for payload in read_frames(stream):
                self._on_event(decoder.decode(payload))
        except msgspec.DecodeError as error:
            return EngineError(f"The engine sent an unreadable message: {error}.", same_version)
        return None

    def _write_input(self, stream: IO[bytes]) -> None:
        # A broken pipe means that the engine has ended, which `_supervise` reports.
        with contextlib.suppress(OSError), stream:
            for frame in self._frames():
                stream.write(frame)
                stream.flush()

    def _frames(self) -> Iterator[bytes]:
        """What is queued until the hang-up, with keep-alives in the pauses."""
        patience, pause, keep_alive = self._patience_s, None, b""
        if patience:
            pause, keep_alive = patience / _KEEP_ALIVES, encode_frame(KeepAlive(patience))
            yield keep_alive
        while True:
            try:
                frame = self._outbox.get(timeout=pause)
            except queue.Empty:
                frame = keep_alive
            if frame is None:
                return
            yield frame

    def _read_log(self, stream: IO[bytes]) -> None:
        with stream:
            while line := stream.readline(_LINE_LIMIT):
                self._log(line)

    def _log(self, line: bytes) -> None:
        if text := line.decode(errors="replace").rstrip():
            self._tail.append(text)
            self._on_event(Log(text))


def _spawn(target: Callable[..., None], argument: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=(argument,), name="numadeck-link", daemon=True)
    thread.start()
    return thread


def _explain_exit(status: int, tail: list[str]) -> EngineError:
    # A shell in between, as over ssh, reports signal N as status 128 + N.
    number = -status if status < 0 else status - 128
    if number == signal.SIGKILL:
        return EngineError(
            "The engine was killed (SIGKILL), most likely because the system ran out of memory.",
            "Choose a smaller format or context, then restart the engine.",
        )
    if number in (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGILL, signal.SIGFPE):
        return EngineError(
            f"The engine crashed ({signal.Signals(number).name}).",
            f"{_RESTART} If it happens again, report it with the log.",
        )
    if 0 < number < signal.NSIG:
        return EngineError(f"The engine was ended by signal {number}.", _RESTART)
    last_words = f" Its last output was: {tail[-1]}" if tail else ""
    return EngineError(f"The engine ended with status {status}.{last_words}", _RESTART)
