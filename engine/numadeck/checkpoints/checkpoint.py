"""What every kind of checkpoint offers to the rest of the engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numadeck.arrays import Bytes, Floats
from numadeck.checkpoints.embedding import EmbeddingRecipe
from numadeck.monitor import Monitor
from numadeck.text.model_text import ModelText

RowTaker = Callable[[NDArray[np.int64]], Floats]
Wanted = Collection[str] | None  # The names of tensors, or None for all.


@dataclass(frozen=True, slots=True)
class TensorInfo:
    """A tensor's header, with its unpacked shape."""

    name: str
    shape: tuple[int, ...]
    # The `formats.Format` that holds the values as they are ("bf16", "q4_k"), else the source's
    # own lower-case type name ("i64", "tq1_0", "fp8").
    encoding: str
    stored_bytes: int


@dataclass(frozen=True, slots=True)
class FileSpan:
    """Where a tensor's rows lie on disk, one after another, in its `encoding`."""

    path: Path
    offset: int


class Checkpoint(ABC):
    """A model's config and tensor headers; weights are only touched after `fetch`.

    Rows are counted with every axis but the last merged, so a vector is a single row.
    """

    name: str  # For display: the hub id, or the folder or file name.
    config: Mapping[str, Any]  # In transformers' spelling. A GGUF file has none.
    tensors: Mapping[str, TensorInfo]
    # Tensors that a quantizer writes whether or not the model has them. Harmless when unused.
    ignorable: frozenset[str] = frozenset()
    # Whether its float formats were chosen for running, so that `quant="auto"` keeps them too.
    keeps_formats: bool = False
    warnings: tuple[str, ...] = ()  # About files that compete with those that were read.
    embedding: EmbeddingRecipe = EmbeddingRecipe()
    revision = ""  # The hub's commit.

    @property
    def download_bytes(self) -> int:
        return self.missing_bytes()

    def missing_bytes(self, tensors: Wanted = None) -> int:
        """How much `fetch` still has to download."""
        return 0

    @property
    def text_source(self) -> "Checkpoint":
        """The one whose files describe the tokenizer."""
        return self

    def load_text(self, monitor: Monitor) -> ModelText:
        """Read the tokenizer, chat format and generation options. Broken ones only warn."""
        return ModelText()

    @abstractmethod
    def fetch(self, monitor: Monitor, tensors: Wanted = None) -> None:
        """Make the weights readable, downloading the files that hold them."""

    @abstractmethod
    def read_rows(self, name: str, start: int, stop: int) -> Floats:
        """Decode rows [start, stop) of a tensor."""

    def map_rows(self, name: str) -> RowTaker:
        """Decodes any rows of a tensor that is too large to load. Needs `fetch`."""
        return lambda rows: np.vstack([self.read_rows(name, at, at + 1) for at in rows.tolist()])

    def read_integers(self, name: str) -> tuple[int, ...]:
        """A vector's exact values. Empty if the checkpoint only stands in for one that has them."""
        return ()

    def file_span(self, name: str) -> FileSpan | None:
        """Where native threads can read the tensor themselves, if they can."""
        return None

    def read_blocks(self, name: str, start: int, stop: int) -> Bytes:
        """Rows of a tensor with a block `encoding`, as GGUF lays them out: [rows, bytes]."""
        raise NotImplementedError(f"{self.name} holds no quantized blocks")

    def block_factor(self, name: str, row: int) -> float:
        """What `read_blocks` leaves out for the matrix that holds this row. Needs `fetch`."""
        return 1.0

    def input_order(self, name: str) -> NDArray[np.int32] | None:
        """Which input each column of `read_blocks` belongs to, unless they are in order.

        `read_rows` is always in the natural order. Needs `fetch`.
        """
        return None
