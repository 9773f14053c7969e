"""Reading a person's text file, whatever editor saved it."""

import codecs
import re
from pathlib import Path

from numadeck.errors import StorageError

_MOST_BYTES = 4 << 20
# UTF-32's little-endian mark starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_CONTROLS = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f]")
# Western text in a legacy encoding is mostly ASCII, and seldom has three accents in a row.
_FOREIGN_RUN = re.compile(rb"[\x80-\xff]{3}")


def read_text_file(path: Path, encoding: str | None = None) -> tuple[str, str | None]:
    """The first 4 MiB with plain newlines, and the encoding's name if it had to be guessed."""
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(_MOST_BYTES)
    except (OSError, RuntimeError) as error:
        reason = getattr(error, "strerror", error)
        raise StorageError(f"{path} cannot be read: {reason}.", "Check the path.") from None
    guess = None
    if encoding:
        text = _decode(data, encoding)
        if text is None:
            raise StorageError(f"{path} is not {encoding} text.", "Name its real encoding.")
    else:
        marked = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8")
        text = _decode(data, marked)
        if text is None and (guess := _guess(data)):
            text = _decode(data, guess)
        if text is None:
            raise StorageError(f"{path} is not a text file.", "Save it as plain text in UTF-8.")
    return re.sub(r"\r+\n|\r", "\n", text.replace("\ufeff", "")), guess


def _decode(data: bytes, encoding: str) -> str | None:
    try:
        "".encode(encoding)  # Refuses codecs that are not for text.
        # A file that was cut at the limit may end inside a character.
        text = codecs.getincrementaldecoder(encoding)().decode(data, len(data) < _MOST_BYTES)
    except UnicodeError:
        return None
    except LookupError:
        remedy = "Give one such as utf-8, cp1252 or shift_jis."
        raise StorageError(f"There is no encoding called {encoding!r}.", remedy) from None
    text = text.rstrip("\x00\x1a")
    return None if _CONTROLS.search(text) else text


def _guess(data: bytes) -> str | None:
    from charset_normalizer import from_bytes

    matches = from_bytes(data[: data.rfind(b"\n") + 1] if len(data) == _MOST_BYTES else data)
    best = matches.best()
    # The detector cannot tell Latin code pages apart by a few accents; this is the commonest.
    is_sparse = not _FOREIGN_RUN.search(data) and sum(byte > 127 for byte in data) < len(data) / 20
    if is_sparse and _decode(data, "cp1252") is not None:
        return "cp1252"
    if best is None:
        return None
    as_good = (match for match in matches if not best < match)
    is_western = any("cp1252" in match.could_be_from_charset for match in as_good)
    return "cp1252" if is_western else best.encoding
