"""Resumable, verified downloads into the hub cache.

`hf_hub_download` cannot stand in: it takes no cancel, deletes what an interrupted run had
fetched, and checks only the length of what comes over HTTP.
"""

import os
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from numadeck.checkpoints.hub.background import POLL_SECONDS
from numadeck.checkpoints.hub.cache import CachedRepo, RemoteFile, size_of
from numadeck.checkpoints.hub.client import stream_range
from numadeck.errors import CheckpointError
from numadeck.limits import MIB
from numadeck.monitor import Monitor

Report = Callable[[str, int], None]  # A stage, and the bytes of the file that it has reached.
DOWNLOADING = "Downloading"


def bytes_present(cached: CachedRepo, file: RemoteFile) -> int:
    if size_of(cached.blob(file)) == file.size:
        return file.size
    partial = _best_partial(cached, file)
    return max(0, size_of(partial)) if partial else 0


def download(
    cached: CachedRepo, commit: str, name: str, file: RemoteFile, monitor: Monitor, report: Report
) -> None:
    """Complete a file's blob and link it into the snapshot.

    The lock only saves traffic, since on some file systems it excludes nobody. What keeps the
    cache sound is that each download writes under a name of its own, and stops when that is gone.
    """
    resume = True
    with _locked(cached.lock(file), monitor):
        while not cached.holds(commit, name, file):
            if _is_intact(cached.blob(file), file, monitor, report) or _fetch_blob(
                cached, commit, name, file, monitor, report, resume=resume
            ):
                cached.link(commit, name, file)
                break
            resume = False  # Or two loads would take the file from each other for ever.
        for leftover in cached.partial_blobs(file):
            with suppress(OSError):
                leftover.unlink()


def _fetch_blob(
    cached: CachedRepo,
    commit: str,
    name: str,
    file: RemoteFile,
    monitor: Monitor,
    report: Report,
    *,
    resume: bool,
) -> bool:
    """False if another load took the file over, or if what an earlier one left was damaged."""
    partial = _claim_partial(cached, file, resume=resume)
    try:
        start = partial.stat().st_size
        chunks = stream_range(cached.repo, commit, name, start, file.size, monitor)
        _write(partial, start, chunks, report)
        if _is_intact(partial, file, monitor, report):
            partial.replace(cached.blob(file))
            return True
        partial.unlink()
    except OSError:
        if partial.exists():
            raise
        return False
    if start:
        return False
    raise CheckpointError(
        f"{cached.repo}/{name} arrived damaged: its checksum is wrong.",
        "Load the model again to download the file afresh.",
    )


def _best_partial(cached: CachedRepo, file: RemoteFile) -> Path | None:
    usable = (path for path in cached.partial_blobs(file) if size_of(path) <= file.size)
    return max(usable, key=size_of, default=None)


def _claim_partial(cached: CachedRepo, file: RemoteFile, *, resume: bool) -> Path:
    """Only one of the loads that try can rename what an earlier one left."""
    own = cached.new_partial_blob(file)
    own.parent.mkdir(parents=True, exist_ok=True)
    if resume and (earlier := _best_partial(cached, file)) and os.access(earlier, os.W_OK):
        with suppress(FileNotFoundError, PermissionError):
            return earlier.rename(own)
    own.open("xb").close()
    return own


def _write(path: Path, start: int, chunks: Generator[bytes, None, None], report: Report) -> None:
    # Not appended: until it notices, a load that lost its file writes the same bytes in place.
    with closing(chunks), path.open("r+b") as partial:
        partial.seek(start)
        for chunk in chunks:
            if not os.access(path, os.F_OK):
                raise FileNotFoundError(path)
            partial.write(chunk)
            partial.flush()
            report(DOWNLOADING, partial.tell())
        os.fsync(partial.fileno())  # Network file systems report a failed write only now.


def _is_intact(path: Path, file: RemoteFile, monitor: Monitor, report: Report) -> bool:
    """Whether the disk holds the file that the hub listed."""
    import hashlib  # Maps OpenSSL, which a cached model has no use for.

    if size_of(path) != file.size:
        return False
    # Small files are named by git's hash, which covers their length too.
    header = b"" if file.lfs_sha256 else b"blob %d\0" % file.size
    algorithm = "sha1" if len(file.blob_name) == 40 else "sha256"
    digest = hashlib.new(algorithm, header, usedforsecurity=False)
    try:
        with path.open("rb") as stored:
            while chunk := stored.read(8 * MIB):
                monitor.check()
                digest.update(chunk)
                report("Verifying", stored.tell())
    except FileNotFoundError:
        return False
    return digest.hexdigest() == file.blob_name


@contextmanager
def _locked(path: Path, monitor: Monitor) -> Iterator[None]:
    """Hold the lock that the hub's own client takes for a blob, where there are locks."""
    from huggingface_hub.utils import WeakFileLock  # type: ignore[attr-defined]

    with ExitStack() as held:
        while True:
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                held.enter_context(WeakFileLock(path, timeout=POLL_SECONDS))
            except TimeoutError:
                monitor.progress("Waiting for another download of this model", 0, 0)
                monitor.check()
                continue
            except OSError:
                pass
            break
        yield
