"""Ollama keeps a manifest at manifests/REGISTRY/OWNER/MODEL/TAG, and its layers in blobs/."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from numadeck.checkpoints.files import ModelFiles
from numadeck.checkpoints.text.options import as_list
from numadeck.errors import CheckpointError

_LAYER = "application/vnd.ollama.image."
_DEPTH = 4
_ADDITIONS = ("adapter", "template", "prompt", "system", "messages", "params")


@dataclass(frozen=True, slots=True)
class Manifest:
    path: Path
    name: str
    blobs: ModelFiles
    layers: dict[str, list[str]]  # The blobs of each kind, such as "model" or "system".
    config: str | None


def is_manifest(path: Path) -> bool:
    if len(path.parents) <= _DEPTH or path.parents[_DEPTH - 1].name != "manifests":
        return False
    return os.path.isfile(path) and os.path.isdir(path.parents[_DEPTH] / "blobs")  # noqa: PTH112, PTH113 (Path's can raise)


def read_manifest(path: Path) -> Manifest:
    owner, model, tag = path.parts[-3:]
    name = f"{model}:{tag}" if owner == "library" else f"{owner}/{model}:{tag}"
    values = ModelFiles(path.parent, name).read_object(tag)
    layers: dict[str, list[str]] = {}
    for layer in as_list(values.get("layers")):
        if blob := _blob(layer):
            layers.setdefault(str(layer.get("mediaType")).removeprefix(_LAYER), []).append(blob)
    blobs = ModelFiles(path.parents[_DEPTH] / "blobs", name)
    return Manifest(path, name, blobs, layers, _blob(values.get("config")))


def read_manifests(root: Path) -> Iterator[Manifest]:
    """Those that can be read."""
    if os.access(root / "manifests", os.R_OK | os.X_OK):
        for path in sorted(root.glob("manifests" + "/*" * _DEPTH)):
            try:
                yield read_manifest(path)
            except CheckpointError:
                continue


def bare_weights_warnings(path: Path) -> tuple[str, ...]:
    """For a blob that is opened by itself, what the models that share it would have added."""
    is_blob = path.parent.name == "blobs" and path.name.startswith("sha256-")
    return tuple(
        f"These are only the weights of Ollama's {manifest.name}, without its {', '.join(added)}. "
        f"Choose it in the library, or open {manifest.path}."
        for manifest in (read_manifests(path.parents[1]) if is_blob else ())
        if path.name in manifest.layers.get("model", ())
        and (added := [kind for kind in _ADDITIONS if kind in manifest.layers])
    )


def _blob(layer: object) -> str | None:
    digest = layer.get("digest") if isinstance(layer, dict) else None
    return Path(digest.replace(":", "-")).name if isinstance(digest, str) else None
