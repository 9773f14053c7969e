"""A hub repository's files: from the cache where they are, else by range requests."""

import shutil
import time
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from numadeck.checkpoints.addresses import HubAddress
from numadeck.checkpoints.files import ModelFiles
from numadeck.checkpoints.hub.background import POLL_SECONDS
from numadeck.checkpoints.hub.cache import WEIGHT_SUFFIXES, CachedRepo, Listing, find_repo, size_of
from numadeck.checkpoints.hub.client import list_repo, stream_range
from numadeck.checkpoints.hub.download import DOWNLOADING, bytes_present, download
from numadeck.checkpoints.hub.failures import MAKE_ROOM, explain_saving
from numadeck.errors import CheckpointError
from numadeck.limits import MIB
from numadeck.monitor import Monitor


class SnapshotFiles(ModelFiles):
    """What the cache holds of a repository."""

    def names(self) -> Collection[str]:
        paths = self.folder.rglob("*")
        return sorted(path.relative_to(self.folder).as_posix() for path in paths if path.is_file())

    def label(self, name: str) -> str:
        return f"{self.name}/{name}"


class HubFiles(SnapshotFiles):
    """Every file of one commit. `monitor` can cancel reads that need the network.

    `revision` is one that the hub has just resolved to this commit, for the cache to follow.
    """

    def __init__(
        self,
        cached: CachedRepo,
        revision: str | None,
        commit: str,
        listing: Listing,
        monitor: Monitor,
    ) -> None:
        super().__init__(cached.snapshot(commit), cached.repo)
        self._cached = cached
        self._revision = revision
        self._commit = commit
        self._listing = listing
        self._monitor = monitor
        self._known_damaged: set[str] = set()

    def names(self) -> Collection[str]:
        return sorted(self._listing.files)

    def has(self, name: str) -> bool:
        return name in self._listing.files or self.is_local(name)

    def is_local(self, name: str) -> bool:
        if not super().is_local(name):
            return False
        file = self._listing.files.get(name)
        if file is None or self._cached.holds(self._commit, name, file):
            return True
        if name not in self._known_damaged:
            self._known_damaged.add(name)
            self._monitor.warn(
                f"The cached {self.label(name)} has {size_of(self.folder / name):,} bytes "
                f"instead of {file.size:,}. Loading downloads it again."
            )
        return False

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

        def report(stage: str, reached: int) -> None:
            nonlocal reported
            if time.monotonic() - reported >= POLL_SECONDS:
                monitor.progress(stage, finished + reached, total)
                reported = time.monotonic()

        try:
            self._check_room(self.missing_bytes(absent))
            self._cached.remember(self._commit, self._listing)
            # A first download resumes at this commit. An update must first have something to show.
            if self._revision and not self._cached.commit(self._revision):
                self._follow_revision()
            for name in absent:
                file = self._listing.files[name]
                download(self._cached, self._commit, name, file, monitor, report)
                finished += file.size
                monitor.progress(DOWNLOADING, finished, total)
            self._follow_revision()
        except OSError as error:
            raise explain_saving(error, self.name, self._cached.folder.parent) from None

    def _follow_revision(self) -> None:
        if self._revision:
            self._cached.point(self._revision, self._commit, self._listing)
            self._revision = None  # Later, `hf download` may have moved it on.

    def _absent(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name in self._listing.files and not self.is_local(name)]

    def _check_room(self, needed: int) -> None:
        existing = next(folder for folder in self.folder.parents if folder.exists())
        total, _, free = shutil.disk_usage(existing)
        if total and needed > free:  # Some FUSE mounts report no size at all.
            raise CheckpointError(
                f"{self.name} needs {needed / MIB:,.0f} MiB more on disk, "
                f"but {existing} has {free / MIB:,.0f} MiB free.",
                MAKE_ROOM,
            )


def open_repository(
    address: HubAddress, is_complete: Callable[[ModelFiles], bool], monitor: Monitor
) -> ModelFiles:
    """Ask the hub only when the cache cannot say what the repository holds, or lacks it."""
    cached = find_repo(address.repo)
    known: ModelFiles | None = None
    if commit := cached.commit(address.revision):
        if listing := cached.listing(commit):
            known = HubFiles(cached, None, commit, listing, monitor)
            if commit == address.revision or _offers(known, address.file, is_complete):
                return known
        elif cached.snapshot(commit).is_dir():
            known = SnapshotFiles(cached.snapshot(commit), cached.repo)
            if is_complete(known) and (address.file is None or known.has(address.file)):
                return known
    names = known.names() if known else ()
    lacks_file = address.file is not None and address.file not in names
    # With a GGUF at hand, the hub only adds choices, which are not worth a long wait.
    patient = lacks_file or not any(name.lower().endswith(".gguf") for name in names)
    monitor.progress("Asking the hub", 0, 0, "steps")
    try:
        commit, listing = list_repo(cached.repo, address.revision, monitor, patient=patient)
    except CheckpointError as error:
        if known is None or not names:
            raise
        if lacks_file:
            cause = f"The cached copy of {cached.repo} has no file {address.file}."
            raise CheckpointError(f"{cause} {error.cause}", error.remedy) from error
        monitor.warn(f"{error.cause} Using the files that are cached.")
        return known
    return HubFiles(cached, address.revision, commit, listing, monitor)


def _offers(files: ModelFiles, name: str | None, is_complete: Callable[[ModelFiles], bool]) -> bool:
    """Whether a commit has what is wanted. A later one may: uploads come in several."""
    if name is not None:
        return files.has(name)
    has_weights = any(other.lower().endswith(WEIGHT_SUFFIXES) for other in files.names())
    return has_weights or is_complete(files)


def open_folder(folder: Path) -> ModelFiles:
    """A folder's files. A repository's folder in a hub cache stands for its current snapshot."""
    cached = CachedRepo(folder)
    if commit := cached.commit():
        return ModelFiles(cached.snapshot(commit), cached.repo)
    if folder.parent.name == "snapshots":
        return ModelFiles(folder, CachedRepo(folder.parent.parent).repo)
    return ModelFiles(folder, folder.resolve().name)
