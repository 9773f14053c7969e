"""From what a person typed to a checkpoint."""

from pathlib import Path
from typing import Any

from numadeck.checkpoints.addresses import HubAddress, parse_address
from numadeck.checkpoints.checkpoint import Checkpoint
from numadeck.checkpoints.choices import ModelChoice, choice_needed
from numadeck.checkpoints.files import ModelFiles
from numadeck.checkpoints.hub.repository import open_folder, open_repository
from numadeck.checkpoints.stored.checkpoint import StoredCheckpoint
from numadeck.checkpoints.stored.layout import (
    find_weights,
    names_own_weights,
    numbered_shards,
    weight_entries,
)
from numadeck.checkpoints.text.loading import vocabulary_files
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
    return StoredCheckpoint(files, _read_config(files, entry), find_weights(files, entry), monitor)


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
    return files, chosen


def _entries(files: ModelFiles, chosen: str | None) -> list[str]:
    """The files that could each stand for the model."""
    if chosen and names_own_weights(chosen):
        return [chosen]
    entries = weight_entries(files.names())
    if chosen and (first := numbered_shards(chosen)[0]) in entries:
        return [first]
    return entries


def _is_complete(snapshot: ModelFiles, chosen: str | None) -> bool:
    """Whether a snapshot of unknown extent holds all that running the model takes."""
    entries = _entries(snapshot, chosen)
    if len(entries) != 1:
        return False
    try:
        find_weights(snapshot, entries[0])
    except CheckpointError:
        return False
    return snapshot.has("config.json") and bool(vocabulary_files(snapshot))


def _choice(files: ModelFiles, entry: str) -> ModelChoice:
    shards = numbered_shards(entry)
    size = sum(files.size(name) for name in shards if files.has(name))
    return ModelChoice(files.label(entry), entry, size, all(map(files.is_local, shards)))


def _read_config(files: ModelFiles, entry: str) -> dict[str, Any]:
    if files.has("config.json"):
        return files.read_object("config.json")
    if entry.startswith("medusa_lm_head."):  # Its tensors say all there is to know.
        return {"model_type": "medusa"}
    raise CheckpointError(
        f"{files.label('config.json')} is missing.", "Copy it from where the weights came from."
    )


def _no_weights(files: ModelFiles) -> CheckpointError:
    if files.has("adapter_config.json"):
        base = files.read_object("adapter_config.json").get("base_model_name_or_path")
        return CheckpointError(
            f"{files.label('adapter_config.json')} describes a LoRA adapter, not a whole model.",
            f"Merge it into {base or 'its base model'} (peft's merge_and_unload) and open the result.",
        )
    return CheckpointError(
        f"{files.label('').rstrip('/')} holds no weights: no model.safetensors, .gguf or .bin file"
        + ("." if files.has("config.json") else ", and no config.json."),
        "Choose the folder that holds the model's files, or finish downloading them.",
    )
