"""A checkpoint made up from a config alone, to measure speed before downloading anything."""

import math
import zlib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from numadeck.architectures.mapping import implied_tensors
from numadeck.arrays import Floats
from numadeck.bundled import resource
from numadeck.checkpoints.addresses import parse_address
from numadeck.checkpoints.checkpoint import Checkpoint, TensorInfo
from numadeck.checkpoints.files import ModelFiles
from numadeck.checkpoints.hub.repository import open_folder, open_repository
from numadeck.checkpoints.text.chat_formats import Transcript
from numadeck.checkpoints.text.model_text import ModelText
from numadeck.checkpoints.text.tokenizer import Tokenizer
from numadeck.errors import CheckpointError
from numadeck.generation.shapes import PREFIX, bundled_shapes
from numadeck.monitor import Monitor
from numadeck.settings import Auto, Task

_CONFIG = "config.json"
_PERIOD = 1_000_003  # A prime, so that no two rows of a matrix start at the same value.
_LONGEST_VIEW = 3 << 20
_DEVIATION = 0.02
_LETTERS = b" " * 6 + b"etaoinetaoinshrdlucmfwypvbgkqjxz"


class RandomCheckpoint(Checkpoint):
    """Every matrix is a stretch of one cycle of random values, so reading costs nothing."""

    def __init__(self, name: str, config: Mapping[str, Any], task: Task | Auto) -> None:
        self.name = f"{name} (random weights)"
        self.config = config
        self.tensors = {
            tensor: TensorInfo(tensor, shape, "fp32", 4 * math.prod(shape))
            for tensor, shape in implied_tensors(config, task).items()
        }

    def load_text(self, monitor: Monitor) -> ModelText:
        tokenizer = _Letters()
        return ModelText(tokenizer, Transcript(tokenizer), sampling_defaults={"max_tokens": 256})

    def fetch(self, monitor: Monitor) -> None:
        """There is nothing to fetch."""

    def read_rows(self, name: str, start: int, stop: int) -> Floats:
        shape = self.tensors[name].shape
        if len(shape) == 1:
            return np.full((1, *shape), 0 if "bias" in name else 1, np.float32)
        first = (zlib.crc32(name.encode()) + start * shape[-1]) % _PERIOD
        count, values = (stop - start) * shape[-1], _cycle()[first:]
        stretch = values[:count] if count <= len(values) else np.resize(values[:_PERIOD], count)
        return stretch.reshape(stop - start, shape[-1])


class _Letters(Tokenizer):
    """A token for each byte. All print as letters, so that the gibberish is harmless to show."""

    size = 128
    special_ids: frozenset[int] = frozenset()

    def token_id(self, spelling: str) -> int | None:
        return None

    def _encode(self, text: str) -> list[int]:
        return [byte % self.size for byte in text.encode()]

    def _token_bytes(self, token: int, first: bool) -> bytes:
        return bytes([_LETTERS[token % len(_LETTERS)]])


def open_random(source: str, task: Task | Auto, monitor: Monitor) -> Checkpoint:
    """`source` is a bundled shape, a config file, or a folder or hub id that has one."""
    shapes = [shape.model.removeprefix(PREFIX) for shape in bundled_shapes()]
    if source.lower() in shapes:
        files, file = ModelFiles(resource("shapes"), source.lower()), f"{source.lower()}.json"
    else:
        files, file = _locate(source, shapes, monitor)
    config = files.read_object(file)
    for key in ("quantization_config", "compression_config"):
        config.pop(key, None)
    return RandomCheckpoint(files.name, config, task)


def _locate(source: str, shapes: list[str], monitor: Monitor) -> tuple[ModelFiles, str]:
    remedy = f"After {PREFIX}, give a {_CONFIG}, its folder, owner/name, or {', '.join(shapes)}."
    address = parse_address(source) if source else None
    if isinstance(address, Path) and not address.is_dir():
        name = open_folder(address.parent).name if address.name == _CONFIG else address.stem
        return ModelFiles(address.parent, name), address.name
    if isinstance(address, Path):
        files = open_folder(address)
    elif address and "/" in address.repo:
        files = open_repository(address, lambda cached: cached.has(_CONFIG), monitor)
    else:
        raise CheckpointError(f"There is no shape or file called {source!r}.", remedy)
    if not files.has(_CONFIG):
        raise CheckpointError(f"{files.name} has no {_CONFIG}.", remedy)
    files.fetch([_CONFIG], monitor)
    return files, _CONFIG


@cache
def _cycle() -> Floats:
    values = np.random.default_rng(0).standard_normal(_PERIOD, np.float32) * np.float32(_DEVIATION)
    return np.resize(values, _PERIOD + _LONGEST_VIEW)
