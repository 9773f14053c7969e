"""Keeps what calibration finds, a folder for each model and text, within a limit."""

import io
import os
import shutil
import zipfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np

from numadeck.arrays import Bytes, Floats
from numadeck.errors import StorageError
from numadeck.folders import user_folder
from numadeck.monitor import Monitor
from numadeck.settings.parser import parse_size
from numadeck.storage import write_atomically
from numadeck.units import format_bytes

Arrays = dict[str, Floats]
LIMIT_VARIABLE = "NUMADECK_CALIBRATION_CACHE"
_USUAL_LIMIT = "32GiB"


def cache_limit() -> int:
    return parse_size(LIMIT_VARIABLE, os.environ.get(LIMIT_VARIABLE) or _USUAL_LIMIT)


class Store:
    def __init__(self, key: str, monitor: Monitor) -> None:
        self._root = user_folder("cache") / "calibration"
        self.folder = self._root / key
        self._monitor = monitor

    def arrays(self, kind: str, measure: Callable[[], Arrays]) -> Arrays:
        path = self.folder / f"{kind}.npz"
        try:
            with path.open("rb") as file, np.lib.npyio.NpzFile(file) as stored:
                return dict(stored)
        except (FileNotFoundError, NotADirectoryError):
            pass
        except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
            self._monitor.warn(f"The cached {path} cannot be read ({error}); measuring again.")
        found, content = measure(), io.BytesIO()
        np.savez(content, allow_pickle=False, **found)
        try:
            write_atomically(path, content.getvalue())
        except StorageError as error:
            self._monitor.warn(f"The calibration was not cached. {error}")
        return found

    def reserve(self, sizes: dict[Path, int]) -> list[Path]:
        """Makes room for these files, and says which are still missing.

        The files that were used longest ago go first.
        """
        limit, needed = cache_limit(), sum(sizes.values())
        if needed > limit:
            raise StorageError(
                f"Error feedback would keep {format_bytes(needed)} of rounded weights, but its "
                f"cache may hold {format_bytes(limit)}.",
                f"Set calibration to quick, or raise {LIMIT_VARIABLE}.",
                setting="calibration",
            )
        missing = [path for path, size in sizes.items() if not _renew(path, size)]
        others = [(_stat(path), path) for path in self._root.rglob("*.*") if path not in sizes]
        excess = needed + sum(size for (_, size), _ in others) - limit
        for (_, size), path in sorted(others):
            if excess > 0:
                path.unlink(missing_ok=True)
                excess -= size
        coming = sum(sizes[path] for path in missing)
        with suppress(OSError):  # Then writing says what is wrong.
            self.folder.mkdir(parents=True, exist_ok=True)
            if coming > (free := shutil.disk_usage(self.folder).free):
                raise StorageError(
                    f"Error feedback needs {format_bytes(coming)} in {self._root}, where "
                    f"{format_bytes(free)} is free.",
                    "Free some space, or set calibration to quick.",
                    setting="calibration",
                )
        return missing

    def write(self, path: Path, blocks: Iterable[Bytes]) -> None:
        write_atomically(path, b"".join(each.tobytes() for each in blocks))


def _stat(path: Path) -> tuple[float, int]:
    """Another process may remove a file at any time."""
    try:
        found = path.stat()
    except OSError:
        return 0.0, 0
    return found.st_mtime, found.st_size


def _renew(path: Path, size: int) -> bool:
    if is_whole := _stat(path)[1] == size:
        with suppress(OSError):
            os.utime(path)
    return is_whole
