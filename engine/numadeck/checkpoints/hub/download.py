"""Resumable, verified downloads into the hub cache."""

import fcntl
import os
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from numadeck.checkpoints.hub.cache import CachedRepo, RemoteFile
from numadeck.checkpoints.hub.client import POLL_SECONDS, NetworkError, stream_range
from numadeck.checkpoints.limits import MIB
from numadeck.errors import CheckpointError
from numadeck.monitor import Monitor


def bytes_present(cached: CachedRepo, file: RemoteFile) -> int:
    for path in (cached.blob(file), cached.partial_blob(file)):
        try:
            return min(path.stat().st_size, file.size)
        except OSError:
            continue
    return 0


def download(
    cached: CachedRepo,
    commit: str,
    name: str,
    file: RemoteFile,
    monitor: Monitor,
    report: Callable[[int], None],
) -> None:
    """Complete a file's blob and link it into the snapshot. `report` gets the bytes present."""
    blob, link = cached.blob(file), cached.snapshot(commit) / name
    with _locked(cached.lock(file), monitor):
        if not blob.is_file() or blob.stat().st_size != file.size:
            blob.parent.mkdir(parents=True, exist_ok=True)
            _complete_partial(cached, commit, name, file, monitor, report)
            cached.partial_blob(file).replace(blob)
        if not link.is_file():  # Another load may have made it, and be reading through it.
            link.parent.mkdir(parents=True, exist_ok=True)
            link.unlink(missing_ok=True)
            link.symlink_to(os.path.relpath(blob, link.parent))


def _complete_partial(
    cached: CachedRepo,
    commit: str,
    name: str,
    file: RemoteFile,
    monitor: Monitor,
    report: Callable[[int], None],
) -> None:
    import hashlib  # Maps OpenSSL, which a cached model has no use for.

    # Small files are named by git's hash, which covers their length too.
    digest = hashlib.sha256() if file.lfs_sha256 else hashlib.sha1(b"blob %d\0" % file.size)
    path = cached.partial_blob(file)
    with path.open("a+b") as partial:
        partial.seek(0)
        while chunk := partial.read(8 * MIB):
            monitor.check()
            digest.update(chunk)
            report(partial.tell())
        while (start := partial.tell()) < file.size:
            chunks = stream_range(cached.repo, commit, name, start, file.size, monitor)
            try:
                with closing(chunks):
                    for chunk in chunks:
                        partial.write(chunk)
                        digest.update(chunk)
                        report(partial.tell())
            except NetworkError:
                if partial.tell() == start:  # A link that still delivers is worth another try.
                    raise
    if digest.hexdigest() != file.blob_name:
        path.unlink()
        raise CheckpointError(
            f"{cached.repo}/{name} arrived damaged: its checksum is wrong.",
            "Load the model again to download the file afresh.",
        )


@contextmanager
def _locked(path: Path, monitor: Monitor) -> Iterator[None]:
    """Hold the lock that the hub's own client takes for a blob."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as lock:
        while True:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                monitor.progress("Waiting for another download of this model", 0, 0)
                monitor.check()
                time.sleep(POLL_SECONDS)
        yield
