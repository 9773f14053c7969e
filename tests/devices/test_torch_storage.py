from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from numadeck.architectures.reading import read_weight
from numadeck.backends.torch import fast_paths
from numadeck.backends.torch.backend import TorchBackend
from numadeck.checkpoints.checkpoint import Checkpoint
from numadeck.errors import NumericError
from numadeck.settings import WeightLayout
from tests.devices.running import (
    PROMPT,
    TOKENS,
    Recorder,
    Strict,
    load,
    logits_of,
    relative_error,
    request_for,
)
from tests.support.blocks import BLOCK_FORMATS, WIDE, gguf_type, random_blocks
from tests.support.rounding import bound_for
from tests.support.tiny_cases import FAMILY_CASES, sampled
from tests.support.tiny_models import tiny_model

OFF = dict.fromkeys(WeightLayout.__struct_fields__, False)
NARROW = ["q8_0", "q4_0", "q4_1", "iq4_nl"]


def stored_values(backend, weight):
    return backend.multiply(weight.name, np.eye(weight.columns, dtype=np.float32)).T


def held_bytes(tensors):
    return sum(tensor.untyped_storage().nbytes() for tensor in tensors)


class RandomBlocks(Checkpoint):
    """A model whose matrices are random blocks, which the gguf package decodes."""

    def __init__(self, case, format, shuffled=False, **sizes):
        self.plain = request_for(tiny_model(case, **sizes)).checkpoint
        self.name, self.config, self.tensors = case, self.plain.config, dict(self.plain.tensors)
        self.format, self.blocks, self.orders = format, {}, {}
        rng = np.random.default_rng(0)
        for name, info in self.plain.tensors.items():
            if len(info.shape) == 2:
                rows, columns = info.shape
                self.blocks[name] = random_blocks(format, rows, columns, rng)
                self.tensors[name] = replace(info, encoding=format)
                if shuffled:
                    self.orders[name] = rng.permutation(columns).astype(np.int32)

    def fetch(self, monitor):
        pass

    def input_order(self, name):
        return self.orders.get(name)

    def read_blocks(self, name, start, stop):
        return self.blocks[name][start:stop]

    def read_rows(self, name, start, stop):
        if name not in self.blocks:
            return self.plain.read_rows(name, start, stop)
        values = gguf.dequantize(self.blocks[name][start:stop], gguf_type(self.format))
        values = values[:, : self.tensors[name].shape[1]]
        return values[:, np.argsort(self.orders[name])] if self.orders else values


@pytest.mark.parametrize("format", ["q8_0", "q4_0"])
def test_quantized_values_equal_the_gguf_package(format):
    request = request_for(tiny_model("llama"), quant=format, head_quant=format)
    backend = TorchBackend(request, Strict())
    for weight in (weight for weight in request.program.weights if not weight.is_vector):
        source = read_weight(request.checkpoint, weight)
        blocks = gguf.quantize(
            np.pad(source, ((0, 0), (0, -weight.columns % 32))), gguf_type(format)
        )
        expected = gguf.dequantize(blocks, gguf_type(format))[:, : weight.columns]
        assert np.array_equal(stored_values(backend, weight), expected), weight.name


def test_importance_lowers_the_error_where_it_counts():
    request = request_for(tiny_model("llama"), quant="q4_0")
    weight = next(weight for weight in request.program.weights if weight.role == "down")
    importance = np.where(np.arange(weight.columns) % 8, 0.01, 10).astype(np.float32)
    errors = [
        stored_values(TorchBackend(replace(request, importance=given), Strict()), weight)
        - read_weight(request.checkpoint, weight)
        for given in ({}, {weight.name: importance})
    ]
    assert (errors[1] ** 2 @ importance).sum() < 0.8 * (errors[0] ** 2 @ importance).sum()


@pytest.mark.parametrize("format", BLOCK_FORMATS)
def test_every_type_is_held_at_its_size_and_decodes_as_in_the_gguf_package(format):
    checkpoint = RandomBlocks("llama", format, **WIDE)
    backend = load(checkpoint)
    for weight in (weight for weight in backend.program.weights if not weight.is_vector):
        expected = read_weight(checkpoint, weight)
        assert_allclose(stored_values(backend, weight), expected, rtol=1e-6, atol=1e-7)
    held = sum(held_bytes(matrix.tensors()) for matrix in backend.model.matrices)
    pairs = zip(backend.program.weights, backend.plan.weights, strict=True)
    assert held == sum(plan.shard_bytes[0] for weight, plan in pairs if not weight.is_vector)
    assert held <= 1.1 * sum(blocks.nbytes for blocks in checkpoint.blocks.values())


@pytest.mark.parametrize("shuffled", [False, True], ids=["in order", "act-order"])
@pytest.mark.parametrize("format", NARROW)
@pytest.mark.parametrize("case", ["qwen2", "deepseek_v3"])
def test_a_quantized_source_keeps_its_blocks(case, format, shuffled):
    checkpoint = RandomBlocks(case, format, shuffled)
    expected = logits_of(load(checkpoint, quant="fp32"))
    # Blocks cannot be transposed, so by default these would be rounded again.
    weights = request_for(checkpoint).program.weights
    exact = {w.name: "fp32" for w in weights if w.sources[0].transform == "transpose"}
    kept = load(checkpoint, kv="fp32", formats=exact)
    assert format in {weight.format for weight in kept.plan.weights}
    assert_allclose(logits_of(kept), expected, atol=1e-4)
    pairs = zip(logits_of(load(checkpoint, dtype="bf16")), expected, strict=True)
    assert np.median([relative_error(*pair) for pair in pairs]) < 0.03


@pytest.mark.parametrize("case", sampled(FAMILY_CASES))
def test_every_family_runs_in_every_format(case):
    model = tiny_model(case)
    expected = model.logits(TOKENS, PROMPT)
    bounds = {"fp16": 0.005, "bf16": 0.03, "q8_0": 0.04, "q8align": 0.04, "q4_0": 0.5}
    for quant, bound in bounds.items():
        pairs = zip(logits_of(load(model, quant=quant)), expected, strict=True)
        assert (
            0
            < np.median([relative_error(*pair) for pair in pairs])
            < bound_for(case, quant, bound, TOKENS)
        ), quant


@pytest.mark.parametrize("pad", [False, True])
@pytest.mark.parametrize(("quant", "kernel"), [("q4_0", "int4"), ("q8_0", "int8")])
def test_packed_matmuls_agree_with_unpacking(quant, kernel, pad):
    model = tiny_model("llama", intermediate_size=96)
    choices = {"quant": quant, "layout": WeightLayout(pad_4bit=pad)}
    packed = load(model, dtype="bf16", **choices)
    assert f"packed {kernel} matmul" in packed.fast_paths
    assert relative_error(logits_of(packed), logits_of(load(model, **choices))) < 0.03


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("format", ["fp32", "fp16", "q8align", *NARROW])
def test_the_plan_counts_the_bytes_that_are_held(format, dtype):
    if format in NARROW:
        backend = load(RandomBlocks("deepseek_v3", format), dtype=dtype)
    else:
        backend = load(tiny_model("deepseek_v3"), quant=format, dtype=dtype)
    pairs = zip(backend.program.weights, backend.plan.weights, strict=True)
    planned = sum(plan.shard_bytes[0] for weight, plan in pairs if not weight.is_vector)
    assert sum(held_bytes(matrix.tensors()) for matrix in backend.model.matrices) == planned


@pytest.mark.parametrize("kv", ["fp32", "fp16", "q8_0"])
@pytest.mark.parametrize("case", ["llama", "deepseek_v3"])
def test_the_plan_counts_the_cache(case, kv):
    backend = load(tiny_model(case), kv=kv)
    assert held_bytes(backend.model.planes(0)) == backend.plan.cache.shard_bytes[0]


@pytest.mark.parametrize("switch", OFF)
def test_each_layout_switch_changes_the_memory(switch):
    def arrangement(**on):
        quant = "q4_0" if switch == "pad_4bit" else "fp32"
        backend = load(tiny_model("llama"), quant=quant, layout=WeightLayout(**OFF | on))
        tensors = [matrix.tensors()[0] for matrix in backend.model.matrices]
        return [(tensor.shape, tensor.stride()) for tensor in tensors], logits_of(backend)

    (before, expected), (after, logits) = arrangement(), arrangement(**{switch: True})
    assert (before[-1] != after[-1]) == (switch in ("transpose_head", "pad_gemm"))
    assert (before[1] != after[1]) == (switch != "transpose_head")
    assert_allclose(logits, expected, atol=1e-3)


@pytest.mark.parametrize(
    ("case", "layers", "head"),
    [("llama", True, True), ("bloom", True, False), ("gpt2", False, False)],
)
def test_families_bring_their_own_layout(case, layers, head):
    matrices = load(tiny_model(case)).model.matrices
    transposed = [matrix.tensors()[0].is_contiguous() for matrix in matrices]
    assert (transposed[2], transposed[0 if case != "llama" else -1]) == (layers, head)


@pytest.mark.parametrize("breaks", [False, True], ids=["wrong", "raises"])
@pytest.mark.parametrize(
    ("owner", "function", "name"),
    [
        (torch.nn.functional, "scaled_dot_product_attention", fast_paths.FUSED_ATTENTION),
        (torch, "rms_norm", fast_paths.FUSED_NORM),
        (torch, "_weight_int4pack_mm_for_cpu", "packed int4 matmul"),
        (torch, "_weight_int8pack_mm", "packed int8 matmul"),
    ],
    ids=["attention", "norm", "int4", "int8"],
)
def test_a_faulty_fast_operation_is_dropped(owner, function, name, breaks, monkeypatch):
    model, monitor, real = tiny_model("llama"), Recorder(), getattr(owner, function)
    expected = logits_of(load(model, quant="q4_0"))

    def faulty(*args, **kwargs):
        if breaks:
            raise NotImplementedError("no kernel")
        return real(*args, **kwargs) * 1.1

    monkeypatch.setattr(owner, function, faulty)
    backend = load(model, monitor, quant="q4_0", dtype="bf16")
    assert [name in warning for warning in monitor.warnings] == [True]
    assert name not in backend.fast_paths
    assert relative_error(logits_of(backend), expected) < 0.03


@pytest.mark.parametrize(
    ("value", "quant"), [(np.nan, "fp32"), (np.inf, "q8align"), (1e6, "fp16"), (1e9, "q8_0")]
)
def test_unusable_weights_are_named(value, quant):
    model, name = tiny_model("llama"), "model.layers.1.mlp.up_proj.weight"
    tensors = {key: tensor.clone() for key, tensor in model.tensors.items()}
    tensors[name][3, 4] = value
    with pytest.raises(NumericError, match=name):
        load(model.variant(tensors=tensors), quant=quant)
