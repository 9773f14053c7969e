"""An adapter's folder, read as far as its headers."""

import re
from dataclasses import dataclass
from pathlib import Path

from numadeck import limits
from numadeck.checkpoints.adapters.options import MERGE_IT, read_options
from numadeck.checkpoints.files import ModelFiles
from numadeck.checkpoints.stored.checkpoint import StoredCheckpoint
from numadeck.checkpoints.stored.config import Config
from numadeck.checkpoints.stored.layout import ADAPTER_CONFIG, OTHER_SENSES, WeightFiles
from numadeck.errors import CheckpointError, UnsupportedModelError
from numadeck.monitor import Monitor

ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_PART = re.compile(
    r"(?P<module>.+)\.lora_(?P<part>(embedding_)?[AB]|magnitude_vector)(\.default)?(\.weight)?"
)


@dataclass(frozen=True, slots=True)
class Update:
    """A module's matrix gains scale · up · down, or the transpose of that for an embedding."""

    module: str
    up: str
    down: str
    shape: tuple[int, int]  # Of their product.
    scale: float
    is_embedding: bool
    lengths: str | None  # DoRA then gives each row this length.


class Adapter:
    def __init__(self, files: ModelFiles, monitor: Monitor) -> None:
        if not files.has(ADAPTER_CONFIG):
            raise CheckpointError(
                f"{files.name} is no PEFT adapter: it has no {ADAPTER_CONFIG}.",
                "Give the folder or hub id that holds it. Adapters in GGUF are not read.",
            )
        self.files, self.name = files, files.name
        self.options = read_options(files.read_object(ADAPTER_CONFIG), files.label(ADAPTER_CONFIG))
        weights = next(filter(files.has, ADAPTER_WEIGHTS), ADAPTER_WEIGHTS[0])
        files.require_shards([weights])
        config = Config({"tie_word_embeddings": False}, {}, (ADAPTER_CONFIG,))
        self.stored = StoredCheckpoint(files, config, WeightFiles([weights]), monitor)
        modules: dict[str, dict[str, str]] = {}
        self.whole: list[str] = []  # Tensors that take the place of the base's own.
        for name in self.stored.tensors:
            if OTHER_SENSES.match(name):
                continue
            if found := _PART.fullmatch(name):
                modules.setdefault(found["module"], {})[found["part"]] = name
            else:
                self.whole.append(name)
        self.updates = [self._update(module, parts) for module, parts in modules.items()]
        if not self.updates and not self.whole:
            raise CheckpointError(
                f"{files.label(weights)} holds no tensors for a text model.",
                "Save the adapter again, or leave it out.",
            )

    @property
    def base(self) -> str:
        """The address of the model that it was trained on."""
        base, revision = self.options.base_model_name_or_path, self.options.revision
        if not base:
            raise CheckpointError(
                f"{self.name} is a LoRA adapter that does not name its base model.",
                "Give the base as the model, and this as the adapter.",
            )
        return f"{base}/tree/{revision}" if revision and not Path(base).exists() else base

    def _update(self, module: str, parts: dict[str, str]) -> Update:
        is_embedding, tensors = "embedding_A" in parts, self.stored.tensors
        stem = "embedding_" * is_embedding
        up, down, lengths = map(parts.get, (f"{stem}B", f"{stem}A", "magnitude_vector"))
        if not up or not down or bool(lengths) != self.options.use_dora:
            raise CheckpointError(f"{self.name} holds only part of {module}.", limits.DAMAGED)
        left, right = tensors[up].shape, tensors[down].shape
        if len(left) != 2 or len(right) != 2:
            raise UnsupportedModelError(
                f"{self.name} adapts the convolution {module}, which numadeck cannot merge.",
                MERGE_IT,
            )
        if not 0 < left[1] == right[0] or (lengths and tensors[lengths].shape != left[:1]):
            cause = f"The tensors of {module} in {self.name} do not fit each other."
            raise CheckpointError(cause, limits.DAMAGED)
        scale = self.options.scale(module, right[0])
        return Update(module, up, down, (left[0], right[1]), scale, is_embedding, lengths)
