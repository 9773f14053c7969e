"""One request to the model, from its body to its last byte."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from numadeck.http import failures
from numadeck.http.admission import Admission
from numadeck.http.bodies import BODY_BYTES, Body, parse_body
from numadeck.http.call import Call
from numadeck.http.dialects import Json, dialect_of
from numadeck.http.failures import ApiError
from numadeck.http.periods import Periods
from numadeck.http.refusals import COUNTED
from numadeck.http.request_log import RequestLog
from numadeck.http.switchboard import Switchboard
from numadeck.monitor import Monitor
from numadeck.protocol.server_report import ServedRequest, ServerOptions
from numadeck.runtime.models import Models

# It checks its inputs when it is called, and uses the model only once it is iterated.
Answer = Callable[[Call, Any], Iterable[Json]]
_ACCEPTED = b""


@dataclass
class Serving:
    """What all routes share."""

    options: ServerOptions
    switchboard: Switchboard
    admission: Admission
    log: RequestLog = field(default_factory=RequestLog)
    periods: Periods = field(default_factory=Periods)
    exchanges: set["Exchange"] = field(default_factory=set)
    is_stopping: bool = False
    ping_s: float = 10.0  # Clients and proxies give up on a stream that stays silent.

    @property
    def models(self) -> Models:
        return self.switchboard.models

    def stop(self) -> None:
        """Fail every unfinished request. Safe from any thread."""
        self.is_stopping = True
        for exchange in self.exchanges.copy():
            exchange.post(failures.interrupted())


@dataclass
class ModelRoute:
    serving: Serving
    kind: type[Body]
    answer: Answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await Exchange(self, Request(scope, receive)).run(send)


class Exchange:
    """The request's thread posts objects and never waits, so a slow reader holds nobody up."""

    def __init__(self, route: ModelRoute, request: Request) -> None:
        self._route = route
        self._serving = route.serving
        self._request = request
        self._record = ServedRequest(time.time(), request.scope["path"])
        self._dialect = dialect_of(request.scope["path"])
        request.scope[COUNTED] = True
        self._loop = asyncio.get_running_loop()
        self._inbox: asyncio.Queue[bytes | ApiError | None] = asyncio.Queue()
        self._monitor = Monitor()

    async def run(self, send: Send) -> None:
        started = time.perf_counter()
        with contextlib.ExitStack() as finish:
            finish.callback(self._serving.log.add, self._record, started)
            self._serving.exchanges.add(self)
            finish.callback(self._serving.exchanges.discard, self)
            try:
                response = await self._respond(finish)
            except ApiError as error:
                self._note(error)
                response = self._dialect.refusal(error)
            await response(self._request.scope, self._request.receive, send)

    def post(self, item: bytes | ApiError | None) -> None:
        """An encoded object, a failure, or None for the end. Safe from any thread."""
        with contextlib.suppress(RuntimeError):  # The server has stopped, and its loop with it.
            self._loop.call_soon_threadsafe(self._inbox.put_nowait, item)

    async def _respond(self, finish: contextlib.ExitStack) -> Response:
        serving = self._serving
        body = await asyncio.to_thread(parse_body, await self._read_body(), self._route.kind)
        if serving.is_stopping:
            raise failures.interrupted()
        finish.callback(serving.admission.leave, self._monitor)
        finish.callback(asyncio.create_task(self._watch_client()).cancel)
        serving.admission.enter(self._monitor, serving.models.runners, lambda: self._work(body))
        # A stream's headers wait for the check of its prompt, but not for its place in a step.
        if isinstance(first := await self._inbox.get(), ApiError):
            raise first
        if body.streams:
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(self._events(), 200, headers, self._dialect.media_type)
        if isinstance(whole := await self._inbox.get(), ApiError):
            raise whole
        self._record.status = 200
        return Response(whole, media_type="application/json")

    async def _next(self) -> bytes | ApiError | None:
        """No bytes, when it is time for a ping."""
        try:
            async with asyncio.timeout(self._serving.ping_s):
                return await self._inbox.get()
        except TimeoutError:
            return b""

    async def _read_body(self) -> bytes:
        data, stated = bytearray(), int(self._request.headers.get("content-length", 0))
        try:
            if stated <= BODY_BYTES:
                async for chunk in self._request.stream():
                    data += chunk
                    if len(data) > BODY_BYTES:
                        break
        except ClientDisconnect:
            raise _client_left() from None
        if max(stated, len(data)) > BODY_BYTES:
            message = f"The body is larger than the limit of {BODY_BYTES >> 20} MiB."
            raise ApiError(413, "body_too_large", message)
        return bytes(data)

    async def _watch_client(self) -> None:
        while (await self._request.receive())["type"] != "http.disconnect":
            pass
        self.post(_client_left())

    async def _events(self) -> AsyncIterator[bytes]:
        item = await self._next()
        while isinstance(item, bytes):
            yield item or self._dialect.ping
            item = await self._next()
        if item is None:
            self._record.status = 200
            yield self._dialect.end
        else:
            self._note(item)
            yield self._dialect.error_frame(item)

    def _work(self, body: Body) -> None:
        serving = self._serving
        encode = self._dialect.frame if body.streams else msgspec.json.encode
        with contextlib.ExitStack() as leases:
            call = Call(
                body.model,
                serving.switchboard,
                self._record,
                serving.log,
                self._monitor,
                serving.options.separate_reasoning,
                leases,
            )
            try:
                objects = self._route.answer(call, body)
                self.post(_ACCEPTED)
                for item in objects:
                    self.post(encode(item))
                if runner := call.leased:
                    serving.periods.add(runner, self._record)
                self.post(None)
            except Exception as error:
                # Work on a model that is being unloaded can fail in many ways.
                is_gone = call.leased and call.leased not in serving.models.runners
                self.post(failures.interrupted() if is_gone else failures.as_api_error(error))

    def _note(self, error: ApiError) -> None:
        self._record.status, self._record.error = error.status, error.message


def _client_left() -> ApiError:
    return ApiError(failures.CLIENT_LEFT, "client_left", "The client left.")
