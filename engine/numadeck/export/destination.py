"""A file that appears whole or not at all."""

import contextlib
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from numadeck.errors import StorageError
from numadeck.storage import nameless_draft
from numadeck.units import format_bytes

_ELSEWHERE = "Choose another place, or make room there."


def resolve_destination(given: str, overwrite: bool, source: str) -> Path:
    """The file to write, unless something would be lost or it is plainly unwritable."""
    try:
        path = Path(given).expanduser().resolve()
        if not path.parent.is_dir():
            raise StorageError(f"There is no folder {path.parent}.", "Create it first.")
        if path.exists():
            if not path.is_file():
                raise StorageError(f"{path} is not a file.", "Give a name such as model.gguf.")
            if path == Path(source).expanduser().resolve():
                raise StorageError(f"{path} is the model's own source.", "Choose another name.")
            if not overwrite:
                raise StorageError(f"{path} exists.", "Choose another name, or overwrite it.")
    except (OSError, RuntimeError, ValueError) as error:
        raise StorageError(f"Cannot write {given!r}: {error}.", "Choose another name.") from None
    return path


@contextlib.contextmanager
def whole_file(path: Path, size: int) -> Iterator[Path]:
    """Yields a draft to write, which then takes the place of `path`."""
    named = path.with_name(f".numadeck-{secrets.token_hex(6)}.partial")
    try:
        if (free := shutil.disk_usage(path.parent).free) < size:
            raise StorageError(
                f"{path} needs {format_bytes(size)}, but its disk has {format_bytes(free)} free.",
                _ELSEWHERE,
            )
        with nameless_draft(named) as draft:
            yield draft
        named.replace(path)
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {error.strerror}.", _ELSEWHERE) from None
    finally:
        with contextlib.suppress(OSError):
            named.unlink()
