"""config.json, and the description of a quantization, which may stand in a file of its own."""

from dataclasses import dataclass
from typing import Any

from numadeck import limits
from numadeck.checkpoints.files import ModelFiles
from numadeck.errors import CheckpointError

_QUANTIZATION_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
_MODEL_OPTIMIZER = "hf_quant_config.json"
_EARLY_AWQ_KEYS = {"w_bit": "bits", "q_group_size": "group_size"}


@dataclass(frozen=True, slots=True)
class Config:
    values: dict[str, Any]  # Without the quantization.
    quantization: dict[str, Any]
    files: tuple[str, ...]


def read_config(files: ModelFiles, weights_file: str) -> Config:
    if not files.has("config.json"):
        if weights_file.startswith("medusa_lm_head."):  # Its tensors say all there is to know.
            return Config({"model_type": "medusa"}, {}, ())
        raise CheckpointError(
            f"{files.label('config.json')} is missing.", "Copy it from where the weights came from."
        )
    values, used = files.read_object("config.json"), ["config.json"]
    quantization = values.pop("quantization_config", None) or values.pop("compression_config", {})
    if not quantization and isinstance(text := values.get("text_config"), dict):
        quantization = text.pop("quantization_config", {})
    if not isinstance(quantization or {}, dict):
        raise CheckpointError(
            f"The quantization_config in {files.label('config.json')} is no object.", limits.DAMAGED
        )
    quantization = quantization or {}
    for name, method in _QUANTIZATION_FILES.items():
        if str(quantization.get("quant_method", method)).lower() == method and files.has(name):
            own = {_EARLY_AWQ_KEYS.get(k, k): v for k, v in files.read_object(name).items()}
            quantization = {"quant_method": method, **own, **quantization}
            used.append(name)
    if not quantization and files.has(_MODEL_OPTIMIZER):
        own = files.read_object(_MODEL_OPTIMIZER).get("quantization") or {}
        quantization = {**(own if isinstance(own, dict) else {}), "quant_method": "modelopt"}
        used.append(_MODEL_OPTIMIZER)
    return Config(values, quantization, tuple(used))
