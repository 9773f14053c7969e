"""The model that an Ollama manifest describes."""

from pathlib import Path

from numadeck import limits
from numadeck.checkpoints.gguf.checkpoint import GgufCheckpoint
from numadeck.checkpoints.ollama.manifest import read_manifest
from numadeck.errors import CheckpointError, UnsupportedModelError
from numadeck.monitor import Monitor
from numadeck.text.model_text import ModelText

_USED = {"model", "template", "prompt", "system", "messages", "params"}
# Images are refused, a draft only adds speed, and Ollama itself ignores "embed".
_HARMLESS = {"license", "projector", "draft", "embed"}


class OllamaCheckpoint(GgufCheckpoint):
    def __init__(self, path: Path, monitor: Monitor) -> None:
        self._manifest = manifest = read_manifest(path)
        if "adapter" in manifest.layers:
            raise UnsupportedModelError(
                f"Ollama's {manifest.name} adds a LoRA adapter, which numadeck does not apply.",
                "Merge it into its base model with llama-export-lora, and open the result.",
            )
        if unknown := sorted(manifest.layers.keys() - _USED - _HARMLESS):
            raise UnsupportedModelError(
                f"Ollama's {manifest.name} has layers of the kind {', '.join(unknown):.200}.",
                "Use a GGUF or safetensors release of the model.",
            )
        if len(weights := manifest.layers.get("model", [])) != 1:
            raise CheckpointError(f"{path} names {len(weights)} files of weights.", limits.DAMAGED)
        super().__init__(manifest.blobs, weights[0], monitor)
        self.name = manifest.name

    def load_text(self, monitor: Monitor) -> ModelText:
        from numadeck.checkpoints.ollama.text import with_layers

        return with_layers(super().load_text(monitor), self._manifest, monitor)
