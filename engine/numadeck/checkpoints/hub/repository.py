"""A hub repository's files: from the cache where they are, else by range requests."""

import shutil
import time
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from numadeck.checkpoints.addresses import HubAddress
from numadeck.checkpoints.files import ModelFiles
from numadeck.checkpoints.hub.cache import CachedRepo, Listing, find_repo
from numadeck.checkpoints.hub.client import POLL_SECONDS, list_repo, stream_range
from numadeck.checkpoints.hub.download import bytes_present, download
from numadeck.checkpoints.limits import MIB
from numadeck.errors import CheckpointError
from numadeck.monitor import Monitor

_MAKE_ROOM = "Make room there, or point HF_HUB_CACHE at a folder that you can write to."


class SnapshotFiles(ModelFiles):
    """What the cache holds of a repository."""

    def names(self) -> Collection[str]:
        paths = self.folder.rglob("*")
        return sorted(path.relative_to(self.folder).as_posix() for path in paths if path.is_file())

    def label(self, name: str) -> str:
        return f"{self.name}/{name}"


class HubFiles(SnapshotFiles):
    """Every file of one commit. `monitor` can cancel reads that need the network."""

    def __init__(
        self, cached: CachedRepo, revision: str, commit: str, listing: Listing, monitor: Monitor
    ) -> None:
        super().__init__(cached.snapshot(commit), cached.repo)
        self._cached = cached
        self._revision = revision
        self._commit = commit
        self._listing = listing
        self._monitor = monitor

    def names(self) -> Collection[str]:
        return sorted(self._listing.files)

    def has(self, name: str) -> bool:
        return name in self._listing.files or self.is_local(name)

    def size(self, name: str) -> int:
        remote = self._listing.files.get(name)
        return remote.size if remote and not self.is_local(name) else super().size(name)

    def read(self, name: str, offset: int, size: int) -> bytes:
        if self.is_local(name):
            return super().read(name, offset, size)
        stop = min(offset + size, self.size(name))
        if stop <= offset:
            return b""
        return b"".join(stream_range(self.name, self._commit, name, offset, stop, self._monitor))

    def missing_bytes(self, names: Iterable[str]) -> int:
        absent = (self._listing.files[name] for name in self._absent(names))
        return sum(file.size - bytes_present(self._cached, file) for file in absent)

    def fetch(self, names: Iterable[str], monitor: Monitor) -> None:
        if not (absent := self._absent(names)):
            return
        total = sum(self._listing.files[name].size for name in absent)
        finished, reported = 0, 0.0

        def report(present: int) -> None:
            nonlocal reported
            if time.monotonic() - reported >= POLL_SECONDS:
                monitor.progress("Downloading", finished + present, total)
                reported = time.monotonic()

        try:
            self._check_room(self.missing_bytes(absent))
            self._cached.remember(self._revision, self._commit, self._listing)
            for name in absent:
                file = self._listing.files[name]
                download(self._cached, self._commit, name, file, monitor, report)
                finished += file.size
                monitor.progress("Downloading", finished, total)
        except OSError as error:
            raise CheckpointError(
                f"{self.name} cannot be saved in {self._cached.folder.parent}: {error.strerror}.",
                _MAKE_ROOM,
            ) from None

    def _absent(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name in self._listing.files and not self.is_local(name)]

    def _check_room(self, needed: int) -> None:
        existing = next(folder for folder in self.folder.parents if folder.exists())
        if needed > (free := shutil.disk_usage(existing).free):
            raise CheckpointError(
                f"{self.name} needs {needed / MIB:,.0f} MiB more on disk, "
                f"but {existing} has {free / MIB:,.0f} MiB free.",
                _MAKE_ROOM,
            )


def open_repository(
    address: HubAddress, is_complete: Callable[[ModelFiles], bool], monitor: Monitor
) -> ModelFiles:
    """Ask the hub only when the cache cannot say what the repository holds."""
    cached = find_repo(address.repo)
    snapshot = None
    if commit := cached.commit(address.revision):
        if listing := cached.listing(commit):
            return HubFiles(cached, address.revision, commit, listing, monitor)
        if cached.snapshot(commit).is_dir():
            snapshot = SnapshotFiles(cached.snapshot(commit), cached.repo)
            if is_complete(snapshot):
                return snapshot
    monitor.progress("Asking the hub", 0, 0, "steps")
    try:
        commit, listing = list_repo(cached.repo, address.revision, monitor)
    except CheckpointError as error:
        if snapshot is None:
            raise
        monitor.warn(f"{error.cause} Using the files that are cached.")
        return snapshot
    return HubFiles(cached, address.revision, commit, listing, monitor)


def open_folder(folder: Path) -> ModelFiles:
    """A folder's files. A repository's folder in a hub cache stands for its current snapshot."""
    cached = CachedRepo(folder)
    if commit := cached.commit():
        return ModelFiles(cached.snapshot(commit), cached.repo)
    if folder.parent.name == "snapshots":
        return ModelFiles(folder, CachedRepo(folder.parent.parent).repo)
    return ModelFiles(folder, folder.resolve().name)
