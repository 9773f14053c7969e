"""Who may talk to the server."""

import hmac
import re
from collections.abc import Iterable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from numadeck.http.dialects import dialect_of
from numadeck.http.failures import ApiError
from numadeck.protocol.server_report import ServerOptions

_LOOPBACK = r"localhost|127(\.[0-9]{1,3}){3}|\[::1\]"
_PORT = "(:[0-9]{1,5})?"


def origin_pattern(options: ServerOptions) -> str:
    given = (origin.rstrip("/") for origin in options.allowed_origins)
    return f"(?i:{_either(f'https?://({_LOOPBACK}){_PORT}', given)})"


def _either(usual: str, given: Iterable[str]) -> str:
    return "|".join([usual, *(re.escape(each).replace(r"\*", ".*") for each in given)])


class Guard:
    """On loopback, keeps out web pages: their Origin, or after DNS rebinding their Host, shows."""

    def __init__(self, app: ASGIApp, options: ServerOptions, is_loopback: bool) -> None:
        self._app = app
        self._api_key = options.api_key.encode()
        self._is_loopback = is_loopback
        self._host = re.compile(f"(?i)({_either(_LOOPBACK, options.allowed_hosts)}){_PORT}")
        self._origin = re.compile(origin_pattern(options))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(path := scope["path"], Headers(scope=scope))
        await (dialect_of(path).refusal(refusal) if refusal else self._app)(scope, receive, send)

    def _refusal(self, path: str, headers: Headers) -> ApiError | None:
        if self._is_loopback:
            if not self._host.fullmatch(headers.get("host", "")):
                message = (
                    "This server answers only to a loopback Host, or one given to --allow-host."
                )
                return ApiError(403, "host_not_allowed", message)
            if not all(map(self._origin.fullmatch, headers.getlist("origin"))):
                message = "This server answers only to this machine's pages, and to --allow-origin."
                return ApiError(403, "origin_not_allowed", message)
        if self._api_key and path != "/health":
            scheme, _, bearer = headers.get("authorization", "").partition(" ")
            keys = bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
            if not any(hmac.compare_digest(key.strip().encode(), self._api_key) for key in keys):
                message = "The API key is missing or wrong. Send `Authorization: Bearer KEY`."
                return ApiError(401, "invalid_api_key", message)
        return None
