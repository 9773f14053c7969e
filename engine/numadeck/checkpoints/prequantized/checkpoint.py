"""A checkpoint whose packed tensors appear as the `X.weight` that they stand for."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numadeck.arrays import Bytes, Floats
from numadeck.checkpoints.checkpoint import Checkpoint, FileSpan, RowTaker, TensorInfo, Wanted
from numadeck.checkpoints.prequantized.layers import GptqLayer
from numadeck.checkpoints.prequantized.methods import find_layers
from numadeck.checkpoints.stored.checkpoint import StoredCheckpoint
from numadeck.checkpoints.stored.tensors import check_rows
from numadeck.monitor import Monitor
from numadeck.text.model_text import ModelText

# These tell other engines how to narrow activations and the KV cache. Ours choose their own scales.
_ACTIVATION_SCALES = {
    "input_scale", "input_zero_point", "output_scale", "kv_scale", "q_scale", "k_scale", "v_scale",
    "k_zero_point", "v_zero_point", "input_global_scale",
}  # fmt: skip


class PrequantizedCheckpoint(Checkpoint):
    def __init__(self, stored: StoredCheckpoint, options: Mapping[str, Any]) -> None:
        self._stored = stored
        self.name, self.revision = stored.name, stored.revision
        self.config = stored.config
        self.warnings, self.embedding = stored.warnings, stored.embedding
        self._layers = {layer.name: layer for layer in find_layers(stored, options)}
        claimed = {name for layer in self._layers.values() for name in layer.claimed}
        tensors = {
            name: info
            for name, info in stored.tensors.items()
            if name not in claimed and name.rpartition(".")[2] not in _ACTIVATION_SCALES
        }
        for name, layer in self._layers.items():
            size = sum(stored.tensors[part].stored_bytes for part in layer.claimed)
            tensors[name] = TensorInfo(name, layer.shape, layer.encoding, size)
        self.tensors = tensors
        gptq = (layer for layer in self._layers.values() if isinstance(layer, GptqLayer))
        self.ignorable = frozenset(f"{layer.prefix}.bias" for layer in gptq if layer.has("bias"))

    def missing_bytes(self, tensors: Wanted = None) -> int:
        return self._stored.missing_bytes(self._parts_of(tensors))

    def fetch(self, monitor: Monitor, tensors: Wanted = None) -> None:
        self._stored.fetch(monitor, self._parts_of(tensors))

    def load_text(self, monitor: Monitor) -> ModelText:
        return self._stored.load_text(monitor)

    def read_rows(self, name: str, start: int, stop: int) -> Floats:
        check_rows(self.tensors[name], start, stop)
        if name in self._layers:
            return self._layers[name].read_rows(start, stop)
        return self._stored.read_rows(name, start, stop)

    def read_blocks(self, name: str, start: int, stop: int) -> Bytes:
        check_rows(self.tensors[name], start, stop)
        if self.tensors[name].encoding not in {"q4_0", "q4_1", "mxfp4", "nvfp4"}:
            return super().read_blocks(name, start, stop)
        return self._layers[name].read_blocks(start, stop)

    def map_rows(self, name: str) -> RowTaker:
        return super().map_rows(name) if name in self._layers else self._stored.map_rows(name)

    def read_integers(self, name: str) -> tuple[int, ...]:
        return self._stored.read_integers(name)

    def file_span(self, name: str) -> FileSpan | None:
        return None if name in self._layers else self._stored.file_span(name)

    def block_factor(self, name: str, row: int) -> float:
        return self._layers[name].factor() if name in self._layers else 1.0

    def input_order(self, name: str) -> NDArray[np.int32] | None:
        return self._layers[name].input_order() if name in self._layers else None

    def _parts_of(self, tensors: Wanted) -> Wanted:
        layers = self._layers
        return tensors and [
            part
            for name in tensors
            for part in (layers[name].claimed if name in layers else [name])
        ]
