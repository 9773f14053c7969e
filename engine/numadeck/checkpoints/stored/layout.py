"""Which files of a folder hold the weights."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from numadeck import limits
from numadeck.checkpoints.files import ModelFiles, stays_inside
from numadeck.errors import CheckpointError

ADAPTER_CONFIG = "adapter_config.json"
_INDEX = ".index.json"
_USUAL = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "medusa_lm_head.safetensors",
    "medusa_lm_head.pt",
)
# The tensors of a multimodal model that only images, video or sound pass through.
OTHER_SENSES = re.compile(
    r"(model\.)?(visual|(vision|audio)_\w+|embed_(vision|audio)|multi_modal_projector|mm_projector"
    r"|connector|image_newline|patch_merge_mlp|perception_emb_norm)(\.|$)"
)
_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth")
_NOT_WEIGHTS = re.compile(r"\.|adapter_|training_args|optimizer|scheduler|scaler|rng_state")
_SHARD = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5,6})(?P<suffix>\.\w+)")


@dataclass(frozen=True, slots=True)
class WeightFiles:
    names: list[str]
    index: tuple[str, ...] = ()  # The index that lists them, if there is one.
    owners: dict[str, str] = field(default_factory=dict)  # The index's file for each tensor.
    warnings: tuple[str, ...] = ()


def numbered_shards(name: str) -> list[str]:
    """All the files of the set that `x-00001-of-00003.y` belongs to; else just the file."""
    if not (shard := _SHARD.fullmatch(name)) or not int(shard["count"]):
        return [name]
    stem, count, suffix = shard["stem"], shard["count"], shard["suffix"]
    numbers = range(1, min(int(count), limits.SHARDS + 1) + 1)
    return [f"{stem}-{number:05}-of-{count}{suffix}" for number in numbers]


def weight_entries(names: Collection[str]) -> list[str]:
    """The files that could each stand for a folder's weights; just one if it is clear which."""
    if usual := next((name for name in _USUAL if name in names), None):
        return [usual]
    candidates = [name for name in names if "/" not in name and not _NOT_WEIGHTS.match(name)]
    for suffix in _SUFFIXES:
        for ending in (suffix + _INDEX, suffix):
            if found := [name for name in candidates if name.lower().endswith(ending)]:
                return sorted({numbered_shards(name)[0] for name in found})
    return []


def names_own_weights(name: str) -> bool:
    """Whether choosing this file means its weights, rather than whichever the folder has."""
    is_weights = name.lower().removesuffix(_INDEX).endswith(_SUFFIXES)
    return is_weights and not _NOT_WEIGHTS.match(name) and not _SHARD.fullmatch(name)


def entry_for_shard(files: ModelFiles, shard: str) -> str | None:
    """What stands for the set that a numbered file belongs to: its index, unless that is stale."""
    found = _SHARD.fullmatch(shard)
    if not found or not shard.lower().endswith(_SUFFIXES):
        return None
    index = found["stem"] + found["suffix"] + _INDEX
    is_listed = files.has(index) and shard in _read_index(files, index).names
    return index if is_listed else numbered_shards(shard)[0]


def rival_warnings(files: ModelFiles, entry: str, chosen: Collection[str]) -> list[str]:
    """For a folder that was named as a whole, the other weights that could have been meant."""
    names, warnings = files.names(), []
    found = _SHARD.fullmatch(entry)
    single = found["stem"] + found["suffix"] if found else entry.removesuffix(_INDEX)
    shards = filter(None, map(_SHARD.fullmatch, set(names) - set(chosen)))
    others = {
        numbered_shards(each[0])[0] for each in shards if each["stem"] + each["suffix"] == single
    }
    if others:
        warnings.append(
            f"{files.name} holds both {entry}, which is used, and the shards of "
            f"{', '.join(sorted(others))}. One is left from another save: name the file that you "
            "mean, or remove the other."
        )
    elif entry == single and single + _INDEX in names:
        warnings.append(f"{files.label(single + _INDEX)} is a stale index; {entry} is used.")
    if ADAPTER_CONFIG in names:
        warnings.append(
            f"{files.name} also holds a LoRA adapter, which is not applied: only {entry} is used. "
            "Unless it is merged already, give the folder as the adapter too."
        )
    return warnings


def find_weights(files: ModelFiles, entry: str) -> WeightFiles:
    """The files behind one of `weight_entries`, all of which exist."""
    weights = _read_index(files, entry) if entry.endswith(_INDEX) else None
    weights = weights or WeightFiles(numbered_shards(entry))
    if weights.index and not any(map(files.has, weights.names)):
        present = weight_entries([name for name in files.names() if not name.endswith(_INDEX)])
        if present:
            raise CheckpointError(
                f"{files.label(entry)} is a stale index: none of the files that it lists is there.",
                f"Remove it, or name {present[0]} itself.",
            )
    files.require_shards(weights.names)
    return weights


def _read_index(files: ModelFiles, index: str) -> WeightFiles:
    label = files.label(index)
    owners = files.read_object(index, limits.HEADER_BYTES).get("weight_map")
    if not isinstance(owners, dict) or {type(name) for name in owners.values()} != {str}:
        raise CheckpointError(f"{label} has no usable weight_map.", limits.DAMAGED)
    limits.check_limit(label, len(owners), limits.TENSORS, "tensors")
    names = set(owners.values())
    for name in names:
        if not stays_inside(name):
            raise CheckpointError(
                f"{label} names {name!r}, which is outside the model's folder.",
                "Get the model from a source that you trust.",
            )
    plain = {name: PurePosixPath(name).as_posix() for name in names}
    owners = {tensor: plain[name] for tensor, name in owners.items()}
    # A file that holds nothing but a vision tower is neither needed nor downloaded.
    needed = {name for tensor, name in owners.items() if not OTHER_SENSES.match(tensor)}
    return WeightFiles(sorted(needed or set(owners.values())), (index,), owners)
