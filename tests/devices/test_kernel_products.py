"""The Triton products against the gguf package: on a GPU if there is one, else interpreted."""

from functools import partial

import gguf
import numpy as np
import pytest
import torch

from numadeck.architectures.operations import Clamp
from numadeck.backends.torch.layers import ACTIVATIONS
from numadeck.backends.torch.planes import PlanarMatrix
from numadeck.formats import FORMATS
from numadeck.planning.torch_footprint import planar_row_bytes
from tests.devices.kernels import DEVICE
from tests.devices.running import relative_error
from tests.support.blocks import BLOCK_FORMATS, gguf_type, random_blocks

products = pytest.importorskip("numadeck.backends.torch.kernels.products")
Ending, Stack = products.Ending, products.Stack
RANDOM = np.random.default_rng(0)


def matrix_of(format, rows, columns, row_factors=None):
    """With its values."""
    if format in BLOCK_FORMATS:
        stored = random_blocks(format, rows, columns, RANDOM)
        values = gguf.dequantize(stored, gguf_type(format))[:, :columns]
    elif format == "q8align":
        codes = RANDOM.integers(-127, 128, (rows, -(-columns // 32), 32), np.int8)
        scales = RANDOM.uniform(0, 1e-3, (*codes.shape[:2], 1)).astype(np.float32)
        stored = np.concatenate((codes.view(np.uint8), scales.view(np.uint8)), 2).reshape(rows, -1)
        values = (codes * scales).reshape(rows, -1)[:, :columns]
    else:
        values = stored = RANDOM.integers(-128, 128, (rows, columns)).astype(np.float32) / 1024
    matrix = PlanarMatrix.empty(
        format, rows, columns, partial(torch.empty, device=DEVICE), row_factors
    )
    matrix.fill(0, torch.from_numpy(stored).to(DEVICE))
    return matrix, torch.from_numpy(values).to(DEVICE)


def normal(*shape):
    return torch.from_numpy(RANDOM.standard_normal(shape, np.float32)).to(DEVICE)


def error(found, expected):
    return relative_error(found.float().cpu().numpy(), expected.cpu().numpy())


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_multiplies_as_gguf_decodes_it(format):
    columns = 768 if FORMATS[format].block_values == 256 else 333
    matrix, values = matrix_of(format, 37, columns)
    held = sum(plane.nbytes for plane in matrix.tensors())
    assert (
        held
        == 37 * planar_row_bytes(format, columns)
        <= 1.1 * 37 * FORMATS[format].row_bytes(columns)
    )
    assert error(matrix.read(slice(None), torch.float32), values) < 1e-6
    picked = torch.tensor([36, 0, 36], device=DEVICE)
    assert error(products.unpack(matrix, picked, torch.float32), values[picked]) < 1e-6
    for tokens in (1, 3, 70):
        x = normal(tokens, columns + 5)[:, 5:]
        assert error(products.multiply(x, matrix, Ending()), x @ values.t()) < 2e-5, tokens


@pytest.mark.parametrize("tokens", [1, 5, 33, 70])
@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 2e-5), (torch.float16, 4e-3)])
def test_gates_biases_factors_and_residuals_are_fused(tokens, dtype, bound):
    factors = normal(2 * 21, 1).abs()
    matrix, values = matrix_of("q5_0", 2 * 21, 4200, factors)  # Several tiles, and a part of one.
    x, bias, residual = normal(tokens, 4200).to(dtype), normal(2 * 21), normal(tokens, 21).to(dtype)
    gate, up = (x.float() @ (values * factors).t() + bias).chunk(2, 1)
    gate, up = gate.clamp(max=2), up.clamp(-2, 2) + 1
    expected = 0.3 * gate * (1.7 * gate).sigmoid() * up + residual
    ending = Ending(bias, "silu", True, Clamp(2.0, 1.7, 1.0), 0.3, residual)
    assert error(products.multiply(x, matrix, ending), expected) < bound


@pytest.mark.parametrize("size", [1e-9, 1e12])
def test_the_reading_of_fields_as_floats_spares_tiny_and_huge_inputs(size):
    matrix, values = matrix_of("q6_k", 5, 256)
    x = normal(1, 256) * size
    assert error(products.multiply(x, matrix, Ending()), x @ values.t()) < 2e-5


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_match_torch(activation):
    x = torch.cat((normal(1, 500) * 3, normal(1, 500) * 60), 1)
    found = products.end(x, Ending(activation=activation, scale=2.0))
    torch.testing.assert_close(found, 2 * ACTIVATIONS[activation](x), atol=2e-6, rtol=2e-4)


def test_each_slot_takes_its_inputs_in_its_own_experts_order():
    x, orders = normal(3, 2105)[:, 5:], normal(5, 2100).argsort().int()
    chosen = torch.tensor([[4, 0], [2, 4], [0, 1]], dtype=torch.int32, device=DEVICE)
    expected = x.repeat_interleave(2, 0).gather(1, orders[chosen.flatten()].long())
    assert torch.equal(products.reordered(x, orders, Stack(5, chosen, 2)), expected)
    assert torch.equal(products.reordered(x, orders[3]), x[:, orders[3]])


@pytest.mark.parametrize("format", ["q4_0", "q6_k", "iq2_s", "bf16"])
def test_each_slot_meets_its_own_expert(format):
    from numadeck.backends.torch.kernels.routing import group

    matrix, values = matrix_of(format, 2 * 5 * 13, 256)
    x = normal(21, 256)
    chosen = torch.from_numpy(RANDOM.choice([0, 0, 0, 2, 4], (21, 2))).to(DEVICE, torch.int32)
    gate, up = (torch.einsum("tc,tkrc->tkr", x, own[chosen]) for own in values.view(2, 5, 13, -1))
    expected, stack = (gate.relu() * up).flatten(0, 1), Stack(5, chosen, 2)
    ending = Ending(None, "relu", True)
    assert error(products.multiply_each(x[:3], matrix, ending, stack), expected[:6]) < 2e-5
    found = products.multiply_together(x, matrix, ending, stack, group(chosen, 5))
    assert error(found, expected) < 2e-5
