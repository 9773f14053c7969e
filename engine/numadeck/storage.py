"""Writing files so that a crash leaves the old content or the new, never a part."""

import os
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from numadeck.errors import StorageError


def write_atomically(path: Path, content: bytes) -> None:
    """Creates missing folders, and writes through a symbolic link."""
    target = Path(os.path.realpath(path))
    named = target.parent / f".{uuid.uuid4().hex}.part"
    try:
        if target.exists() and not target.is_file():
            target.write_bytes(content)  # A pipe or a device must not be replaced.
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        with nameless_draft(named) as draft, draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        named.replace(target)
    except OSError as error:
        raise StorageError(
            f"{path} cannot be written: {error.strerror}.",
            "Check the folder's permissions and free space.",
        ) from None
    finally:
        with suppress(OSError):
            named.unlink()


@contextmanager
def nameless_draft(named: Path) -> Iterator[Path]:
    """Nameless until it is complete, where the system can: then even a kill leaves nothing."""
    with ExitStack() as files:
        try:
            descriptors = os.open("/proc/self/fd", os.O_RDONLY)
            files.callback(os.close, descriptors)
            nameless = os.open(named.parent, os.O_TMPFILE | os.O_WRONLY, 0o666)
            files.callback(os.close, nameless)
        except (AttributeError, OSError):
            nameless = None
        yield named if nameless is None else Path(f"/proc/self/fd/{nameless}")
        if nameless is not None:
            os.link(str(nameless), named, src_dir_fd=descriptors, follow_symlinks=True)
