"""Listings and byte ranges from the hub. Its client is imported late, because that is slow.

`huggingface_hub.utils` computes its `__all__`, so mypy cannot see that these names are in it.
"""

import os
import re
from collections.abc import Generator, Mapping
from contextlib import closing
from functools import partial
from http import HTTPStatus
from typing import TYPE_CHECKING, Annotated, Literal
from urllib.parse import quote

import msgspec

from numadeck import __version__
from numadeck.checkpoints.hub.background import in_background, pause
from numadeck.checkpoints.hub.cache import Hash, Listing
from numadeck.checkpoints.hub.failures import ForeignAnswerError, NetworkError, gated, is_offline
from numadeck.checkpoints.library_entry import LibraryEntry
from numadeck.checkpoints.text.options import as_list
from numadeck.errors import CheckpointError, SettingsError
from numadeck.limits import MIB
from numadeck.monitor import Monitor

if TYPE_CHECKING:
    from huggingface_hub import RepoFile

RANGE_BYTES = 256 * MIB  # The hub's CDN refuses to send a huge file in one answer.
RETRIES = 5
RETRY_SECONDS = 1.0
SEARCH_RESULTS = 12
_LONGEST_SEARCH = 200


class _Revision(msgspec.Struct):
    sha: Hash


class _Found(msgspec.Struct):
    id: Annotated[str, msgspec.Meta(pattern=r"^\w[\w.-]*(/[\w.-]+)?$")]  # Never a path.
    config: dict[str, object] | None = None
    gguf: dict[str, object] | None = None


def list_repo(
    repo: str, revision: str, monitor: Monitor, *, patient: bool = True
) -> tuple[str, Listing]:
    """The commit that a revision names, and its files. Only the patient wait for a failing hub."""

    def request() -> Generator[tuple[str, Listing], None, None]:
        from huggingface_hub.errors import HfHubHTTPError

        commit = _resolve(repo, revision, RETRIES if patient else 0)
        try:
            found = _files_at(repo, commit)
        except HfHubHTTPError as error:
            if error.response.status_code != HTTPStatus.NOT_FOUND or revision == commit:
                raise
            # A mirror may name a commit that it cannot list, and serve the files of another.
            commit = _served_commit(repo, revision)
            found = _files_at(repo, commit)
        files = {
            file.path: {
                "size": file.size,
                "blob_id": file.blob_id,
                "lfs_sha256": _lfs_sha256(repo, commit, file),
            }
            for file in found
        }
        yield commit, msgspec.convert({"files": files}, Listing)

    [answer] = in_background(request, repo, monitor)
    return answer


def search_repos(text: str, monitor: Monitor) -> list[LibraryEntry]:
    """The most downloaded models whose names match."""

    def request() -> Generator[LibraryEntry, None, None]:
        # `HfApi.list_models` asks the same, but tries for 23 s on a machine without a network.
        query = {"search": text, "sort": "downloads", "limit": SEARCH_RESULTS}
        answer = _ask("models", 0, query | {"expand": ["config", "gguf"]})
        for found in msgspec.convert(answer, list[_Found])[:SEARCH_RESULTS]:
            config, gguf = found.config or {}, found.gguf or {}
            names = gguf.get("architecture"), *as_list(config.get("architectures"))
            name, kind = str(next(filter(None, names), "")), str(config.get("model_type", ""))
            stored: Literal["gguf", "safetensors"] = "gguf" if gguf else "safetensors"
            yield LibraryEntry(found.id, found.id, "hub search", stored, name, 0, True, kind)

    if not 0 < len(text := text.strip()) <= _LONGEST_SEARCH:
        raise SettingsError(f"A search takes from 1 to {_LONGEST_SEARCH} characters of a name.")
    if is_offline():
        raise CheckpointError(
            "The hub cannot be searched, because HF_HUB_OFFLINE keeps this machine offline.",
            "Unset that variable, or choose a model from the library.",
        )
    try:
        return list(in_background(request, f"The search for {text!r}", monitor))
    except NetworkError as error:
        cause = "The hub cannot be reached, so this machine may be offline."
        raise CheckpointError(cause, "The library's models work without it.") from error


def stream_range(
    repo: str, commit: str, name: str, start: int, stop: int, monitor: Monitor
) -> Generator[bytes, None, None]:
    """Bytes [start, stop) of a file, as they arrive. A link that drops is taken up again."""
    failures = 0
    while start < stop:
        request = partial(_request_range, repo, commit, name, start, stop)
        try:
            with closing(in_background(request, f"{repo}/{name}", monitor)) as chunks:
                for chunk in filter(None, chunks):
                    start, failures = start + len(chunk), 0
                    yield chunk
        except NetworkError:
            failures += 1
            if failures > RETRIES:
                raise
            if failures > 1:
                pause(RETRY_SECONDS, monitor)


def _files_at(repo: str, revision: str) -> list["RepoFile"]:
    from huggingface_hub import HfApi, RepoFile

    api = HfApi(_endpoint(), headers=_headers())
    entries = api.list_repo_tree(repo, revision=revision, recursive=True)
    return [each for each in entries if isinstance(each, RepoFile)]


def _served_commit(repo: str, revision: str) -> str:
    """As transformers finds it."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    url = hf_hub_url(repo, "config.json", revision=revision, endpoint=_endpoint())
    metadata = get_hf_file_metadata(url, headers=_headers())
    return msgspec.convert({"sha": metadata.commit_hash}, _Revision).sha


def _resolve(repo: str, revision: str, retries: int) -> str:
    """`HfApi.model_info` asks the same, but gives up at the first 429."""
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    validate_repo_id(repo)
    answer = _ask(f"models/{repo}/revision/{quote(revision, safe='')}", retries)
    return msgspec.convert(answer, _Revision).sha


def _ask(route: str, retries: int, query: Mapping[str, object] | None = None) -> object:
    from huggingface_hub import constants, hf_raise_for_status
    from huggingface_hub.utils import http_backoff, httpx  # type: ignore[attr-defined]

    response = http_backoff(
        "GET",
        f"{_endpoint()}/api/{route}",
        params=query,
        max_retries=retries,
        base_wait_time=RETRY_SECONDS,
        # Not a failure to connect: a machine without a network should hear so at once.
        retry_on_exceptions=(httpx.ReadError, httpx.ReadTimeout, httpx.RemoteProtocolError),
        headers=_headers(),
        timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
    )
    hf_raise_for_status(response)
    return response.json()


def _lfs_sha256(repo: str, commit: str, file: "RepoFile") -> str | None:
    """A gated repository lists its hashes as asterisks. The file tells its own, if it may."""
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

    if file.lfs is None:
        return None
    if "*" not in file.lfs.sha256:
        return file.lfs.sha256
    url = hf_hub_url(repo, file.path, revision=commit, endpoint=_endpoint())
    try:
        return get_hf_file_metadata(url, headers=_headers(), retry_on_errors=True).etag
    except errors.HfHubHTTPError as error:
        raise gated(repo) from error


def _request_range(
    repo: str, commit: str, name: str, start: int, stop: int
) -> Generator[bytes, None, None]:
    """One answer's share of bytes [start, stop), which is never nothing."""
    from huggingface_hub import constants, hf_hub_url, hf_raise_for_status
    from huggingface_hub.utils import http_stream_backoff  # type: ignore[attr-defined]

    last = min(stop, start + RANGE_BYTES) - 1
    with http_stream_backoff(
        "GET",
        hf_hub_url(repo, name, revision=commit, endpoint=_endpoint()),
        max_retries=RETRIES,
        base_wait_time=RETRY_SECONDS,
        retry_on_exceptions=(),  # `stream_range` retries those, from the byte that it has reached.
        headers=_headers() | {"Range": f"bytes={start}-{last}", "Accept-Encoding": "identity"},
        follow_redirects=True,
        timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
    ) as response:
        hf_raise_for_status(response)
        if response.status_code == HTTPStatus.PARTIAL_CONTENT:
            told = re.match(r"bytes (\d+)-", response.headers.get("Content-Range", ""))
            position = int(told[1]) if told else start
        elif response.headers.get("Content-Type", "").startswith("text/html"):
            raise ForeignAnswerError("it sent a web page")
        else:
            position = 0  # A mirror may ignore the range and send the whole file.
        if position > start:
            raise ForeignAnswerError("it sent another part of the file")
        for chunk in response.iter_bytes():
            yield chunk[max(0, start - position) : stop - position]
            position += len(chunk)
            if position > stop:
                return
        if position <= start:
            raise ConnectionError("the answer ended early")


def _headers() -> dict[str, str]:
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    return build_hf_headers(library_name="numadeck", library_version=__version__)


def _endpoint() -> str:
    from huggingface_hub import constants

    return os.environ.get("HF_ENDPOINT", "").rstrip("/") or constants.ENDPOINT
