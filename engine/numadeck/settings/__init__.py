"""How to run a model: the one value behind the panels, flags, keywords and profiles."""

from typing import Literal

import msgspec

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Quant = Literal["fp32", "fp16", "bf16", "q8_0", "q4_0", "q8align"]
# Formats beyond `Quant` are only ever kept from a quantized source.
Format = Quant | Literal["q4_1", "q4_k", "q6_k"]
KvFormat = Literal["fp32", "fp16", "q8_0"]
Dtype = Literal["fp32", "fp16", "bf16"]
Store = Literal["split", "mirror", "first"]
Task = Literal["generate", "embed", "classify", "reward"]
BackendName = Literal["native", "torch"]
CompileMode = Literal["off", "on", "force", "script"]
Auto = Literal["auto"]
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


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """Validated choices. "auto", None and empty values leave the choice to numadeck."""

    model: str = DEFAULT_MODEL
    task: Task | Auto = "auto"
    pooling: Literal["last", "mean"] | Auto = "auto"
    draft: str | None = None

    device: str = "auto"
    backend: BackendName | Auto = "auto"
    dtype: Dtype | Auto = "auto"
    isa: str = "auto"
    compile: CompileMode | Auto = "auto"
    layout: WeightLayout = WeightLayout()
    memory_fraction: float | None = None

    quant: Quant | Auto = "auto"
    head_quant: Quant | Auto = "auto"
    calibrate: bool = False  # Fit q4_0's scales to the activations of a sample text.
    weight_budget: int | None = None  # Bytes, within which q4_0 matrices are raised to q8_0.
    kv: KvFormat | Auto = "auto"
    context: int | None = None
    batch: int = 256
    parallel: int = 8  # The most replies in one step.
    cache_tokens: int | None = None  # Of all replies together; None means one context.

    threads: int | None = None
    nodes: tuple[int, ...] = ()
    cpus: tuple[tuple[int, ...], ...] = ()  # One list for each entry of `nodes`.
    placement: Store = "split"
    role_placement: dict[Role, Store] = {}
    overcommit: bool = False  # Load even when the plan does not fit.
