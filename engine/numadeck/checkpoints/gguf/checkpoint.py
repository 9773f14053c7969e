"""A GGUF file, or a set of them, as a checkpoint."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numadeck import limits
from numadeck.arrays import Bytes, Floats
from numadeck.checkpoints.checkpoint import Checkpoint, FileSpan, RowTaker, TensorInfo, Wanted
from numadeck.checkpoints.embedding import EmbeddingRecipe, Pooling
from numadeck.checkpoints.files import ModelFiles
from numadeck.checkpoints.gguf.header import GgufTensor, read_header
from numadeck.checkpoints.gguf.metadata import Metadata
from numadeck.checkpoints.gguf.tokenizer_kinds import check_tokenizer_kind
from numadeck.checkpoints.stored.layout import numbered_shards
from numadeck.checkpoints.stored.tensors import check_rows
from numadeck.errors import CheckpointError, UnsupportedModelError
from numadeck.monitor import Monitor
from numadeck.text.model_text import ModelText

POOLING_TYPES: dict[Pooling, int] = {"mean": 1, "first": 2, "last": 3}
RANKING = 4  # The pooling type of a model with a score head.


def gguf_entries(names: Collection[str]) -> list[str]:
    """The first file of each GGUF model. Vision projectors and importance matrices are none."""
    found = [name for name in names if name.lower().endswith(".gguf")]
    models = [name for name in found if not re.search(r"(?i)mmproj|imatrix\.gguf", name)]
    return sorted({numbered_shards(name)[0] for name in models})


class GgufCheckpoint(Checkpoint):
    """Its tensors keep their own names, and a family makes a config of its `metadata`."""

    keeps_formats = True

    def __init__(self, files: ModelFiles, entry: str, monitor: Monitor) -> None:
        self._files, self.revision = files, files.revision
        self._parts = numbered_shards(entry)
        files.require_shards(self._parts)
        self.metadata, stored = _read_parts(files, self._parts, monitor)
        self.name = PurePosixPath(self._parts[0]).name
        if self.name.startswith("sha256-"):  # Ollama names its files by their content.
            self.name = self.metadata.get("general.name", str) or self.name
        if self.metadata.get("general.type", str) == "adapter":
            raise UnsupportedModelError(
                f"{self.metadata.label} is a LoRA adapter, not a whole model.",
                "Give its PEFT release as the adapter, or merge it with llama-export-lora.",
            )
        self.embedding = _stated_pooling(self.metadata)
        check_tokenizer_kind(self.metadata)
        self.config = {}
        self._stored = stored
        self.tensors = {
            name: TensorInfo(name, each.shape, each.type.encoding, each.rows * each.row_bytes)
            for name, each in stored.items()
        }
        # An NVFP4 tensor may have a factor for each of its matrices, and one for the activations.
        stems = [
            name.removesuffix("weight") for name, t in stored.items() if t.type.encoding == "nvfp4"
        ]
        self._factors = {f"{s}weight": f"{s}scale" for s in stems if f"{s}scale" in stored}
        self.ignorable = frozenset(s + end for s in stems for end in ("scale", "input_scale"))
        for name, factors in self._factors.items():
            if stored[factors].shape not in ((1,), stored[name].shape[:-2]):
                cause = f"{factors} in {self.metadata.label} does not fit its tensor."
                raise CheckpointError(cause, limits.DAMAGED)

    def missing_bytes(self, tensors: Wanted = None) -> int:
        return self._files.missing_bytes(self._holders(tensors))

    def fetch(self, monitor: Monitor, tensors: Wanted = None) -> None:
        self._files.fetch(self._holders(tensors), monitor)

    def load_text(self, monitor: Monitor) -> ModelText:
        from numadeck.checkpoints.gguf.text import load_text

        return load_text(self.metadata, monitor)

    def read_rows(self, name: str, start: int, stop: int) -> Floats:
        values = self._stored[name].type.decode(self.read_blocks(name, start, stop))
        if name in self.ignorable:  # Gemma 4 has a use for them, but they are applied already.
            return np.ones_like(values)
        return self._scaled(name, np.arange(start, stop), values)

    def block_factor(self, name: str, row: int) -> float:
        return float(self._scaled(name, np.array([row]), np.ones((1, 1), np.float32))[0, 0])

    def read_blocks(self, name: str, start: int, stop: int) -> Bytes:
        check_rows(self.tensors[name], start, stop)
        tensor, size = self._stored[name], self._stored[name].row_bytes
        offset = tensor.offset + start * size
        return self._files.read_array(tensor.file, offset, (stop - start) * size).reshape(-1, size)

    def peek(self, name: str) -> Floats:
        """A small vector, which can be read before the file is fetched."""
        tensor = self._stored[name]
        data = self._files.read(tensor.file, tensor.offset, tensor.row_bytes)
        return tensor.type.decode(np.frombuffer(data, np.uint8)[None]).reshape(-1)

    def map_rows(self, name: str) -> RowTaker:
        tensor = self._stored[name]
        data = self._files.map_array(tensor.file, tensor.offset, self.tensors[name].stored_bytes)
        blocks = data.reshape(tensor.rows, tensor.row_bytes)
        return lambda rows: self._scaled(name, rows, tensor.type.decode(blocks[rows]))

    def file_span(self, name: str) -> FileSpan | None:
        tensor = self._stored[name]
        return FileSpan(self._files.folder / tensor.file, tensor.offset)

    def _holders(self, tensors: Wanted) -> list[str]:
        if tensors is None:
            return self._parts
        factors = (self._factors[name] for name in tensors if name in self._factors)
        return sorted({self._stored[name].file for name in (*tensors, *factors)})

    def _scaled(self, name: str, rows: NDArray[np.int64], values: Floats) -> Floats:
        if name not in self._factors:
            return values
        factors = self.peek(self._factors[name])
        return values * factors[rows * len(factors) // self._stored[name].rows, None]


def _read_parts(
    files: ModelFiles, parts: list[str], monitor: Monitor
) -> tuple[Metadata, dict[str, GgufTensor]]:
    values: dict[str, Any] = {}
    tensors: dict[str, GgufTensor] = {}
    for part in parts:
        monitor.check()
        header = read_header(files, part)
        values = values or header.metadata
        for tensor in header.tensors:
            if tensors.setdefault(tensor.name, tensor) is not tensor:
                raise CheckpointError(f"{files.label(part)} repeats {tensor.name}.", limits.DAMAGED)
        limits.check_limit(files.label(part), len(tensors), limits.TENSORS, "tensors")
    metadata = Metadata(values, files.label(parts[0]))
    if (count := metadata.get("split.count", int) or 1) != len(parts):
        raise CheckpointError(
            f"{metadata.label} is one of {count} parts, but is not named so.",
            f"Name the parts NAME-00001-of-{count:05}.gguf and so on, in one folder.",
        )
    return metadata, tensors


def _stated_pooling(metadata: Metadata) -> EmbeddingRecipe:
    stated = metadata.get(".pooling_type", int)
    modes = tuple(mode for mode, code in POOLING_TYPES.items() if code == stated)
    if stated and not modes and stated != RANKING:
        raise UnsupportedModelError(
            f"{metadata.label} uses an unknown pooling ({metadata.architecture}.pooling_type).",
            "Choose a file without it.",
        )
    return EmbeddingRecipe(modes)
