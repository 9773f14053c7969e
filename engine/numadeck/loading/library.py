"""Marks the library's models whose architecture is unknown."""

from msgspec.structs import replace

from numadeck.architectures.config import Config
from numadeck.architectures.registry import gguf_forms, resolve, resolve_draft_head
from numadeck.checkpoints.library_entry import LibraryEntry
from numadeck.errors import UnsupportedModelError


def with_support(entry: LibraryEntry) -> LibraryEntry:
    """By names alone. Opening a model may still find a feature that it is refused for."""
    if not entry.architecture or entry.base is not None:
        return entry
    names = {"architectures": [entry.architecture], "model_type": entry.model_type}
    try:
        if entry.file_format == "gguf":
            gguf_forms(entry.architecture)
        elif not resolve_draft_head(Config(names)):
            resolve(Config(names | {"text_config": {}}))
    except UnsupportedModelError as error:
        return replace(entry, problem=str(error))
    return entry
