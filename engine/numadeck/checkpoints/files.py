"""The files of one model, wherever they are."""

import mmap
import os
from collections.abc import Collection, Iterable
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from numadeck import limits
from numadeck.arrays import Bytes
from numadeck.checkpoints.decoding import decode_object, decode_text
from numadeck.errors import CheckpointError
from numadeck.monitor import Monitor

MOST_UNMAPPED = 16 * limits.MIB
COPY_AGAIN = "Download or copy it again."


def stays_inside(name: str) -> bool:
    """Whether a relative file name cannot lead out of its folder."""
    path = PurePosixPath(name)
    plain = name.isprintable() and "\\" not in name and bool(path.parts)
    return plain and not path.is_absolute() and ".." not in path.parts


class ModelFiles:
    """A folder on this machine. The hub's subclass also serves files that are not here yet."""

    def __init__(self, folder: Path, name: str) -> None:
        self.folder = folder
        self.name = name
        self.revision = folder.name if folder.parent.name == "snapshots" else ""

    def names(self) -> Collection[str]:
        try:
            return sorted(path.name for path in self.folder.iterdir() if not path.is_dir())
        except OSError as error:
            raise _unreadable(self.folder, error) from None

    def has(self, name: str) -> bool:
        return self.is_local(name)

    def is_local(self, name: str) -> bool:
        return os.path.isfile(self.folder / name)  # noqa: PTH113 (Path's raises on odd names)

    def label(self, name: str) -> str:
        """What to call a file in messages. It also opens the file as a model."""
        return str(self.folder / name)

    def size(self, name: str) -> int:
        try:
            return (self.folder / name).stat().st_size
        except OSError as error:
            raise _unreadable(self.folder / name, error) from None

    def missing_bytes(self, names: Iterable[str]) -> int:
        return 0

    def fetch(self, names: Iterable[str], monitor: Monitor) -> None:
        """Bring the files into `folder`."""

    def read(self, name: str, offset: int, size: int) -> bytes:
        """Up to `size` bytes; fewer only at the end of the file."""
        size = max(0, min(size, self.size(name) - offset))
        return self.read_array(name, offset, size).tobytes()

    def read_array(self, name: str, offset: int, size: int) -> Bytes:
        """Exactly `size` bytes of a fetched file. Not mapped: those pages count as resident."""
        path = self.folder / name
        data = np.empty(size, np.uint8)
        try:
            with path.open("rb", buffering=0) as file:
                done = 0
                while done < size:
                    count = os.preadv(file.fileno(), [data[done:].data], offset + done)
                    if not count:
                        raise CheckpointError(f"{path} was cut short while in use.", COPY_AGAIN)
                    done += count
        except OSError as error:
            raise _unreadable(path, error) from None
        return data

    def map_array(self, name: str, offset: int, size: int) -> Bytes:
        """The same for bytes that are read here and there. A few megabytes are simply read."""
        if size <= MOST_UNMAPPED:
            return self.read_array(name, offset, size)
        self.require_size(name, offset + size)
        try:
            with (self.folder / name).open("rb") as file:
                mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except OSError as error:
            raise _unreadable(self.folder / name, error) from None
        mapped.madvise(mmap.MADV_RANDOM)
        return np.frombuffer(mapped, np.uint8, size, offset)

    def read_whole(self, name: str, limit: int) -> bytes:
        size = self.size(name)
        limits.check_limit(self.label(name), size, limit, "bytes")
        return self.read(name, 0, size)

    def read_text(self, name: str, limit: int) -> str:
        return decode_text(self.read_whole(name, limit), self.label(name))

    def read_object(self, name: str, limit: int = limits.CONFIG_BYTES) -> dict[str, Any]:
        return decode_object(self.read_whole(name, limit), self.label(name))

    def require_size(self, name: str, needed: int) -> None:
        if (size := self.size(name)) < needed:
            raise CheckpointError(
                f"{self.label(name)} is cut off: it has {size:,} of {needed:,} bytes.", COPY_AGAIN
            )

    def require_shards(self, names: Collection[str]) -> None:
        limits.check_limit(self.name, len(names), limits.SHARDS, "shards")
        if missing := [name for name in names if not self.has(name)]:
            more = f" and {len(missing) - 8} more" if len(missing) > 8 else ""
            raise CheckpointError(
                f"{self.name} lacks {', '.join(missing[:8])}{more}.",
                "Download or copy the missing shards into its folder.",
            )


def _unreadable(path: Path, error: OSError) -> CheckpointError:
    return CheckpointError(
        f"{path} cannot be read: {error.strerror}.",
        "Check that it exists and that you may read it.",
    )
