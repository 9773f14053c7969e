"""Writing files so that a crash leaves the old content or the new, never a part."""

import os
import uuid
from contextlib import suppress
from pathlib import Path

from numadeck.errors import StorageError


def write_atomically(path: Path, content: bytes) -> None:
    """Creates missing folders, and writes through a symbolic link."""
    target = Path(os.path.realpath(path))
    draft = target.parent / f".{uuid.uuid4().hex}.part"
    try:
        if target.exists() and not target.is_file():
            target.write_bytes(content)  # A pipe or a device must not be replaced.
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        with suppress(OSError):
            draft.unlink()
        raise StorageError(
            f"{path} cannot be written: {error.strerror}.",
            "Check the folder's permissions and free space.",
        ) from None
