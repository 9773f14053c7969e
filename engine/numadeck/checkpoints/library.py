"""Finding the models that are already on this machine. Nothing is written or downloaded."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from numadeck.checkpoints.adapters.adapter import ADAPTER_WEIGHTS
from numadeck.checkpoints.files import ModelFiles
from numadeck.checkpoints.gguf.checkpoint import gguf_entries
from numadeck.checkpoints.gguf.header import read_architecture
from numadeck.checkpoints.hub.cache import cached_repos
from numadeck.checkpoints.hub.repository import SnapshotFiles
from numadeck.checkpoints.library_entry import LibraryEntry, LibrarySource
from numadeck.checkpoints.ollama.manifest import read_manifests
from numadeck.checkpoints.stored.layout import (
    ADAPTER_CONFIG,
    find_weights,
    numbered_shards,
    weight_entries,
)
from numadeck.checkpoints.text.options import as_list
from numadeck.errors import CheckpointError
from numadeck.monitor import Monitor

_DEPTH = 4  # Reaches LM Studio's publisher/model/quantization below a folder of the user's.


def scan_library(
    folders: Iterable[str | Path] = (), monitor: Monitor | None = None
) -> list[LibraryEntry]:
    """The hub cache, other programs' model folders and the given ones, sorted by name."""
    monitor = monitor or Monitor()
    found = [*_scan_hub(monitor), *_scan_ollama(monitor)]
    for source, folder in _program_folders():
        found += _scan_folder(folder, source, monitor)
    for given in folders:
        folder = Path(os.path.expanduser(given)).absolute()  # noqa: PTH111 (Path's can raise)
        if not os.access(folder, os.R_OK | os.X_OK):
            monitor.warn(f"The library folder {folder} is missing or cannot be read.")
        found += _scan_folder(folder, "folder", monitor)
    unique = {}
    for entry in reversed(found):
        if entry.model.encode(errors="ignore").decode() == entry.model:
            name, architecture = (
                text.encode(errors="replace").decode() for text in (entry.name, entry.architecture)
            )
            unique[entry.model] = replace(entry, name=name, architecture=architecture)
        else:
            monitor.warn(f"{entry.model!a} is left out, because its name is not UTF-8.")
    return sorted(unique.values(), key=lambda entry: (entry.name.lower(), entry.model))


def _program_folders() -> list[tuple[LibrarySource, Path]]:
    home = Path.home()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or home / ".cache")
    return [
        ("LM Studio", home / ".lmstudio/models"),
        ("LM Studio", home / ".cache/lm-studio/models"),
        ("llama.cpp", Path(os.environ.get("LLAMA_CACHE") or cache / "llama.cpp")),
        ("llama.cpp", home / "Library/Caches/llama.cpp"),
    ]


def _scan_hub(monitor: Monitor) -> Iterator[LibraryEntry]:
    for cached in cached_repos():
        monitor.check()
        if commit := cached.commit():
            yield from _describe(SnapshotFiles(cached.snapshot(commit), cached.repo), "hub")


def _scan_folder(root: Path, source: LibrarySource, monitor: Monitor) -> Iterator[LibraryEntry]:
    seen = set()
    for folder, children, _ in os.walk(root, followlinks=True):
        monitor.check()
        path = Path(folder)
        repeated = path.resolve() in seen  # Links may lead in circles.
        seen.add(path.resolve())
        deep = len(path.parts) - len(root.parts) >= _DEPTH
        children[:] = [] if repeated or deep else sorted(c for c in children if c[0] != ".")
        if not repeated:
            yield from _describe(ModelFiles(path, path.name), source)


def _describe(files: ModelFiles, source: LibrarySource) -> Iterator[LibraryEntry]:
    try:
        names = files.names()
    except CheckpointError:
        return
    entries = weight_entries(names)
    if entries and (files.has("config.json") or entries[0].startswith("medusa_lm_head.")):
        yield _describe_stored(files, entries[0], source)
    elif files.has(ADAPTER_CONFIG):
        yield _describe_adapter(files, source)
    for entry in gguf_entries(names):
        name = files.label(entry) if source == "hub" else entry
        yield _describe_gguf(files, entry, name, source)


def _describe_stored(files: ModelFiles, entry: str, source: LibrarySource) -> LibraryEntry:
    architecture, model_type, size, complete = "", "", 0, False
    try:
        if files.has("config.json"):
            config = files.read_object("config.json")
            named = [*as_list(config.get("architectures")), config.get("model_type") or ""]
            architecture, model_type = str(named[0]), str(named[-1])
        size = sum(map(files.size, find_weights(files, entry).names))
        complete = True
    except CheckpointError:  # Listed all the same: opening it tells what is wrong.
        pass
    return LibraryEntry(
        files.name if source == "hub" else str(files.folder),
        files.name,
        source,
        "safetensors" if ".safetensors" in entry else "torch",
        architecture,
        size,
        complete,
        model_type.encode(errors="replace").decode(),
    )


def _describe_adapter(files: ModelFiles, source: LibrarySource) -> LibraryEntry:
    weights = next(filter(files.has, ADAPTER_WEIGHTS), ADAPTER_WEIGHTS[0])
    base, size = "", 0
    with suppress(CheckpointError):  # As above.
        base = str(files.read_object(ADAPTER_CONFIG).get("base_model_name_or_path") or "")
        size = files.size(weights)
    return LibraryEntry(
        files.name if source == "hub" else str(files.folder),
        files.name,
        source,
        "safetensors" if ".safetensors" in weights else "torch",
        "LoRA adapter",
        size,
        size > 0,
        base=base.encode(errors="replace").decode(),
    )


def _describe_gguf(files: ModelFiles, entry: str, name: str, source: LibrarySource) -> LibraryEntry:
    architecture, size, complete = "", 0, False
    try:
        architecture = read_architecture(files, entry)
        size = sum(map(files.size, numbered_shards(entry)))
        complete = True
    except CheckpointError:  # As above.
        pass
    return LibraryEntry(files.label(entry), name, source, "gguf", architecture, size, complete)


def _scan_ollama(monitor: Monitor) -> Iterator[LibraryEntry]:
    usual = [Path.home() / ".ollama/models", Path("/usr/share/ollama/.ollama/models")]
    for root in [Path(chosen)] if (chosen := os.environ.get("OLLAMA_MODELS")) else usual:
        for manifest in read_manifests(root):
            monitor.check()
            for blob in manifest.layers.get("model", ()):
                entry = _describe_gguf(manifest.blobs, blob, manifest.name, "Ollama")
                yield replace(entry, model=str(manifest.path))
