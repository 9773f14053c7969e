"""The cause and remedy of each way in which a download fails."""

import errno
import json
import os
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from numadeck.errors import CheckpointError
from numadeck.monitor import Monitor

if TYPE_CHECKING:
    from huggingface_hub.errors import HfHubHTTPError

MAKE_ROOM = "Make room there, or point HF_HUB_CACHE at another disk."
_RECONNECT = "Check the network and try again: downloads resume, and cached models work offline."
_LOG_IN_AGAIN = "Run `hf auth login --force`, or correct HF_TOKEN if it is set."


class NetworkError(CheckpointError):
    """The hub did not answer, or stopped answering."""


class ForeignAnswerError(Exception):
    """What answered does not speak the hub's protocol."""


def is_offline() -> bool:
    return os.environ.get("HF_HUB_OFFLINE", "").lower() in {"1", "on", "true", "yes"}


def require_online(subject: str, monitor: Monitor) -> None:
    if not monitor.may_download:
        raise NetworkError(
            f"{subject} is not on this machine, and a request never starts a download.",
            "Load it once from the window or the command line.",
        )
    if is_offline():
        raise _offline(subject, "HF_HUB_OFFLINE")


def gated(subject: str) -> CheckpointError:
    return CheckpointError(
        f"{subject} is gated.", "Accept its terms on its hub page, then run `hf auth login`."
    )


def explain_request(error: Exception, subject: str) -> CheckpointError:
    if isinstance(error, CheckpointError):
        return CheckpointError(error.cause, error.remedy)
    from huggingface_hub import __version__, errors
    from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

    reason = str(error).partition("\n")[0] or type(error).__name__
    match error:
        case errors.OfflineModeIsEnabled():
            return _offline(subject, "HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE")
        case errors.HFValidationError():
            return _not_found(subject)
        case errors.HfHubHTTPError():
            return _explain_refusal(error, subject)
        # Their text would show the token.
        case httpx.LocalProtocolError() | UnicodeEncodeError() if "Bearer " in repr(error):
            return CheckpointError(
                f"{subject} cannot be fetched: your token has characters that no token has.",
                _LOG_IN_AGAIN,
            )
        case (
            ForeignAnswerError()
            | json.JSONDecodeError()
            | msgspec.ValidationError()
            | httpx.InvalidURL()
            | httpx.UnsupportedProtocol()
            | httpx.TooManyRedirects()
        ):
            return CheckpointError(
                f"{subject} cannot be fetched: what answered is not the hub ({reason}).",
                "Check HF_ENDPOINT and any proxy, and whether this network wants a sign-in.",
            )
        case httpx.RequestError() | ConnectionError():
            return NetworkError(f"{subject} cannot be fetched from the hub ({reason}).", _RECONNECT)
    return CheckpointError(
        f"huggingface_hub {__version__} failed on {subject} ({type(error).__name__}: {reason}).",
        "Try another release of that package, or fetch the model with `hf download`.",
    )


def explain_saving(error: OSError, subject: str, cache: Path) -> CheckpointError:
    remedy = "Point HF_HUB_CACHE at a folder that you can write to."
    if error.errno in {errno.ENOSPC, errno.EDQUOT}:
        remedy = MAKE_ROOM
    elif error.errno == errno.EFBIG:
        remedy = "Point HF_HUB_CACHE at a file system that takes larger files, or lift `ulimit -f`."
    cause = f"{subject} cannot be saved in {cache}: {error.strerror or error}."
    return CheckpointError(cause, remedy)


def _explain_refusal(error: "HfHubHTTPError", subject: str) -> CheckpointError:
    from huggingface_hub import errors

    status = error.response.status_code
    said = error.response.headers.get("X-Error-Message", "").rstrip(".")
    if isinstance(error, errors.GatedRepoError):
        return gated(subject)
    if isinstance(error, errors.RevisionNotFoundError):
        return CheckpointError(
            f"{subject} has no such revision.",
            "Check the address. If the hub has dropped the cached commit, run `hf download`.",
        )
    if status == HTTPStatus.UNAUTHORIZED and "credentials" in said:
        return CheckpointError(f"The hub refused your token for {subject}.", _LOG_IN_AGAIN)
    if isinstance(error, errors.RepositoryNotFoundError) or status in {401, 404}:
        return _not_found(subject)
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        return CheckpointError(
            f"{subject} cannot be fetched for now: the hub limits requests (HTTP status 429).",
            "Try again in a few minutes: downloads resume. `hf auth login` raises the limit.",
        )
    answer = f"HTTP status {status}: {said}" if said else f"HTTP status {status}"
    if status >= HTTPStatus.INTERNAL_SERVER_ERROR or status == HTTPStatus.REQUEST_TIMEOUT:
        return CheckpointError(
            f"The hub failed to send {subject} ({answer}).", "Try again later: downloads resume."
        )
    return CheckpointError(
        f"The hub refused {subject} ({answer}).",
        "See the model's hub page, and what your account and token are allowed.",
    )


def _not_found(subject: str) -> CheckpointError:
    return CheckpointError(
        f"{subject} was not found, on this machine or on the hub.",
        "Check the spelling. For a private model, run `hf auth login`.",
    )


def _offline(subject: str, variable: str) -> CheckpointError:
    return CheckpointError(
        f"{subject} is not on this machine, and {variable} forbids downloading it.",
        "Unset that variable, or choose a model from the library.",
    )
