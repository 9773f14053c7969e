"""The types of the settings' values."""

from typing import Literal

import msgspec

Auto = Literal["auto"]
Layers = int | Literal["all"]
Store = Literal["split", "mirror", "first"]
Task = Literal["generate", "embed", "classify", "reward"]
CalibrationMethod = Literal["feedback", "quick"]
Pooling = Literal["last", "mean"]
BackendName = Literal["native", "torch"]
CompileMode = Literal["off", "on", "force", "script"]
Role = Literal[
    "embedding", "query", "key", "value", "output", "gate", "up", "down", "head",
    "router", "norm", "bias",
]  # fmt: skip


class WeightLayout(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """How the torch backend lays weights out. None takes the family's default."""

    transpose_layers: bool | None = None
    transpose_head: bool | None = None
    pad_gemm: bool | None = None
    pad_attention: bool | None = None
    pad_4bit: bool | None = None
