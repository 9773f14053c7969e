"""Run language models quantized and split across NUMA nodes."""

import importlib
from typing import TYPE_CHECKING

from numadeck.errors import (
    CancelledError,
    CheckpointError,
    DeviceError,
    EngineError,
    FitError,
    NumadeckError,
    NumericError,
    PromptError,
    SettingsError,
    StorageError,
    UnsupportedModelError,
)

__version__ = "0.2.0"

__all__ = [
    "CancelledError",
    "CheckpointError",
    "DeviceError",
    "EngineError",
    "FitError",
    "Model",
    "NumadeckError",
    "NumericError",
    "Piece",
    "PromptError",
    "SettingsError",
    "StorageError",
    "UnsupportedModelError",
    "accelerator",
    "load",
]

if TYPE_CHECKING:
    from numadeck import accelerator
    from numadeck.protocol.results import Piece
    from numadeck.runtime.model import Model
    from numadeck.tuning.api import load
else:
    # The window imports this package too, and must not pay for the engine.
    _HOMES = {
        "load": "tuning.api",
        "Model": "runtime.model",
        "Piece": "protocol.results",
    }

    def __getattr__(name: str) -> object:
        if name == "accelerator":
            return importlib.import_module("numadeck.accelerator")
        if name in _HOMES:
            return getattr(importlib.import_module(f"numadeck.{_HOMES[name]}"), name)
        raise AttributeError(f"module 'numadeck' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
