"""From what a person typed to a checkpoint."""

from pathlib import Path

from numadeck.checkpoints.addresses import HubAddress, parse_address
from numadeck.checkpoints.checkpoint import Checkpoint
from numadeck.checkpoints.choices import ModelChoice, choice_needed
from numadeck.checkpoints.files import ModelFiles
from numadeck.checkpoints.gguf.checkpoint import GgufCheckpoint, gguf_entries
from numadeck.checkpoints.gguf.header import MAGIC
from numadeck.checkpoints.hub.repository import open_folder, open_repository
from numadeck.checkpoints.prequantized.checkpoint import PrequantizedCheckpoint
from numadeck.checkpoints.stored.checkpoint import StoredCheckpoint
from numadeck.checkpoints.stored.config import read_config
from numadeck.checkpoints.stored.layout import (
    find_weights,
    names_own_weights,
    numbered_shards,
    weight_entries,
)
from numadeck.checkpoints.text.file_names import vocabulary_files
from numadeck.errors import CheckpointError
from numadeck.monitor import Monitor


def open_checkpoint(model: str, monitor: Monitor) -> Checkpoint:
    """Read a model's config and tensor headers, without downloading its weights.

    `model` is a hub id or URL, a folder, or a file in either.
    """
    files, chosen = _locate(parse_address(model), monitor)
    entries = _entries(files, chosen)
    if not entries:
        raise _no_weights(files)
    if len(entries) > 1:
        raise choice_needed(files.name, [_choice(files, entry) for entry in entries])
    [entry] = entries
    if _is_gguf(files, entry):
        return GgufCheckpoint(files, entry, monitor)
    config = read_config(files, entry)
    stored = StoredCheckpoint(files, config, find_weights(files, entry), monitor)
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
    if chosen and (names_own_weights(chosen) or _is_gguf(files, chosen)):
        return [chosen]
    names = files.names()
    entries = weight_entries(names)
    if not (entries and files.has("config.json")):
        entries = gguf_entries(names) or entries
    if chosen and (first := numbered_shards(chosen)[0]) in entries:
        return [first]
    return entries


def _is_gguf(files: ModelFiles, name: str) -> bool:
    """Ollama's files have no extension."""
    return name.lower().endswith(".gguf") or (
        files.is_local(name) and files.read(name, 0, len(MAGIC)) == MAGIC
    )


def _is_complete(snapshot: ModelFiles, chosen: str | None) -> bool:
    """Whether a snapshot of unknown extent holds all that running the model takes."""
    entries = _entries(snapshot, chosen)
    if len(entries) != 1:
        return False
    try:
        find_weights(snapshot, entries[0])
    except CheckpointError:
        return False
    if _is_gguf(snapshot, entries[0]):
        return chosen is not None  # The hub may offer others to choose from.
    return snapshot.has("config.json") and bool(vocabulary_files(snapshot))


def _choice(files: ModelFiles, entry: str) -> ModelChoice:
    shards = numbered_shards(entry)
    size = sum(files.size(name) for name in shards if files.has(name))
    return ModelChoice(files.label(entry), entry, size, all(map(files.is_local, shards)))


def _no_weights(files: ModelFiles) -> CheckpointError:
    if files.has("adapter_config.json"):
        base = files.read_object("adapter_config.json").get("base_model_name_or_path")
        return CheckpointError(
            f"{files.label('adapter_config.json')} describes a LoRA adapter, not a whole model.",
            f"Merge it into {base or 'its base model'} with peft, and open the result.",
        )
    return CheckpointError(
        f"{files.label('').rstrip('/')} holds no weights: no model.safetensors, .gguf or .bin file"
        + ("." if files.has("config.json") else ", and no config.json."),
        "Choose the folder that holds the model's files, or finish downloading them.",
    )
