"""Text and JSON as editors really save them."""

import json
import re
from typing import Any

from numadeck import limits
from numadeck.errors import CheckpointError

_LFS_POINTER = b"version https://git-lfs"
_TRAILING_COMMA = re.compile(r",\s*[}\]]")
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def refuse_lfs_pointer(start: bytes, label: str) -> None:
    if start.startswith(_LFS_POINTER):
        raise CheckpointError(
            f"{label} is a git-lfs pointer, not the file itself.",
            "Run `git lfs pull` in its folder, or open the model by its hub id.",
        )


def decode_text(data: bytes, label: str) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    refuse_lfs_pointer(data, label)
    try:
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise CheckpointError(
            f"{label} is not Unicode text (at byte {error.start:,}).", "Save it as UTF-8."
        ) from None


def decode_object(data: bytes, label: str) -> dict[str, Any]:
    """Parse one JSON object, within the limits on values and nesting."""
    text = decode_text(data, label)
    # Counted before parsing, because a parsed value takes twenty times the room of its text.
    values = text.count(",") + text.count("[") + text.count("{")
    limits.check_limit(label, values, limits.JSON_VALUES, "values")
    try:
        value = json.loads(text)
        if _SURROGATE.search(text):  # JSON can spell half a character, which nothing can print.
            json.dumps(value, ensure_ascii=False).encode()
    except RecursionError:
        raise _too_deep(label) from None
    except ValueError as error:
        raise CheckpointError(
            f"{label} is not valid JSON: {_explain(error)}.", "Correct it, or download it again."
        ) from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{label} does not hold a JSON object.", limits.DAMAGED)
    level: list[Any] = [value]
    for _ in range(limits.NESTING):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list)
        ]
    if level:
        raise _too_deep(label)
    return value


def _explain(error: ValueError) -> str:
    """Names the slips of editing by hand, which the parser reports as what it expected."""
    if not isinstance(error, json.JSONDecodeError):
        return str(error)
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if not (before or rest):
        return "it is empty"
    if rest.startswith(("//", "/*", "#")):
        return f"line {error.lineno} has a comment"
    # Some versions of Python point at such a comma, and others after it.
    comma = len(before) - 1 if before.endswith(",") else error.pos
    if _TRAILING_COMMA.match(error.doc, comma):
        line = error.doc.count("\n", 0, comma) + 1
        return f"line {line} has a comma with nothing after it"
    return f"{error.msg.removesuffix(' at')} at {rest[:20]!r}, in line {error.lineno}"


def _too_deep(label: str) -> CheckpointError:
    return CheckpointError(
        f"{label} is nested deeper than the limit of {limits.NESTING} levels.", limits.DAMAGED
    )
