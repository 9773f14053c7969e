"""What can go wrong with a request, whichever protocol it speaks."""

import logging
from collections.abc import Mapping

import msgspec
from starlette.responses import Response

from numadeck.errors import (
    CancelledError,
    ContextError,
    FitError,
    NumadeckError,
    PromptError,
    SettingsError,
)

CLIENT_LEFT = 499


class ApiError(Exception):
    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.message = message.encode(errors="replace").decode()
        self.param = param


def json_response(
    body: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(msgspec.json.encode(body), status, headers, "application/json")


def invalid(message: str, param: str | None = None) -> ApiError:
    return ApiError(400, "invalid_value", message, param)


def unsupported(param: str) -> ApiError:
    message = f"numadeck does not support {param}, which could change the answer. Leave it out."
    return ApiError(400, "unsupported_parameter", message, param)


def no_model() -> ApiError:
    return ApiError(503, "model_not_loaded", "No model is loaded. Load one, then retry.")


def interrupted() -> ApiError:
    message = "The request was interrupted: the model was unloaded, or the server stopped."
    return ApiError(503, "interrupted", message)


def as_api_error(error: Exception) -> ApiError:
    """A new error without the traceback, which could keep an unloaded model alive."""
    match error:
        case ApiError():
            return ApiError(error.status, error.code, error.message, error.param)
        case CancelledError():
            return interrupted()
        case ContextError():
            # Some clients look for the code, and others for these words.
            message = f"This model's maximum context length is exceeded. {error}"
            return ApiError(400, "context_length_exceeded", message)
        case PromptError() | SettingsError():
            return invalid(str(error), error.setting)
        case FitError() | MemoryError():
            return ApiError(503, "out_of_memory", str(error) or "The engine ran out of memory.")
        case NumadeckError():
            return ApiError(500, "engine_error", str(error))
    logging.getLogger("numadeck").error("A served request failed.", exc_info=error)
    return ApiError(500, "internal_error", "Something unexpected went wrong; the log has details.")
