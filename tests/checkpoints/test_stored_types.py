"""Whole models in each of GGUF's types, and in 4-bit floats, against their decoded twins."""

import gguf
import numpy as np
import pytest
import torch
import transformers

from numadeck.errors import CheckpointError
from tests.checkpoints.gguf_files import renamed_tensors, write_renamed
from tests.checkpoints.quantized_files import as_tensors
from tests.checkpoints.samples import write_json
from tests.export.exporting import TOKENS, export, loaded, logits, logits_of
from tests.support.blocks import BLOCK_FORMATS, WIDE, gguf_type, random_blocks
from tests.support.tiny_models import tiny_model

SIZES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def write_blocks(folder, format, factors=False):
    """A model whose matrices are random blocks, and the same in fp32."""
    model, random = tiny_model("mixtral", **WIDE, num_local_experts=2), np.random.default_rng(0)
    blocks, plain = {}, renamed_tensors(model.config, model.tensors)
    for name, values in plain.items():
        blocks[name] = values
        if values.ndim > 1 and "gate_inp" not in name:
            *outer, columns = values.shape
            blocks[name] = random_blocks(format, np.prod(outer), columns, random).reshape(
                *outer, -1
            )
            plain[name] = gguf.dequantize(blocks[name], gguf_type(format))
            if factors:
                own = random.uniform(0.3, 1, values.shape[:-2] or 1).astype(np.float32)
                blocks[name.replace("weight", "scale")] = own
                plain[name] = plain[name] * own.reshape(*values.shape[:-2], 1, 1)
    return [
        write_renamed(folder / f"{name}.gguf", "llama", model.config, tensors, {}, format)
        for name, tensors in (("blocks", blocks), ("plain", plain))
    ]


def formats_in(runner):
    return {each.format for each in runner.preview.review.plan.weights} - {"fp32"}


@pytest.mark.parametrize("format", BLOCK_FORMATS)
def test_a_file_keeps_its_type_and_splits_and_batches_change_no_bit(tmp_path, format):
    path, twin = write_blocks(tmp_path, format)
    with loaded(path) as runner:
        review, whole = runner.preview.review, logits(runner)
        assert formats_in(runner) == {format}
    assert review.fit.weight_bytes < 1.1 * path.stat().st_size
    assert review.choices["quant"].reason == "a quantized source keeps its formats"
    assert relative_error(whole, logits_of(twin)) < 0.05  # Activations are rounded to 8 bits.
    np.testing.assert_array_equal(logits_of(path, nodes="0,0", threads=2, batch=7), whole)
    np.testing.assert_array_equal(logits_of(path, batch=1), whole)


def test_a_type_without_kernels_is_said_to_be_widened(tmp_path):
    model = tiny_model(**WIDE)
    tensors = renamed_tensors(model.config, model.tensors)
    name = "blk.0.ffn_up.weight"
    tensors[name] = gguf.quantize(tensors[name], gguf_type("tq2_0"))
    path = write_renamed(tmp_path / "a.gguf", "llama", model.config, tensors, {}, "tq2_0")
    with loaded(path) as runner:
        review = runner.preview.review
    assert "tq2_0 tensors become q8_0" in review.choices["quant"].reason
    assert [each.source_encoding for each in review.conversions if each.kind == "widened"] == [
        "tq2_0"
    ]


def test_nvfp4_factors_apply_on_both_backends_and_survive_an_export(tmp_path):
    path, twin = write_blocks(tmp_path, "nvfp4", factors=True)
    expected = logits_of(twin, kv="fp32")
    on_torch = logits_of(path, backend="torch", dtype="fp32", kv="fp32")
    np.testing.assert_allclose(on_torch, expected, atol=1e-3)
    _, native = export(path, tmp_path / "again.gguf")
    assert relative_error(native, expected) < 0.05
    assert relative_error(logits_of(tmp_path / "again.gguf"), expected) < 0.05


def float4_layer(shape, layout, random):
    """Its stored parts and its values, from the definitions of E2M1, E4M3 and E8M0."""
    codes = random.integers(0, 16, shape, np.uint8)
    pairs = codes[:, ::2] | codes[:, 1::2] << 4
    values = np.where(codes < 8, SIZES[codes % 8], -SIZES[codes % 8])
    if layout == "mxfp4":
        powers = random.integers(119, 123, (shape[0], shape[1] // 32), np.uint8)
        scales = np.repeat(2.0 ** (powers - 127.0), 32, axis=1)
        return {"weight_packed": pairs, "weight_scale": powers}, values * scales
    scales = torch.tensor(random.uniform(1, 400, (shape[0], shape[1] // 16)))
    scales, whole = scales.to(torch.float8_e4m3fn), np.float32(random.uniform(5e-5, 1e-4))
    values = values * np.repeat(scales.float().numpy(), 16, axis=1) * whole
    if layout == "nvfp4":
        own = {"weight_packed": pairs, "weight_global_scale": np.array([1 / whole], np.float32)}
        return own | {"weight_scale": scales, "input_global_scale": np.ones(1, "f4")}, values
    own = {"weight": pairs, "weight_scale_2": whole, "input_scale": np.float32(1)}
    return own | {"weight_scale": scales}, values


def write_float4(layout, change=lambda parts: parts):
    sizes = {"hidden_size": 96, "intermediate_size": 128, "num_local_experts": 2}
    model, random = tiny_model("mixtral", **sizes), np.random.default_rng(0)
    stored, plain = {}, model.tensors
    for name, tensor in model.tensors.items():
        if "_proj" in name or "experts" in name:
            parts, values = float4_layer(tuple(tensor.shape), layout, random)
            stored |= as_tensors(name.removesuffix(".weight"), change(parts))
            plain[name] = torch.tensor(values, dtype=torch.float32)
        else:
            stored[name] = tensor
    if layout == "modelopt":
        path = model.variant(tensors=stored).path
        write_json(path / "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}})
    else:
        weights = {"num_bits": 4, "type": "float", "group_size": 32 if layout == "mxfp4" else 16}
        options = {"quant_method": "compressed-tensors", "format": f"{layout}-pack-quantized"}
        options["config_groups"] = {"group_0": {"weights": weights}}
        path = model.variant(model.config | {"quantization_config": options}, stored).path
    return path, model.variant(tensors=plain).path


@pytest.mark.parametrize("layout", ["mxfp4", "nvfp4", "modelopt"])
def test_safetensors_of_4_bit_floats_are_kept(layout):
    path, twin = write_float4(layout)
    reference = transformers.AutoModelForCausalLM.from_pretrained(twin)
    expected = reference(torch.tensor([TOKENS])).logits[0].detach().numpy()
    np.testing.assert_allclose(logits_of(path, quant="fp32", kv="fp32"), expected, atol=1e-3)
    for settings in ({"nodes": "0,0", "threads": 2}, {"backend": "torch", "dtype": "fp32"}):
        with loaded(path, **settings) as runner:
            assert ("mxfp4" if layout == "mxfp4" else "nvfp4") in formats_in(runner)
            assert relative_error(logits(runner), expected) < 0.05


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda parts: parts | {"weight_scale": parts["weight_scale"][:, 1:].clone()}, "not fit"),
        (lambda parts: {k: v for k, v in parts.items() if k != "weight_scale"}, "lacks its scales"),
    ],
)
def test_damaged_4_bit_floats_are_refused(change, expected):
    with pytest.raises(CheckpointError, match=expected):
        logits_of(write_float4("nvfp4", change)[0])
