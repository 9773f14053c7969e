"""Counts the requests that are turned away before they reach the model."""

import time
from collections.abc import Collection
from http import HTTPStatus
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from numadeck.http.request_log import RequestLog
from numadeck.protocol.server_report import ServedRequest

_REFUSALS = (401, 403, 404, 405)
COUNTED = "numadeck.counted"  # In the scope of a request that a route counts itself.


class CountRefusals:
    def __init__(self, app: ASGIApp, log: RequestLog, routes: Collection[str]) -> None:
        self._app = app
        self._log = log
        self._routes = routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        arrived, started = time.time(), time.perf_counter()

        async def count(message: Message) -> None:
            if (status := message.get("status")) in _REFUSALS and COUNTED not in scope:
                route = quote(scope["path"][:200], errors="replace")
                record = ServedRequest(arrived, route, status, error=HTTPStatus(status).phrase)
                # Clients choose the path, and each label would stay in the metrics for good.
                self._log.add(record, started, route if route in self._routes else "other")
            await send(message)

        await self._app(scope, receive, count)
