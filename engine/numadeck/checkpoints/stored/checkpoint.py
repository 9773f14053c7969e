"""A config beside one or more weight files."""

import re
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from operator import countOf
from typing import Any

from numpy.typing import NDArray

from numadeck import limits
from numadeck.arrays import Floats
from numadeck.checkpoints.checkpoint import Checkpoint, FileSpan, RowTaker, Wanted
from numadeck.checkpoints.files import ModelFiles
from numadeck.checkpoints.stored.config import Config
from numadeck.checkpoints.stored.layout import WeightFiles
from numadeck.checkpoints.stored.safetensors import read_safetensors
from numadeck.checkpoints.stored.sentence_modules import read_recipe
from numadeck.checkpoints.stored.tensors import ELEMENT_TYPES, StoredTensor, matrix_shape, to_floats
from numadeck.checkpoints.text.file_names import fetch_text_files
from numadeck.errors import CheckpointError
from numadeck.formats import PLAIN_FORMATS
from numadeck.monitor import Monitor
from numadeck.text.model_text import ModelText

_PARALLEL_REQUESTS = 8
_HEAD = "lm_head.weight"
# What torch.compile, data-parallel training, activation checkpointing and peft add to names.
_WRAPPERS = re.compile(
    r"^((module|_orig_mod|_forward_module|_fsdp_wrapped_module|base_model\.model)\.)+"
    r"|(?<=\.)(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|base_layer)\."
)


class StoredCheckpoint(Checkpoint):
    def __init__(
        self, files: ModelFiles, config: Config, weights: WeightFiles, monitor: Monitor
    ) -> None:
        self.name, self.revision = files.name, files.revision
        self.config = config.values
        self.warnings = weights.warnings
        self.embedding = read_recipe(files)
        self._config = config
        self._files = files
        self._weights = weights
        pickles = (name for name in weights.names if not name.lower().endswith(".safetensors"))
        self._offsets_known = all(map(files.is_local, pickles))
        self._stored = _read_headers(files, weights, monitor)
        self.tensors = {name: tensor.info for name, tensor in self._stored.items()}
        if self.config.get("tie_word_embeddings") is not False and _head_is_shared(self._stored):
            self.config = {**self.config, "tie_word_embeddings": True}
            self.tensors = {name: info for name, info in self.tensors.items() if name != _HEAD}

    def missing_bytes(self, tensors: Wanted = None) -> int:
        return self._files.missing_bytes(self._holders(tensors))

    def fetch(self, monitor: Monitor, tensors: Wanted = None) -> None:
        if self.missing_bytes(tensors):  # Leaves the cache complete, for use offline.
            fetch_text_files(self._files, monitor)
        small = (*self._config.files, *self.embedding.files, *self._weights.index)
        self._files.fetch([*small, *self._holders(tensors)], monitor)
        if not self._offsets_known:
            self._stored = _read_headers(self._files, self._weights, monitor)
            self._offsets_known = True

    def is_fetched(self, name: str) -> bool:
        return self._offsets_known and self._files.is_local(self._stored[name].file)

    def load_text(self, monitor: Monitor) -> ModelText:
        from numadeck.checkpoints.text.loading import load_text

        nested = self.config.get("text_config")
        outer = {key: value for key, value in self.config.items() if value is not None}
        return load_text(self._files, (nested if isinstance(nested, dict) else {}) | outer, monitor)

    def read_elements(self, name: str, start: int, stop: int) -> NDArray[Any]:
        return self._stored[name].read_elements(self._files, start, stop)

    def read_rows(self, name: str, start: int, stop: int) -> Floats:
        return to_floats(self.read_elements(name, start, stop), self.tensors[name].encoding)

    def map_rows(self, name: str) -> RowTaker:
        tensor = self._stored[name]
        if tensor.strides is not None or tensor.held is not None:
            return super().map_rows(name)
        encoding, (rows, columns) = tensor.info.encoding, matrix_shape(tensor.info.shape)
        data = self._files.map_array(tensor.file, tensor.offset, tensor.info.stored_bytes)
        elements = data.view(ELEMENT_TYPES[encoding]).reshape(rows, columns)
        return lambda chosen: to_floats(elements[chosen], encoding)

    def read_integers(self, name: str) -> tuple[int, ...]:
        return tuple(map(int, self.read_elements(name, 0, 1)[0]))

    def file_span(self, name: str) -> FileSpan | None:
        tensor = self._stored[name]
        in_rows = tensor.strides is None and tensor.held is None
        if in_rows and tensor.info.encoding in PLAIN_FORMATS:
            return FileSpan(self._files.folder / tensor.file, tensor.offset)
        return None

    def _holders(self, tensors: Wanted) -> Collection[str]:
        if tensors is None or not self._offsets_known:
            return self._weights.names
        return sorted({self._stored[name].file for name in tensors})


def _read_headers(
    files: ModelFiles, weights: WeightFiles, monitor: Monitor
) -> dict[str, StoredTensor]:
    def read(file: str) -> list[StoredTensor]:
        monitor.check()
        if file.lower().endswith(".safetensors"):
            return read_safetensors(files, file)
        from numadeck.checkpoints.stored.pickles import read_pickle

        return read_pickle(files, file, monitor)

    stored: dict[str, StoredTensor] = {}
    remote = not all(map(files.is_local, weights.names))
    pool = ThreadPoolExecutor(_PARALLEL_REQUESTS)
    try:
        for done, tensors in enumerate((pool.map if remote else map)(read, weights.names), 1):
            if remote:
                monitor.progress("Reading headers", done, len(weights.names), "steps")
            for tensor in tensors:
                _add(stored, tensor, weights)
            limits.check_limit(files.name, len(stored), limits.TENSORS, "tensors")
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return stored


def _head_is_shared(stored: dict[str, StoredTensor]) -> bool:
    """A torch file lists a tied head, as a second name for the embedding's data."""
    places = (
        (tensor.file, tensor.offset, tensor.info.shape, tensor.strides)
        for tensor in stored.values()
    )
    head = stored.get(_HEAD)
    return bool(head and countOf(places, (head.file, head.offset, head.info.shape, None)) > 1)


def _add(stored: dict[str, StoredTensor], tensor: StoredTensor, weights: WeightFiles) -> None:
    owner = weights.owners.get(tensor.info.name)
    name = _WRAPPERS.sub("", tensor.info.name)
    if name in stored and stored[name].file == tensor.file:
        raise CheckpointError(
            f"{tensor.file} holds {name} twice, once under a wrapper's name.",
            "Save the model again, from one copy of it.",
        )
    if name in stored and owner is None:
        raise CheckpointError(
            f"Both {stored[name].file} and {tensor.file} hold {name}.",
            "Remove the file that belongs to another model.",
        )
    if name not in stored or owner == tensor.file:
        stored[name] = replace(tensor, info=replace(tensor.info, name=name))
