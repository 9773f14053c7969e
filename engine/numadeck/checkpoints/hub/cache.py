"""The hub cache's layout, read without the hub's client, which is slow to import."""

import os
import re
import uuid
from pathlib import Path
from typing import Annotated

import msgspec

from numadeck.checkpoints.files import stays_inside

_PREFIX = "models--"
_HASH = r"\A[0-9a-f]{40,64}\Z"
Hash = Annotated[str, msgspec.Meta(pattern=_HASH)]


class RemoteFile(msgspec.Struct, frozen=True):
    size: Annotated[int, msgspec.Meta(ge=0)]
    blob_id: Hash
    lfs_sha256: Hash | None = None

    @property
    def blob_name(self) -> str:
        return self.lfs_sha256 or self.blob_id


class Listing(msgspec.Struct):
    """Every file of one commit. The hub's client stores the same shape."""

    files: dict[str, RemoteFile]

    def __post_init__(self) -> None:
        self.files = {name: file for name, file in self.files.items() if stays_inside(name)}


def cache_root() -> Path:
    home = (
        os.environ.get("HF_HOME") or f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    )
    root = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE")
    return Path(os.path.expandvars(root or f"{home}/hub")).expanduser()


class CachedRepo:
    """One repository's folder in the cache. It may not exist yet."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.repo = folder.name.removeprefix(_PREFIX).replace("--", "/")

    def commit(self, revision: str = "main") -> str | None:
        if re.match(_HASH, revision):
            return revision
        try:
            commit = (self.folder / "refs" / revision).read_text().strip()
        except (OSError, ValueError):
            return None
        return commit if re.match(_HASH, commit) else None

    def snapshot(self, commit: str) -> Path:
        return self.folder / "snapshots" / commit

    def blob(self, file: RemoteFile) -> Path:
        return self.folder / "blobs" / file.blob_name

    def partial_blob(self, file: RemoteFile) -> Path:
        return self.folder / "blobs" / f"{file.blob_name}.incomplete"

    def lock(self, file: RemoteFile) -> Path:
        return self.folder.parent / ".locks" / self.folder.name / f"{file.blob_name}.lock"

    def listing(self, commit: str) -> Listing | None:
        for path in (self._own_listing(commit), self.folder / "trees" / f"{commit}.json"):
            try:
                return msgspec.json.decode(path.read_bytes(), type=Listing)
            except (OSError, ValueError, msgspec.DecodeError):
                continue
        return None

    def remember(self, revision: str, commit: str, listing: Listing) -> None:
        """Store what a later, offline opening needs."""
        if self.listing(commit) is None:
            _replace(self._own_listing(commit), msgspec.json.encode(listing))
        if self.commit(revision) != commit:
            _replace(self.folder / "refs" / revision, commit.encode())

    def _own_listing(self, commit: str) -> Path:
        # Beside the client's, which holds transfer details that ours lacks.
        return self.folder / "trees" / f"{commit}.numadeck.json"


def cached_repos() -> list[CachedRepo]:
    return [CachedRepo(folder) for folder in sorted(cache_root().glob(f"{_PREFIX}*"))]


def find_repo(repo: str) -> CachedRepo:
    """The folder for a hub id. Like the hub, this ignores letter case."""
    exact = CachedRepo(cache_root() / (_PREFIX + repo.replace("/", "--")))
    if os.path.isdir(exact.folder):  # noqa: PTH112 (Path's raises on a forbidden folder)
        return exact
    return next((other for other in cached_repos() if other.repo.lower() == repo.lower()), exact)


def _replace(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f"{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        temporary.write_bytes(data)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
