"""Turns a file into the text that a model can read."""

import subprocess
import sys
from pathlib import Path

import msgspec

from numadeck.errors import StorageError
from numadeck.records.conversation import Attachment
from numadeck.text_files import MOST_BYTES, read_text_file
from numadeck.units import format_bytes

_MOST_PDF_BYTES = 256 << 20
_PDF_SECONDS = 120


class _Extracted(msgspec.Struct):
    pages: list[str] = []
    problem: str = ""


def read_attachment(path: Path) -> Attachment:
    name = path.name.encode(errors="replace").decode()
    is_pdf = path.suffix.lower() == ".pdf"
    if not path.is_file():
        raise StorageError(f"{name} is not a file.", "Attach text, source or PDF files.")
    if (size := path.stat().st_size) > (most := _MOST_PDF_BYTES if is_pdf else MOST_BYTES - 1):
        cause = f"{name} has {format_bytes(size)}, and the limit is {format_bytes(most)}."
        raise StorageError(cause, "Attach a part of it.")
    if is_pdf:
        return _read_pdf(path, name)
    text, guess = read_text_file(path) if size else ("", None)
    if not text.strip():
        raise StorageError(f"{name} has no text.", "Attach another file.")
    return Attachment(name, text, f"read as {guess}" if guess else "")


def _read_pdf(path: Path, name: str) -> Attachment:
    script = Path(__file__).with_name("pdf_text.py")
    command = [sys.executable, "-P", str(script), str(path), str(MOST_BYTES)]
    try:
        done = subprocess.run(command, capture_output=True, timeout=_PDF_SECONDS, check=True)
        found = msgspec.json.decode(done.stdout, type=_Extracted)
    except subprocess.TimeoutExpired:
        found = _Extracted(problem=f"it takes more than {_PDF_SECONDS} s")
    except subprocess.CalledProcessError as error:
        found = _Extracted(problem=f"its reader ended with status {error.returncode}")
    if found.problem:
        remedy = "Save it again as a plain PDF or as text, or attach a part of it."
        raise StorageError(f"{name} cannot be read: {found.problem}.", remedy)
    pages = [page.strip() for page in found.pages if page.strip()]
    if not pages:
        remedy = "If its pages are scans, run text recognition on it first."
        raise StorageError(f"{name} has no text.", remedy)
    blank = len(found.pages) - len(pages)
    remark = f"{blank} of {len(found.pages)} pages have no text" if blank else ""
    return Attachment(name, "\n\n".join(pages), remark)
