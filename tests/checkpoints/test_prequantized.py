from functools import partial

import gguf
import numpy as np
import pytest
import torch
import transformers

from numadeck.errors import CheckpointError
from tests.checkpoints.quantized_files import as_tensors, awq, fp8, gptq, int8, packed
from tests.checkpoints.samples import opened, read_all, refusal, write_json, write_model
from tests.support.running import TWO_SHARDS, run_logits
from tests.support.tiny_models import tiny_model, tiny_tokens

NAME = "mlp.dense_4h_to_h.weight"
METHODS = {
    "awq": (awq, "q4_1"),
    "awq-small-groups": (partial(awq, group_size=16), "int4"),
    "gptq-v1": (gptq, "q4_1"),
    "gptq-v2": (partial(gptq, checkpoint_format="gptq_v2"), "q4_1"),
    "gptq-symmetric": (partial(gptq, sym=True, group_size=-1), "q4_0"),
    "gptq-act-order": (partial(gptq, sym=True, desc_act=True, group_size=64), "q4_0"),
    "gptq-2": (partial(gptq, bits=2), "int2"),
    "gptq-3": (partial(gptq, bits=3), "int3"),
    "gptq-8": (partial(gptq, bits=8, desc_act=True), "int8"),
    "fp8-tensor": (fp8, "fp8"),
    "fp8-blocks": (partial(fp8, block=(16, 64)), "fp8"),
    "compressed-int4": (packed, "q4_0"),
    "compressed-int4-asymmetric": (partial(packed, symmetric=False, actorder=True), "q4_1"),
    "compressed-packed-int8": (partial(packed, bits=8, group_size=-1), "int8"),
    "compressed-int8": (int8, "int8"),
    "compressed-int8-asymmetric": (partial(int8, symmetric=False), "int8"),
    "compressed-fp8": (partial(fp8, compressed=True), "fp8"),
    "compressed-fp8-blocks": (partial(fp8, compressed=True, block=(16, 64)), "fp8"),
}


def write(folder, options, parts, **others):
    tensors = as_tensors(NAME.removesuffix(".weight"), parts) | others
    return write_model(folder, tensors, quantization_config=options)


def assert_matches(checkpoint, expected, start, stop):
    values = checkpoint.read_rows(NAME, start, stop)
    np.testing.assert_array_equal(values, expected[start:stop].astype(np.float32))
    if (encoding := checkpoint.tensors[NAME].encoding).startswith("q4"):
        order = checkpoint.input_order(NAME)
        blocks = checkpoint.read_blocks(NAME, start, stop)
        kept = gguf.dequantize(blocks, gguf.GGMLQuantizationType[encoding.upper()])
        # q4_1 rounds zero * scale, below 0.5 here, to fp16; q4_0 is exact.
        bound = 2.0**-13 if encoding == "q4_1" else 0
        wanted = values if order is None else values[:, order]
        assert np.abs(kept[:, : values.shape[1]] - wanted).max() <= bound


@pytest.mark.parametrize("method", METHODS)
def test_each_method_matches_plain_dequantization(tmp_path, method):
    make, encoding = METHODS[method]
    options, parts, expected = make((40, 160))
    checkpoint = opened(write(tmp_path, options, parts, norm=torch.ones(3)))
    assert set(checkpoint.tensors) - checkpoint.ignorable == {NAME, "norm"}
    assert (checkpoint.tensors[NAME].shape, checkpoint.tensors[NAME].encoding) == (
        (40, 160),
        encoding,
    )
    assert "quantization_config" not in checkpoint.config
    assert checkpoint.file_span(NAME) is None
    for start, stop in ((0, 40), (13, 35), (39, 40)):
        assert_matches(checkpoint, expected, start, stop)


@pytest.mark.parametrize("actorder", [False, True])
def test_a_width_that_fills_no_word_or_block(tmp_path, actorder):
    options, parts, expected = packed((11, 75), symmetric=False, actorder=actorder)
    assert_matches(opened(write(tmp_path, options, parts)), expected, 2, 11)


def words(value, *shape):
    return np.full(shape, value, np.uint32).view(np.int32)


def test_awqs_fixed_bit_pattern(tmp_path):
    parts = {
        "qweight": words(0x75316420, 32, 1),
        "qzeros": words(0, 1, 1),
        "scales": np.ones((1, 8)),
    }
    values = read_all(opened(write(tmp_path, {"quant_method": "awq"}, parts)), NAME)
    assert values[:, 0].tolist() == list(range(8))


@pytest.mark.parametrize(("version", "zeros"), [("gptq", 0x77777777), ("gptq_v2", 0x88888888)])
def test_gptqs_fixed_bit_patterns(tmp_path, version, zeros):
    parts = {
        "qweight": words(0xBA987654, 1, 8),
        "qzeros": words(zeros, 1, 1),
        "scales": np.ones((1, 8)),
    }
    write(tmp_path, None, parts)
    write_json(
        tmp_path / "quantize_config.json", {"bits": 4, "sym": True, "checkpoint_format": version}
    )
    assert_matches(opened(tmp_path), np.tile(np.arange(-4, 4), (8, 1)), 0, 8)


def test_compressed_tensors_fixed_bit_pattern(tmp_path):
    parts = {"weight_packed": words(0xBA987654, 1, 1), "weight_scale": np.ones((1, 1))}
    checkpoint = opened(write(tmp_path, packed((1, 8))[0], parts))
    assert_matches(checkpoint, np.arange(-4, 4)[None], 0, 1)


@pytest.mark.parametrize("name", ["mlp.gelu_impl.scales", "mlp.act.scales"])
def test_awq_activation_scales_divide_the_inputs(tmp_path, name):
    options, parts, plain = awq((8, 64))
    divisors = 2.0 ** (np.arange(64) % 5)
    checkpoint = opened(write(tmp_path, options, parts, **{name: torch.tensor(divisors)}))
    assert set(checkpoint.tensors) == {NAME}
    assert_matches(checkpoint, plain / divisors, 0, 8)


@pytest.mark.parametrize(
    ("make", "changes", "expected"),
    [
        (awq, {"quant_method": "bitsandbytes"}, "quantized with bitsandbytes"),
        (awq, {"version": "gemv"}, "'gemv'"),
        (awq, {"group_size": 64}, "has a qzeros of shape [2, 1], not [1, 1]"),
        (gptq, {"checkpoint_format": "marlin"}, "'marlin'"),
        (packed, {"format": "marlin-24"}, "marlin-24"),
        (packed, {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        (fp8, {"weight_block_size": [0, 0]}, "weight_block_size"),
    ],
)
def test_other_layouts_are_refused_by_name(tmp_path, make, changes, expected):
    options, parts, _ = make((8, 64))
    assert expected in refusal(write(tmp_path, options | changes, parts))


@pytest.mark.parametrize(
    ("changes", "groups", "expected"),
    [({"sym": True}, 0, "declared symmetric"), ({}, 9, "no scales for"), ({}, 1, "groups of 32")],
)
def test_blocks_that_would_be_wrong_are_refused(tmp_path, changes, groups, expected):
    options, parts, _ = gptq((8, 64))
    parts["g_idx"][0] = groups
    with pytest.raises(CheckpointError, match=expected):
        opened(write(tmp_path, options | changes, parts)).read_blocks(NAME, 0, 8)


@pytest.mark.parametrize(
    "method",
    [
        *("awq", "gptq-v1", "gptq-act-order", "gptq-8", "fp8-blocks"),
        *("compressed-int4-asymmetric", "compressed-int8", "compressed-fp8"),
    ],
)
def test_quantized_mixtral_runs_as_its_dequantized_twin(method):
    # Every expert is active, so that rounding cannot change which are chosen.
    sizes = {"hidden_size": 96, "intermediate_size": 128, "num_local_experts": 2}
    model, tokens = tiny_model("mixtral", **sizes), tiny_tokens(12)
    quantized, plain = {}, model.tensors
    for name, tensor in model.tensors.items():
        if "_proj" in name or "experts" in name:
            options, parts, values = METHODS[method][0](tuple(tensor.shape))
            quantized |= as_tensors(name.removesuffix(".weight"), parts)
            plain[name] = torch.tensor(values, dtype=torch.float32)
        else:
            quantized[name] = tensor
    twin = transformers.AutoModelForCausalLM.from_pretrained(model.variant(tensors=plain).path)
    expected = twin(torch.tensor([tokens])).logits[0].detach().numpy()
    path = model.variant(model.config | {"quantization_config": options}, quantized).path
    np.testing.assert_allclose(run_logits(path, tokens), expected, atol=1e-3)
    kept = run_logits(path, tokens, quant="auto", **TWO_SHARDS)
    # Activations are rounded to 8 bits on this path; a wrong layout errs by about 100%.
    assert np.linalg.norm(kept - expected) < 0.05 * np.linalg.norm(expected)
