"""From what a person typed to a checkpoint."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from numadeck.checkpoints.adapters.adapter import ADAPTER_WEIGHTS, Adapter
from numadeck.checkpoints.addresses import HubAddress, parse_address
from numadeck.checkpoints.checkpoint import Checkpoint
from numadeck.checkpoints.choices import ModelChoice, choice_needed
from numadeck.checkpoints.files import ModelFiles, stays_inside
from numadeck.checkpoints.gguf.checkpoint import GgufCheckpoint, gguf_entries
from numadeck.checkpoints.gguf.header import MAGIC
from numadeck.checkpoints.hub.repository import open_folder, open_repository
from numadeck.checkpoints.ollama.manifest import bare_weights_warnings, is_manifest
from numadeck.checkpoints.prequantized.checkpoint import PrequantizedCheckpoint
from numadeck.checkpoints.stored.checkpoint import StoredCheckpoint
from numadeck.checkpoints.stored.config import read_config
from numadeck.checkpoints.stored.layout import (
    ADAPTER_CONFIG,
    entry_for_shard,
    find_weights,
    names_own_weights,
    numbered_shards,
    rival_warnings,
    weight_entries,
)
from numadeck.checkpoints.stored.sentence_modules import read_recipe
from numadeck.checkpoints.text.file_names import vocabulary_files
from numadeck.errors import CheckpointError
from numadeck.monitor import Monitor


def open_checkpoint(model: str, monitor: Monitor) -> Checkpoint:
    if isinstance(opened := open_model(model, monitor), Adapter):
        raise CheckpointError(
            f"{opened.name} is a LoRA adapter, not a whole model.", "Give a whole model here."
        )
    return opened


def open_adapter(adapter: str, monitor: Monitor) -> Adapter:
    return Adapter(_locate(parse_address(adapter), monitor)[0], monitor)


def open_model(model: str, monitor: Monitor) -> Checkpoint | Adapter:
    """Read a model's config and tensor headers, without downloading its weights.

    `model` is a hub id or URL, a folder, or a file in either.
    """
    address = parse_address(model)
    if isinstance(address, Path) and is_manifest(address):
        from numadeck.checkpoints.ollama.checkpoint import OllamaCheckpoint

        return OllamaCheckpoint(address, monitor)
    files, chosen = _locate(address, monitor)
    if chosen and chosen.startswith("adapter_") and not _is_gguf(files, chosen):
        return Adapter(files, monitor)
    entries = _entries(files, chosen)
    if not entries and files.has(ADAPTER_CONFIG):
        return Adapter(files, monitor)
    if not entries:
        raise _no_weights(files)
    if len(entries) > 1:
        raise choice_needed(files.name, [_choice(files, entry) for entry in entries])
    [entry] = entries
    if _is_gguf(files, entry):
        checkpoint = GgufCheckpoint(files, entry, monitor)
        checkpoint.warnings += bare_weights_warnings(files.folder / entry)
        return checkpoint
    config = read_config(files, entry)
    is_named = chosen is not None and _named_entry(files, chosen) is not None
    if not is_named and (stated := _stated_entry(files, config.values)):
        entry, is_named = stated, True
    weights = find_weights(files, entry)
    if not is_named:
        weights = replace(weights, warnings=tuple(rival_warnings(files, entry, weights.names)))
    stored = StoredCheckpoint(files, config, weights, monitor)
    return PrequantizedCheckpoint(stored, config.quantization) if config.quantization else stored


def _locate(address: Path | HubAddress, monitor: Monitor) -> tuple[ModelFiles, str | None]:
    if isinstance(address, Path):
        if address.is_dir():
            return open_folder(address), None
        files, chosen = open_folder(address.parent), address.name
    else:
        files = open_repository(address, lambda cached: _is_complete(cached, address.file), monitor)
        if address.file is None:
            return files, None
        chosen = address.file
    if not files.has(chosen):
        raise CheckpointError(f"{files.name} has no file {chosen}.", "Check the spelling.")
    if "/" in chosen and not _is_gguf(files, chosen):
        raise CheckpointError(
            f"{files.label(chosen)} lies in a subfolder, where only GGUF files are read.",
            f"Run `hf download {files.name}` and open that subfolder.",
        )
    return files, chosen


def _entries(files: ModelFiles, chosen: str | None) -> list[str]:
    """The files that could each stand for the model."""
    if chosen and (named := _named_entry(files, chosen)):
        return [named]
    names = files.names()
    entries = weight_entries(names)
    if not (entries and files.has("config.json")):
        entries = gguf_entries(names) or entries
    return entries


def _named_entry(files: ModelFiles, chosen: str) -> str | None:
    """None for a file that holds no weights, and so only points at its folder."""
    if names_own_weights(chosen) or _is_gguf(files, chosen):
        return chosen
    return entry_for_shard(files, chosen)


def _stated_entry(files: ModelFiles, config: Mapping[str, Any]) -> str | None:
    stated = config.get("transformers_weights")
    if stated is not None and not (isinstance(stated, str) and stays_inside(stated)):
        raise CheckpointError(
            f"transformers_weights in {files.label('config.json')} names no file of its folder.",
            "Correct or remove that key.",
        )
    return stated


def _is_gguf(files: ModelFiles, name: str) -> bool:
    """Ollama's files have no extension."""
    return name.lower().endswith(".gguf") or (
        files.is_local(name) and files.read(name, 0, len(MAGIC)) == MAGIC
    )


def _is_complete(snapshot: ModelFiles, chosen: str | None) -> bool:
    """Whether a snapshot of unknown extent holds all that running the model takes."""
    entries = _entries(snapshot, chosen)
    if len(entries) != 1:
        return snapshot.has(ADAPTER_CONFIG) and any(map(snapshot.has, ADAPTER_WEIGHTS))
    try:
        find_weights(snapshot, entries[0])
    except CheckpointError:
        return False
    if _is_gguf(snapshot, entries[0]):
        return chosen is not None  # The hub may offer others to choose from.
    has_modules = not read_recipe(snapshot).problem
    return snapshot.has("config.json") and bool(vocabulary_files(snapshot)) and has_modules


def _choice(files: ModelFiles, entry: str) -> ModelChoice:
    shards = numbered_shards(entry)
    size = sum(files.size(name) for name in shards if files.has(name))
    return ModelChoice(files.label(entry), entry, size, all(map(files.is_local, shards)))


def _no_weights(files: ModelFiles) -> CheckpointError:
    return CheckpointError(
        f"{files.label('').rstrip('/')} holds no weights: no model.safetensors, .gguf or .bin file"
        + ("." if files.has("config.json") else ", and no config.json."),
        "Choose the folder that holds the model's files, or finish downloading them.",
    )
