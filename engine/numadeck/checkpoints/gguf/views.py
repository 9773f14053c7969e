"""Which rows of a GGUF file make each transformers tensor."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numadeck import limits
from numadeck.checkpoints.gguf.header import GgufTensor
from numadeck.errors import CheckpointError

_OUTER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_INNER = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
    "ffn_up_shexp": "mlp.shared_expert.up_proj",
    "ffn_down_shexp": "mlp.shared_expert.down_proj",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
}
_FAMILY_INNER = {
    "mixtral": {"ffn_gate_inp": "block_sparse_moe.gate"},
    "granitemoe": {
        "ffn_gate_inp": "block_sparse_moe.router.layer",
        "ffn_gate_up_exps": "block_sparse_moe.input_linear",
        "ffn_down_exps": "block_sparse_moe.output_linear",
    },
}
_MIXTRAL_PARTS = {"gate": "w1", "down": "w2", "up": "w3"}
_IN_LAYER = re.compile(r"blk\.(\d{1,6})\.(.+)\.(weight|bias)")
_EXPERTS = re.compile(r"ffn_(gate|up|down)(?:_exps|\.(\d{1,6}))")


@dataclass(frozen=True, slots=True)
class Run:
    tensor: GgufTensor
    first_row: int
    rows: int


@dataclass(frozen=True, slots=True)
class View:
    shape: tuple[int, ...]
    runs: tuple[Run, ...]
    # If not 0: each head of this size was stored with its two rotary halves interleaved.
    interleaved_head: int = 0
    first_column: int = 0  # Of a vector that is stored with others.

    @property
    def is_part_of_a_row(self) -> bool:
        return self.shape[-1] != self.runs[0].tensor.shape[-1]


def build_views(tensors: Mapping[str, GgufTensor], config: Mapping[str, Any]) -> dict[str, View]:
    """An unknown tensor keeps its name, for the family to refuse."""
    views: dict[str, View] = {}
    for tensor in tensors.values():
        stem, _, suffix = tensor.name.rpartition(".")
        if stem in _OUTER:
            views[f"{_OUTER[stem]}.{suffix}"] = _whole(tensor)
        elif found := _IN_LAYER.fullmatch(tensor.name):
            layer, part, suffix = found.groups()
            for name, view in _layer_views(part, tensor, tensors, config):
                views[f"model.layers.{layer}.{name}.{suffix}"] = view
                if len(views) > limits.TENSORS:
                    limits.check_limit(tensor.file, len(views), limits.TENSORS, "tensors")
        else:
            views[tensor.name] = _whole(tensor)
    return views


def stored_name(module: str) -> str:
    """What GGUF calls a transformers module; within a layer, both go without the layer's prefix."""
    return next(name for name, own in (_OUTER | _INNER).items() if own == module)


def is_interleaved(part: str, family: str) -> bool:
    return part in {"attn_q", "attn_k"} and not family.startswith("qwen")


def stored_places(start: int, stop: int, head_size: int) -> NDArray[np.int64]:
    """Where outputs [start, stop) lie once each head's halves are interleaved."""
    head, within = np.divmod(np.arange(start, stop), head_size)
    half, pair = np.divmod(within, head_size // 2)
    places: NDArray[np.int64] = head * head_size + 2 * pair + half
    return places


def _whole(tensor: GgufTensor, shape: tuple[int, ...] = (), interleaved_head: int = 0) -> View:
    return View(shape or tensor.shape, (Run(tensor, 0, tensor.rows),), interleaved_head)


def _layer_views(
    part: str, tensor: GgufTensor, tensors: Mapping[str, GgufTensor], config: Mapping[str, Any]
) -> Iterator[tuple[str, View]]:
    family = config["model_type"]
    name = _FAMILY_INNER.get(family, {}).get(part) or _INNER.get(part)
    if part == "attn_qkv":
        yield from _attention_views(tensor, config)
    elif name is None:
        yield from _expert_views(part, tensor, tensors, family)
    elif is_interleaved(part, family):
        size = config["head_dim"]
        if not size or size % 2 or tensor.shape[0] % size or len(tensor.shape) > 2:
            raise CheckpointError(
                f"{tensor.name} in {tensor.file} does not hold heads of size {size}.",
                limits.DAMAGED,
            )
        yield name, _whole(tensor, interleaved_head=size)
    elif part == "ffn_gate_inp_shexp":
        yield name, _whole(tensor, (tensor.rows, tensor.shape[-1]))
    else:
        yield name, _whole(tensor)


def _attention_views(tensor: GgufTensor, config: Mapping[str, Any]) -> Iterator[tuple[str, View]]:
    """A fused tensor holds the queries' rows, then the keys' and the values'."""
    size, kv_heads = config["head_dim"], config["num_key_value_heads"]
    heads = {"attn_q": config["num_attention_heads"], "attn_k": kv_heads, "attn_v": kv_heads}
    if size % 2 or len(tensor.shape) > 2 or tensor.shape[0] != size * sum(heads.values()):
        raise CheckpointError(
            f"{tensor.name} in {tensor.file} does not hold heads of size {size}.", limits.DAMAGED
        )
    first = 0
    for part, count in heads.items():
        rows, head = count * size, size if is_interleaved(part, config["model_type"]) else 0
        if len(tensor.shape) == 1:
            yield _INNER[part], View((rows,), (Run(tensor, 0, 1),), head, first)
        else:
            yield _INNER[part], View((rows, tensor.shape[1]), (Run(tensor, first, rows),), head)
        first += rows


def _expert_views(
    part: str, tensor: GgufTensor, tensors: Mapping[str, GgufTensor], family: str
) -> Iterator[tuple[str, View]]:
    def name(kind: str, expert: int) -> str:
        if family == "mixtral":
            return f"block_sparse_moe.experts.{expert}.{_MIXTRAL_PARTS[kind]}"
        return f"mlp.experts.{expert}.{kind}_proj"

    found = _EXPERTS.fullmatch(part)
    if part == "ffn_gate_up_exps" and len(tensor.shape) == 3 and tensor.shape[1] % 2 == 0:
        count, rows, columns = tensor.shape
        for half in range(2 * count):
            run = Run(tensor, half * (rows // 2), rows // 2)
            yield name("up" if half % 2 else "gate", half // 2), View((run.rows, columns), (run,))
    elif found and found[2]:  # Early Mixtral files keep their experts one by one.
        yield name(found[1], int(found[2])), _whole(tensor)
    elif not found or len(tensor.shape) != 3:
        yield part, _whole(tensor)
    elif family == "granitemoe":
        yield "block_sparse_moe.input_linear", _gate_and_up(tensor, tensors)
    else:
        count, rows, columns = tensor.shape
        for expert in range(count):
            yield name(found[1], expert), View((rows, columns), (Run(tensor, expert * rows, rows),))


def _gate_and_up(either: GgufTensor, tensors: Mapping[str, GgufTensor]) -> View:
    """Granite holds, for each expert, the gate's rows and then the up projection's."""
    names = [re.sub("gate|up", kind, either.name) for kind in ("gate", "up")]
    if any(name not in tensors or tensors[name].shape != either.shape for name in names):
        raise CheckpointError(
            f"{either.file} does not hold {' and '.join(names)} in one shape.", limits.DAMAGED
        )
    count, rows, columns = either.shape
    limits.check_limit(either.name, count, limits.SHARDS, "experts")
    runs = (Run(tensors[name], expert * rows, rows) for expert in range(count) for name in names)
    return View((count, 2 * rows, columns), tuple(runs))
