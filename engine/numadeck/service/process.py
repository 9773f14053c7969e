"""The engine process: commands on standard input, events on standard output."""

import contextlib
import ctypes
import faulthandler
import os
import signal
import sys
import threading
import time
from typing import IO, NoReturn

import msgspec

from numadeck.errors import NumadeckError, SettingsError
from numadeck.loading.heap import use_one_heap
from numadeck.protocol.commands import AnyCommand, KeepAlive
from numadeck.protocol.events import Event, Failed, Ready
from numadeck.protocol.wire import GREETING, encode_frame, read_frames
from numadeck.service.dispatcher import Dispatcher
from numadeck.service.handlers import handle
from numadeck.service.state import EngineState
from numadeck.service.telemetry import Telemetry

_PR_SET_PDEATHSIG = 1
_CLEAN_UP_S = 0.5


class _Numbered(msgspec.Struct):
    id: int = 0


class _EventStream:
    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._lock = threading.Lock()
        self._write(GREETING)

    def send(self, event: Event) -> None:
        self._write(encode_frame(event))

    def _write(self, data: bytes) -> None:
        # With the client gone, the end of the input is about to stop the process.
        with self._lock, contextlib.suppress(OSError):
            self._stream.write(data)
            self._stream.flush()


def serve() -> NoReturn:
    """Answer commands until standard input ends."""
    _end_with_parent()
    use_one_heap()
    faulthandler.enable()
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    commands, output = claim_streams()
    events = _EventStream(output)
    state = EngineState()
    dispatcher = Dispatcher(lambda job: handle(state, job), events.send)
    telemetry = Telemetry(state, dispatcher, events.send)
    events.send(Ready(os.getpid()))
    threading.Thread(target=telemetry.run, daemon=True).start()
    threading.Thread(target=_listen, args=(commands, dispatcher, events), daemon=True).start()
    dispatcher.work()
    os._exit(0)  # The kernel frees a model faster than the interpreter would.


def claim_streams() -> tuple[IO[bytes], IO[bytes]]:
    """Take the standard streams for messages. From now on any print goes to standard error."""
    commands, events = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    nothing = os.open(os.devnull, os.O_RDONLY)
    os.dup2(nothing, 0)
    os.close(nothing)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    return commands, events


def _end_with_parent() -> None:
    """The end of the input also stops the engine, but only while no library holds the GIL."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)


def _listen(commands: IO[bytes], dispatcher: Dispatcher, events: _EventStream) -> None:
    decoder = msgspec.msgpack.Decoder(AnyCommand)
    patience_s = 0.0
    try:
        for payload in read_frames(commands):
            try:
                command = decoder.decode(payload)
                if isinstance(command, KeepAlive):
                    patience_s = command.patience_s
                else:
                    dispatcher.submit(command)
            except (msgspec.ValidationError, NumadeckError) as error:
                problem = SettingsError(f"The engine cannot use this command: {error}.")
                command_id = msgspec.msgpack.decode(payload, type=_Numbered).id
                events.send(Failed.from_error(problem, command_id))
            # SIGALRM ends the process, whichever thread is stuck writing to a link gone silent.
            signal.setitimer(signal.ITIMER_REAL, patience_s)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 2 * _CLEAN_UP_S)
        dispatcher.stop()
        time.sleep(_CLEAN_UP_S)
        os._exit(0)
