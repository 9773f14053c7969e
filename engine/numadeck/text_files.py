"""Reading a person's text file, whatever editor saved it."""

import io
from collections.abc import Collection
from pathlib import Path

from numadeck.errors import StorageError

MOST_BYTES = 4 << 20
_CERTAIN = {"ascii", "utf-8", "utf-8-sig", "utf-16", "utf-32"}


def read_text_file(
    path: Path, encoding: str | None = None, *, unlikely: Collection[str] | None = None
) -> tuple[str, str | None]:
    """The first 4 MiB with plain newlines, and the encoding's name if it had to be guessed.

    An `unlikely` encoding is never guessed.
    """
    import chardet

    try:
        with path.expanduser().open("rb") as file:
            data = file.read(MOST_BYTES)
    except (OSError, RuntimeError) as error:
        reason = getattr(error, "strerror", error)
        raise StorageError(f"{path} cannot be read: {reason}.", "Check the path.") from None
    name = encoding or chardet.detect(
        data,
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        max_bytes=MOST_BYTES,
        compat_names=False,
        exclude_encodings=unlikely,
    ).get("encoding")
    if name is None:
        raise StorageError(f"{path} is not a text file.", "Save it as plain text in UTF-8.")
    # A file that was cut at the limit may end inside a character.
    errors = "strict" if len(data) < MOST_BYTES else "ignore"
    try:
        text = io.TextIOWrapper(io.BytesIO(data), name, errors).read()
    except UnicodeError:
        raise StorageError(f"{path} is not {name} text.", "Name its real encoding.") from None
    except LookupError:
        remedy = "Give one such as utf-8, cp1252 or shift_jis."
        raise StorageError(f"There is no encoding called {name!r}.", remedy) from None
    guess = None if encoding or name in _CERTAIN else name
    return text.replace("\ufeff", "").rstrip("\0\x1a"), guess
