"""Who may talk to the server."""

import hmac
import re

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from numadeck.http.failures import ApiError

_LOOPBACK_HOST = r"(?i:localhost|127(\.[0-9]{1,3}){3}|\[::1\])(:[0-9]{1,5})?"
LOOPBACK_ORIGIN = rf"https?://{_LOOPBACK_HOST}"


class Guard:
    """On loopback, keeps out web pages: their Origin, or after DNS rebinding their Host, shows."""

    def __init__(self, app: ASGIApp, api_key: str, is_loopback: bool) -> None:
        self._app = app
        self._api_key = api_key.encode()
        self._is_loopback = is_loopback

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope["path"], Headers(scope=scope))
        await (refusal.response() if refusal else self._app)(scope, receive, send)

    def _refusal(self, path: str, headers: Headers) -> ApiError | None:
        if self._is_loopback:
            if not re.fullmatch(_LOOPBACK_HOST, headers.get("host", "")):
                message = "This server answers only to localhost or a loopback address as Host."
                return ApiError(403, "host_not_allowed", message)
            if not all(re.fullmatch(LOOPBACK_ORIGIN, each) for each in headers.getlist("origin")):
                message = "This server answers only to pages that come from this machine."
                return ApiError(403, "origin_not_allowed", message)
        if self._api_key and path != "/health":
            scheme, _, key = headers.get("authorization", "").partition(" ")
            is_right = hmac.compare_digest(key.strip().encode(), self._api_key)
            if scheme.lower() != "bearer" or not is_right:
                message = "The API key is missing or wrong. Send `Authorization: Bearer KEY`."
                return ApiError(401, "invalid_api_key", message)
        return None
