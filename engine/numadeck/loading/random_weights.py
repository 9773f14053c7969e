"""A checkpoint made up from a config alone, to measure speed before downloading anything."""

import copy
import math
import zlib
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, Self, TypeVar, cast

import numpy as np

from numadeck.architectures.mapping import implied_tensors
from numadeck.architectures.program import Program
from numadeck.arrays import Bytes, Floats
from numadeck.bundled import resource
from numadeck.checkpoints.addresses import parse_address
from numadeck.checkpoints.checkpoint import Checkpoint, TensorInfo, Wanted
from numadeck.checkpoints.files import ModelFiles
from numadeck.checkpoints.hub.repository import open_folder, open_repository
from numadeck.errors import CheckpointError
from numadeck.formats import FORMATS
from numadeck.monitor import Monitor
from numadeck.planning.plan import LoadPlan
from numadeck.protocol.shapes import PREFIX, bundled_shapes
from numadeck.settings import Auto, Task
from numadeck.text.chat_formats import Transcript
from numadeck.text.model_text import ModelText
from numadeck.text.tokenizer import Tokenizer

_CONFIG = "config.json"
_BLOCK = 32
# The formats that can be offered as a GGUF file's blocks.
_ROUNDED = {row.name for row in FORMATS.values() if row.gguf_type is not None and not row.is_plain}
_PERIOD = 31_253  # In blocks. A prime, so that this many rows in a row differ, whatever the width.
_TURNS = 4  # Of the cycle that are kept, so that a loader's chunk is a view and needs no copy.
_DEVIATION = 0.02
_LETTERS = b" " * 6 + b"etaoinetaoinshrdlucmfwypvbgkqjxz"

_Cycle = TypeVar("_Cycle", Floats, Bytes)


class RandomCheckpoint(Checkpoint):
    """Every matrix is a stretch of one cycle of random values, so reading costs nothing."""

    def __init__(self, name: str, config: Mapping[str, Any], task: Task | Auto) -> None:
        self.name = f"{name} (random weights)"
        self.config = config
        self.tensors = {
            tensor: TensorInfo(tensor, shape, "fp32", 4 * math.prod(shape))
            for tensor, shape in implied_tensors(config, task).items()
        }
        # Kept no longer than the checkpoint: the cycles of all formats take 200 MB.
        self._cycle, self._block_cycle = cache(_cycle), cache(_block_cycle)

    def load_text(self, monitor: Monitor) -> ModelText:
        tokenizer = _Letters()
        return ModelText(tokenizer, Transcript(tokenizer), sampling_defaults={"max_tokens": 256})

    def fetch(self, monitor: Monitor, tensors: Wanted = None) -> None:
        """There is nothing to fetch."""

    def read_rows(self, name: str, start: int, stop: int) -> Floats:
        shape = self.tensors[name].shape
        if len(shape) == 1:
            return np.full((1, *shape), 0 if "bias" in name else 1, np.float32)
        if name.endswith("tid2eid"):  # Experts chosen by token: every model has the first few.
            return np.tile(np.arange(shape[1], dtype=np.float32), (stop - start, 1))
        return self._stretch(name, start, stop, self._cycle())

    def read_blocks(self, name: str, start: int, stop: int) -> Bytes:
        encoding = self.tensors[name].encoding
        return self._stretch(
            name, start, stop, self._block_cycle(encoding), FORMATS[encoding].block_values
        )

    def quantized_for(self, program: Program, plan: LoadPlan) -> Self:
        """The same values, offered in the plan's blocks: copying is far quicker than rounding."""
        tensors = dict(self.tensors)
        for weight, planned in zip(program.weights, plan.weights, strict=True):
            for source in weight.sources if planned.format in _ROUNDED else ():
                info = tensors[source.tensor]
                if info.shape[-1] % FORMATS[planned.format].block_values == 0:
                    tensors[info.name] = replace(info, encoding=planned.format)
        quantized = copy.copy(self)
        quantized.tensors = tensors
        return quantized

    def _stretch(
        self, name: str, start: int, stop: int, cycle: _Cycle, values: int = _BLOCK
    ) -> _Cycle:
        """Rows out of a cycle that has one row for each block, as values or as bytes."""
        columns, flat = self.tensors[name].shape[-1], cycle.reshape(-1)
        block, period = cycle.shape[1], cycle.shape[1] * _PERIOD
        width = columns * block // values
        first = (zlib.crc32(name.encode()) * block + start * width) % period
        count = (stop - start) * width
        stretch = flat[first : first + count]
        if len(stretch) < count:
            stretch = np.resize(flat[first : first + period], count)
        return cast(_Cycle, stretch.reshape(stop - start, width))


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


def _cycle() -> Floats:
    values = np.random.default_rng(0).standard_normal((_PERIOD, _BLOCK), np.float32)
    return np.tile(values * np.float32(_DEVIATION), (_TURNS, 1))


def _block_cycle(format: str) -> Bytes:
    from numadeck import _native

    if not (info := FORMATS[format]).is_quant:
        # Nothing rounds to it. Wherever a block has a scale, these bytes make a small one.
        blocks = np.random.default_rng(0).integers(16, 32, (_PERIOD, info.block_bytes), np.uint8)
        return np.tile(blocks, (_TURNS, 1))
    values = np.resize(_cycle(), (_PERIOD, info.block_values))
    return np.tile(_native.quantize(values, format), (_TURNS, 1))
