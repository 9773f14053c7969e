"""The loaded weights as GGUF tensors: their names, formats and bytes."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from numadeck.architectures.gguf.names import GGUF_NAMES
from numadeck.architectures.reading import block_factor, read_weight, stored_places
from numadeck.architectures.registry import gguf_forms
from numadeck.architectures.weights import Source, Weight
from numadeck.arrays import Bytes, Floats
from numadeck.backends.native.backend import NativeBackend
from numadeck.checkpoints.gguf.types import TensorType, type_named
from numadeck.errors import NumericError
from numadeck.formats import FORMATS, Format
from numadeck.loading.inspection import Inspection
from numadeck.planning.footprint import ROW_TILE, round_up
from numadeck.planning.plan import LoadPlan

_CHUNK_VALUES = 2 << 20
_Q8ALIGN = np.dtype([("values", "i1", 32), ("scale", "<f4")])
_Q8_0 = np.dtype([("scale", "<f2"), ("values", "i1", 32)])


@dataclass(frozen=True, slots=True)
class Tensor:
    name: str
    weight: Weight
    loaded_as: Format
    type: TensorType
    is_reordered: bool  # Loaded with its inputs in a quantizer's order.
    interleaved_head: int  # As in `Source`.

    @property
    def shape(self) -> tuple[int, ...]:
        is_stack = self.name.endswith("_exps.weight")
        return (self.weight.count, *self.weight.shape) if is_stack else self.weight.shape

    @property
    def size_bytes(self) -> int:
        return self.weight.parameters // self.type.block_values * self.type.block_bytes


def plan_tensors(inspection: Inspection, plan: LoadPlan, architecture: str) -> list[Tensor]:
    spec, weights = inspection.mapped.spec, inspection.mapped.program.weights
    modules = {part: name.split("|")[0] for part, name in GGUF_NAMES.modules.items()}
    head_size = spec.attentions[0].head_width
    named: list[tuple[str, Weight, Format]] = []
    for weight, planned in zip(weights, plan.weights, strict=True):
        part = weight.name.removeprefix(f"layers.{weight.layer}.")
        suffix = "bias" if part.endswith(".bias") else "weight"
        part = part.removesuffix(".bias")
        if weight is weights[0]:  # The embedding, which is called "head" when it is tied.
            stem = modules["embedding"]
        elif weight.layer is None:
            stem = GGUF_NAMES.head if part == "head" else modules[part]
        else:
            stem = f"blk.{weight.layer}.{modules[part.split('.')[-1]]}"
        stack = "_exps" if part.startswith("experts.") else ""
        named.append((f"{stem}{stack}.{suffix}", weight, planned.format))
    if architecture == "qwen2moe" and all(name != "output.weight" for name, _, _ in named):
        named.append(("output.weight", *named[0][1:]))  # llama.cpp cannot tie this family's head.

    tensors, interleaves = [], gguf_forms(architecture)[0][1].habits.interleaves_heads
    for name, weight, loaded_as in named:
        items = range(weight.count)
        is_reordered = any(_order(inspection, weight, loaded_as, at) is not None for at in items)
        is_kept = FORMATS[loaded_as].gguf_type is not None and not is_reordered
        is_kept &= all(_factor(inspection, weight, loaded_as, at) == 1 for at in items)
        kind = type_named(loaded_as if is_kept else "q8_0")
        if weight.columns % kind.block_values:
            kind = type_named("fp16")
        is_interleaved = interleaves and weight.name.split(".")[2:3] in (["query"], ["key"])
        tensors.append(
            Tensor(name, weight, loaded_as, kind, is_reordered, head_size * is_interleaved)
        )
    return tensors


def widening_notices(tensors: list[Tensor]) -> Iterator[str]:
    groups = defaultdict(list)
    for tensor in tensors:
        if tensor.type.encoding == tensor.loaded_as:
            continue
        if tensor.type.encoding == "fp16":
            reason = "GGUF holds only rows of whole blocks"
        elif tensor.loaded_as == "nvfp4":
            reason = "its scale for the whole matrix is not exported"
        elif tensor.is_reordered:
            reason = "GGUF cannot hold an act-order"
        else:
            reason = "GGUF has no such format"
        groups[tensor.loaded_as, tensor.type.encoding, reason].append(tensor.name)
    for (old, new, reason), names in groups.items():
        subject = f"{names[0]} and {len(names) - 1:,} more are" if names[1:] else f"{names[0]} is"
        yield f"{subject} {old}, and written as {new}: {reason}."


def tensor_bytes(tensor: Tensor, inspection: Inspection, backend: NativeBackend) -> Iterator[Bytes]:
    """The tensor's data, a few rows at a time."""
    weight, head = tensor.weight, tensor.interleaved_head
    if weight.is_vector:  # Kept in fp32 as they are read, so the source has the same values.
        yield _interleaved(read_weight(inspection.checkpoint, weight).T.view(np.uint8), head)
        return
    step = round_up(1 + _CHUNK_VALUES // weight.columns, math.lcm(ROW_TILE, head or 1))
    for item in range(weight.count):
        order = _order(inspection, weight, tensor.loaded_as, item)
        factor = _factor(inspection, weight, tensor.loaded_as, item)
        for rows in _stored_rows(backend, weight, item, step):
            yield _interleaved(_converted(tensor, rows, order, factor), head)


def _stored_rows(backend: NativeBackend, weight: Weight, item: int, step: int) -> Iterator[Bytes]:
    for start in range(0, weight.rows, step):
        yield backend.read_blocks(weight.name, item, start, min(start + step, weight.rows))


def _order(
    inspection: Inspection, weight: Weight, loaded_as: Format, item: int
) -> list[int] | None:
    """Which input each loaded column belongs to, unless they are in order."""
    checkpoint, source = inspection.checkpoint, weight.sources[item].tensor
    is_kept = checkpoint.tensors[source].encoding == loaded_as
    order = checkpoint.input_order(source) if is_kept else None
    return None if order is None else list(order.tolist())


def _factor(inspection: Inspection, weight: Weight, loaded_as: Format, item: int) -> float:
    return block_factor(inspection.checkpoint, weight.sources[item]) if loaded_as == "nvfp4" else 1


def _interleaved(rows: Bytes, head: int) -> Bytes:
    return rows[np.argsort(stored_places(Source("", interleaved_head=head), 0, len(rows)))]


def _converted(tensor: Tensor, rows: Bytes, order: list[int] | None, factor: float) -> Bytes:
    kind, columns = tensor.type, tensor.weight.columns
    if kind.encoding == tensor.loaded_as and not tensor.is_reordered:
        return rows[:, : columns // kind.block_values * kind.block_bytes]
    if tensor.loaded_as != "q8align":
        values = type_named(tensor.loaded_as).decode(rows)[:, :columns] * np.float32(factor)
    elif kind.encoding == "q8_0":
        wide = rows.view(_Q8ALIGN)
        blocks = np.empty(wide.shape, _Q8_0)
        blocks["values"], blocks["scale"] = wide["values"], _halved(tensor, wide["scale"])
        return blocks.view(np.uint8)
    else:
        wide = rows.view(_Q8ALIGN)
        values = (wide["values"] * wide["scale"][..., None]).reshape(len(rows), -1)[:, :columns]
    if order is not None:
        values = values[:, np.argsort(order)]
    values = np.ascontiguousarray(values)
    if kind.encoding == "fp16":
        return _halved(tensor, values).view(np.uint8)
    from numadeck._native import quantize

    return quantize(values, "q8_0")


def _halved(tensor: Tensor, values: Floats) -> np.typing.NDArray[np.float16]:
    if np.abs(values).max() > np.finfo(np.float16).max:
        raise NumericError(
            f"{tensor.name} holds values too large for {tensor.type.encoding}.",
            "Load the model as bf16 or fp32, and export that.",
        )
    return values.astype(np.float16)
