"""The hub cache's layout, read without the hub's client, which is slow to import."""

import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated

import msgspec

from numadeck.checkpoints.files import stays_inside

_PREFIX = "models--"
# Makes backup programs skip the cache. The standard fixes its text.
_CACHE_TAG = "Signature: 8a477f597d28d172789f06886806bc55\n"
_HASH = r"\A[0-9a-f]{40,64}\Z"
WEIGHT_SUFFIXES = (".safetensors", ".gguf", ".bin", ".pt")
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

    def new_partial_blob(self, file: RemoteFile) -> Path:
        return self.folder / "blobs" / f"{file.blob_name}.numadeck-{uuid.uuid4().hex}.incomplete"

    def partial_blobs(self, file: RemoteFile) -> list[Path]:
        """Ours, and one under the plain name. The client's own are not written in order."""
        patterns = (f"{file.blob_name}.numadeck-*.incomplete", f"{file.blob_name}.incomplete")
        return [path for pattern in patterns for path in (self.folder / "blobs").glob(pattern)]

    def holds(self, commit: str, name: str, file: RemoteFile) -> bool:
        """Whether the snapshot has the file. A blob of weights must have its listed size.

        Any other difference may be somebody's edit, which a download must not overwrite.
        """
        entry = self.snapshot(commit) / name
        if (size := size_of(entry)) in {-1, file.size}:
            return size == file.size
        is_blob = entry.is_symlink() and entry.readlink().name == file.blob_name
        return not (is_blob and name.lower().endswith(WEIGHT_SUFFIXES))

    def link(self, commit: str, name: str, file: RemoteFile) -> None:
        """Show a blob in a snapshot. Without symbolic links, the blob itself goes there."""
        from huggingface_hub.file_download import are_symlinks_supported

        blob, entry = self.blob(file), self.snapshot(commit) / name
        if are_symlinks_supported(self.folder):
            with _replacing(entry) as draft:
                draft.symlink_to(os.path.relpath(blob, entry.parent))
        elif blob.is_symlink() or self._is_linked(blob):
            with _replacing(entry) as draft:
                shutil.copyfile(blob, draft)
        else:
            entry.parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError):  # Another load has just moved it.
                blob.replace(entry)

    def lock(self, file: RemoteFile) -> Path:
        return self.folder.parent / ".locks" / self.folder.name / f"{file.blob_name}.lock"

    def listing(self, commit: str) -> Listing | None:
        for path in (self._own_listing(commit), self.folder / "trees" / f"{commit}.json"):
            try:
                return msgspec.json.decode(path.read_bytes(), type=Listing)
            except (OSError, ValueError, msgspec.DecodeError):
                continue
        return None

    def remember(self, commit: str, listing: Listing) -> None:
        """Store what a later, offline opening needs."""
        # First, because the client calls a repository without its snapshot corrupt.
        self.snapshot(commit).mkdir(parents=True, exist_ok=True)
        if self.listing(commit) is None:
            with _replacing(self._own_listing(commit)) as draft:
                draft.write_bytes(msgspec.json.encode(listing))
        with suppress(OSError), (self.folder.parent / "CACHEDIR.TAG").open("x") as tag:
            tag.write(_CACHE_TAG)

    def point(self, revision: str, commit: str, listing: Listing) -> None:
        """Make a revision mean `commit`. Cached files that have not changed stay cached."""
        if (earlier := self.commit(revision)) == commit:
            return
        for name, file in listing.files.items():
            is_kept = earlier and (self.snapshot(earlier) / name).exists()
            is_absent = not (self.snapshot(commit) / name).exists()
            if is_kept and is_absent and size_of(self.blob(file)) == file.size:
                self.link(commit, name, file)
        with _replacing(self.folder / "refs" / revision) as draft:
            draft.write_text(commit)

    def _is_linked(self, blob: Path) -> bool:
        entries = (self.folder / "snapshots").rglob("*")
        return any(entry.is_symlink() and entry.readlink().name == blob.name for entry in entries)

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


def size_of(path: Path) -> int:
    """-1 for a file that is not there."""
    try:
        return path.stat().st_size
    except OSError:
        return -1


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    """A name to create, which then becomes `path` in one step: readers take no lock."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f"{uuid.uuid4().hex}.tmp")
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
