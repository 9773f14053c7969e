"""Turning what a person types or pastes into a path or a place on the hub."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from numadeck.checkpoints.files import stays_inside
from numadeck.errors import CheckpointError

_QUOTES = ('""', "''", "“”", "‘’", "``")
_HUB_URL = re.compile(
    r"(?:(?:https?://)?(?:www\.)?(?:huggingface\.co|hf\.co)/|hf://)([^?#]*).*", re.IGNORECASE
)
_NAME = r"\w[\w.-]{0,95}"
_HUB_ID = re.compile(
    rf"(?P<repo>{_NAME}(?:/{_NAME})?)"
    r"(?:/(?:tree|blob|resolve)/(?P<revision>[^/]+))?(?:/(?P<file>.+))?",
    re.ASCII,
)
_GIVE_A_MODEL = "Give a model's folder, a file in it, or a hub id such as owner/name."


@dataclass(frozen=True, slots=True)
class HubAddress:
    repo: str
    revision: str = "main"
    file: str | None = None


def parse_address(model: str) -> Path | HubAddress:
    """An existing path, else a hub address."""
    text = model.strip()
    if len(text) > 1 and text[0] + text[-1] in _QUOTES:
        text = text[1:-1].strip()
    if not text:
        raise CheckpointError("No model was given.", _GIVE_A_MODEL)
    spellings = [model, text, text.replace("\\ ", " ")]
    if text.lower().startswith("file://"):
        spellings.append(unquote(text[len("file://") :]))
    for spelling in spellings:
        # Links stay unresolved: a file of the hub cache points away from its siblings.
        path = os.path.expanduser(spelling)  # noqa: PTH111 (Path's raises on an unknown user)
        if os.path.exists(path):  # noqa: PTH110 (Path's raises on odd names)
            return Path(path).absolute()
    url = _HUB_URL.fullmatch(text)
    if found := _HUB_ID.fullmatch((url[1] if url else text).rstrip("/")):
        revision = unquote(found["revision"] or "main")
        file = unquote(found["file"]) if found["file"] else None
        # Without a URL, a third part that is no file name is a mistyped folder.
        plausible = file is None or (stays_inside(file) and bool(url or "." in file))
        if plausible and stays_inside(revision) and "--" not in found["repo"]:
            return HubAddress(found["repo"], revision, file)
    raise CheckpointError(f"{text} does not exist.", _GIVE_A_MODEL)
