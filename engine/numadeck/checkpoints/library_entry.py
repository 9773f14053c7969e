"""One model of the library. Plain data, which the window can import cheaply."""

from typing import Literal

import msgspec

LibrarySource = Literal["hub", "folder", "LM Studio", "Ollama", "llama.cpp", "hub search"]


class LibraryEntry(msgspec.Struct, frozen=True):
    model: str  # Opens it.
    name: str
    source: LibrarySource
    file_format: Literal["safetensors", "torch", "gguf"]
    architecture: str  # As its files name it; empty if they do not.
    size_bytes: int
    complete: bool = True  # False while shards are missing.
    model_type: str = ""  # Of its config.
    base: str | None = None  # For an adapter, the model that it names, if any.
    problem: str = ""  # Why its architecture cannot run.
