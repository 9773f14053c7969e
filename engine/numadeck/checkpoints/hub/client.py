"""Requests to the hub that can be cancelled even while the link is stalled."""

import os
import queue
import threading
from collections.abc import Callable, Generator
from contextlib import closing
from http import HTTPStatus
from typing import TypeVar

import msgspec

from numadeck.checkpoints.hub.cache import Hash, Listing
from numadeck.errors import CheckpointError
from numadeck.monitor import Monitor

T = TypeVar("T")
POLL_SECONDS = 0.05


class NetworkError(CheckpointError):
    """The hub did not answer, or stopped answering."""


def list_repo(repo: str, revision: str, monitor: Monitor) -> tuple[str, Listing]:
    """The commit that a revision names, and its files."""

    def request() -> Generator[tuple[str, Listing], None, None]:
        from huggingface_hub import HfApi, RepoFile, constants

        api = HfApi(_endpoint())
        info = api.model_info(repo, revision=revision, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT)
        files = {
            file.path: {
                "size": file.size,
                "blob_id": file.blob_id,
                "lfs_sha256": file.lfs.sha256 if file.lfs else None,
            }
            for file in api.list_repo_tree(repo, revision=info.sha, recursive=True)
            if isinstance(file, RepoFile)
        }
        yield msgspec.convert((info.sha, {"files": files}), tuple[Hash, Listing])

    [answer] = _in_background(request, repo, monitor)
    return answer


def stream_range(
    repo: str, commit: str, name: str, start: int, stop: int, monitor: Monitor
) -> Generator[bytes, None, None]:
    """Bytes [start, stop) of a file, as they arrive."""

    def request() -> Generator[bytes, None, None]:
        from huggingface_hub import constants, get_session, hf_hub_url
        from huggingface_hub.utils._headers import build_hf_headers

        asked = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        with get_session().stream(
            "GET",
            hf_hub_url(repo, name, revision=commit, endpoint=_endpoint()),
            headers=build_hf_headers(library_name="numadeck") | asked,
            follow_redirects=True,
            timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
        ) as response:
            response.raise_for_status()
            # A mirror may ignore the range and send the whole file.
            position = start if response.status_code == HTTPStatus.PARTIAL_CONTENT else 0
            for chunk in response.iter_bytes():
                yield chunk[max(0, start - position) : stop - position]
                position += len(chunk)
                if position > stop:
                    return
            if position < stop:
                raise ConnectionError("the answer ended early")

    return _in_background(request, f"{repo}/{name}", monitor)


def _endpoint() -> str | None:
    return os.environ.get("HF_ENDPOINT", "").rstrip("/") or None


def _in_background(
    request: Callable[[], Generator[T, None, None]], subject: str, monitor: Monitor
) -> Generator[T, None, None]:
    """Run `request` on a thread that touches no file, so that it is safe to abandon."""
    if os.environ.get("HF_HUB_OFFLINE", "").lower() in {"1", "on", "true", "yes"}:
        raise NetworkError(
            f"{subject} is not on this machine, and HF_HUB_OFFLINE forbids downloading it.",
            "Unset that variable, or choose a model from the library.",
        )
    items: queue.Queue[tuple[T] | Exception | None] = queue.Queue(maxsize=64)
    abandoned = threading.Event()

    def produce() -> None:
        try:
            with closing(request()) as answers:
                for answer in answers:
                    items.put((answer,))
                    if abandoned.is_set():
                        return
            items.put(None)
        except Exception as error:
            items.put(error)

    threading.Thread(target=produce, name="hub request", daemon=True).start()
    try:
        while True:
            monitor.check()
            try:
                item = items.get(timeout=POLL_SECONDS)
            except queue.Empty:
                continue
            if item is None:
                return
            if isinstance(item, Exception):
                raise _explain(item, subject) from item
            yield item[0]
    finally:
        abandoned.set()
        while not items.empty():  # Makes room for a producer that waits to hand over.
            items.get_nowait()


def _explain(error: Exception, subject: str) -> CheckpointError:
    response = getattr(error, "response", None)
    status = getattr(response, "status_code", None)
    code = response.headers.get("X-Error-Code") if response is not None else None
    if code == "GatedRepo":
        return CheckpointError(
            f"{subject} is gated.", "Accept its terms on its hub page, then run `hf auth login`."
        )
    if code == "RevisionNotFound":
        return CheckpointError(f"{subject} has no such revision.", "Check the address.")
    if status in {401, 403, 404} or type(error).__name__ == "HFValidationError":
        return CheckpointError(
            f"{subject} was not found, on this machine or on the hub.",
            "Check the spelling. For a private model, run `hf auth login`.",
        )
    reason = f"HTTP status {status}" if status else str(error).partition("\n")[0]
    return NetworkError(
        f"{subject} cannot be fetched from the hub ({reason or type(error).__name__}).",
        "Check the network and try again: downloads resume, and cached models work offline.",
    )
