"""A GGUF file, or a set of them, as a checkpoint."""

import re
from collections.abc import Callable, Collection
from pathlib import PurePosixPath
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from numadeck import limits
from numadeck.arrays import Bytes, Floats
from numadeck.checkpoints.checkpoint import Checkpoint, FileSpan, TensorInfo
from numadeck.checkpoints.files import ModelFiles
from numadeck.checkpoints.gguf.config import build_config
from numadeck.checkpoints.gguf.header import GgufTensor, read_header
from numadeck.checkpoints.gguf.keys import check_keys, stated_pooling
from numadeck.checkpoints.gguf.metadata import Metadata
from numadeck.checkpoints.gguf.tokenizer_kinds import check_tokenizer_kind
from numadeck.checkpoints.gguf.types import TensorType
from numadeck.checkpoints.gguf.views import View, build_views, stored_places
from numadeck.checkpoints.stored.layout import numbered_shards
from numadeck.checkpoints.stored.tensors import check_rows
from numadeck.errors import CheckpointError
from numadeck.monitor import Monitor
from numadeck.text.model_text import ModelText

Element = TypeVar("Element", bound=np.generic)


def gguf_entries(names: Collection[str]) -> list[str]:
    """The first file of each GGUF model. Vision projectors and importance matrices are none."""
    found = [name for name in names if name.lower().endswith(".gguf")]
    models = [name for name in found if not re.search(r"(?i)mmproj|imatrix\.gguf", name)]
    return sorted({numbered_shards(name)[0] for name in models})


class GgufCheckpoint(Checkpoint):
    keeps_formats = True

    def __init__(self, files: ModelFiles, entry: str, monitor: Monitor) -> None:
        self._files = files
        self._parts = numbered_shards(entry)
        files.require_shards(self._parts)
        self.metadata, stored = _read_parts(files, self._parts, monitor)
        self.name = PurePosixPath(self._parts[0]).name
        if self.name.startswith("sha256-"):  # Ollama names its files by their content.
            self.name = self.metadata.get("general.name", str) or self.name
        config = build_config(self.metadata, stored)
        self.warnings = check_keys(self.metadata)
        self.embedding = stated_pooling(self.metadata)
        check_tokenizer_kind(self.metadata)
        if factors := stored.pop("rope_freqs.weight", None):
            config["rope_freq_factors"] = _read_factors(files, factors, config["head_dim"])
        self.config = config
        self._views = build_views(stored, config)
        self.tensors = {name: _describe(name, view) for name, view in self._views.items()}

    @property
    def download_bytes(self) -> int:
        return self._files.missing_bytes(self._parts)

    def fetch(self, monitor: Monitor) -> None:
        self._files.fetch(self._parts, monitor)

    def load_text(self, monitor: Monitor) -> ModelText:
        from numadeck.checkpoints.gguf.text import load_text

        return load_text(self.metadata, monitor)

    def read_rows(self, name: str, start: int, stop: int) -> Floats:
        view = self._views[name]
        values = self._gather(name, start, stop, TensorType.decode)
        if len(view.shape) == 1:
            values = values[:, view.first_column : view.first_column + view.shape[0]]
            if view.interleaved_head:
                return values[:, stored_places(0, view.shape[0], view.interleaved_head)]
        return values

    def read_blocks(self, name: str, start: int, stop: int) -> Bytes:
        return self._gather(name, start, stop, lambda _, rows: rows)

    def file_span(self, name: str) -> FileSpan | None:
        view = self._views[name]
        if view.interleaved_head or len(view.runs) > 1 or view.is_part_of_a_row:
            return None
        tensor = view.runs[0].tensor
        offset = tensor.offset + view.runs[0].first_row * tensor.row_bytes
        return FileSpan(self._files.folder / tensor.file, offset)

    def _gather(
        self,
        name: str,
        start: int,
        stop: int,
        convert: Callable[[TensorType, Bytes], NDArray[Element]],
    ) -> NDArray[Element]:
        check_rows(self.tensors[name], start, stop)
        view = self._views[name]
        if view.interleaved_head and len(view.shape) == 2 and start < stop:
            places = stored_places(start, stop, view.interleaved_head)
            first, run = int(places.min()), view.runs[0]
            rows = self._read(run.tensor, run.first_row + first, int(places.max()) + 1 - first)
            return convert(run.tensor.type, rows[places - first])
        pieces: list[NDArray[Element]] = []
        position = 0
        for run in view.runs:
            first, end = max(start - position, 0), min(stop - position, run.rows)
            if first < end or (start == stop and not pieces):
                rows = self._read(run.tensor, run.first_row + first, max(end - first, 0))
                pieces.append(convert(run.tensor.type, rows))
            position += run.rows
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    def _read(self, tensor: GgufTensor, first: int, count: int) -> Bytes:
        size = tensor.row_bytes
        data = self._files.read_array(tensor.file, tensor.offset + first * size, count * size)
        return data.reshape(count, size)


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


def _read_factors(files: ModelFiles, tensor: GgufTensor, head_size: int) -> list[float]:
    if tensor.shape != (head_size // 2,):
        raise CheckpointError(
            f"{tensor.name} in {files.label(tensor.file)} does not fit its heads.", limits.DAMAGED
        )
    data = np.frombuffer(files.read(tensor.file, tensor.offset, tensor.row_bytes), np.uint8)
    return [float(factor) for factor in tensor.type.decode(data[None])[0]]


def _describe(name: str, view: View) -> TensorInfo:
    encodings = sorted({run.tensor.type.encoding for run in view.runs})
    size = sum(run.rows * run.tensor.row_bytes for run in view.runs)
    size = size * view.shape[-1] // view.runs[0].tensor.shape[-1]
    return TensorInfo(name, view.shape, "+".join(encodings), size)
