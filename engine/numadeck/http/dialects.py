"""How each protocol frames a stream and shapes an error."""

from typing import Any

import msgspec
from starlette.responses import Response

from numadeck.http.failures import ApiError, json_response

Json = dict[str, Any]

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class OpenAi:
    media_type = "text/event-stream"
    ping = b": ping\n\n"
    end = b"data: [DONE]\n\n"

    def frame(self, item: Json) -> bytes:
        return b"data: " + msgspec.json.encode(item) + b"\n\n"

    def error(self, error: ApiError) -> Json:
        kind = _TYPES.get(
            error.status, "server_error" if error.status >= 500 else "invalid_request_error"
        )
        return {
            "error": {
                "message": error.message,
                "type": kind,
                "param": error.param,
                "code": error.code,
            }
        }

    def error_frame(self, error: ApiError) -> bytes:
        return self.frame(self.error(error))

    def refusal(self, error: ApiError) -> Response:
        return json_response(self.error(error), error.status, _HEADERS.get(error.status))


class Responses(OpenAi):
    end = b""

    def frame(self, item: Json) -> bytes:
        return f"event: {item['type']}\n".encode() + super().frame(item)

    def error_frame(self, error: ApiError) -> bytes:
        # The event has the fields themselves, but the official client raises only for "error".
        body = self.error(error)
        return self.frame(body["error"] | body | {"type": "error"})


class Anthropic(Responses):
    ping = b'event: ping\ndata: {"type": "ping"}\n\n'

    def error(self, error: ApiError) -> Json:
        kinds = _TYPES | {404: "not_found_error", 413: "request_too_large"}
        kind = kinds.get(
            error.status, "api_error" if error.status >= 500 else "invalid_request_error"
        )
        # Its clients shorten their conversation when they read these words.
        lead = "prompt is too long: " if error.code == "context_length_exceeded" else ""
        return {"type": "error", "error": {"type": kind, "message": lead + error.message}}

    def error_frame(self, error: ApiError) -> bytes:
        return self.frame(self.error(error))


class Ollama(OpenAi):
    media_type = "application/x-ndjson"
    ping = end = b""

    def frame(self, item: Json) -> bytes:
        return msgspec.json.encode(item) + b"\n"

    def error(self, error: ApiError) -> Json:
        return {"error": error.message}


def dialect_of(path: str) -> OpenAi:
    starts = {"/api/": Ollama, "/v1/messages": Anthropic, "/v1/responses": Responses}
    return next((kind for start, kind in starts.items() if path.startswith(start)), OpenAi)()
