import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from numadeck import _native
from numadeck.formats import FORMATS
from numadeck.planning.footprint import round_up
from tests.native.matrices import DONE, ISAS, LoneMatrix, dequantized, gguf_type

ENCODED = ["fp32", "fp16", "bf16", "q8_0", "q8align", "q4_0"]


def awkward_weights():
    values = np.random.default_rng(0).normal(0, 0.1, (37, 256)).astype(np.float32)
    # bf16 values often tie for a block's extreme, and often fall exactly between two levels.
    values[:20] = (values[:20].view(np.uint32) & 0xFFFF0000).view(np.float32)
    values[20] = 0
    values[21] = 60000
    values[22] = np.resize([-3, 3], 256)
    values[23] = np.resize([3, -3], 256)
    values[24] = np.resize([127, 0.5, -0.5, 1.5, 2.5, np.nextafter(0.5, 0, dtype="f4")], 256)
    values[25] *= 1e-6
    return values


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("format", ["q8_0", "q4_0", "fp16", "bf16"])
def test_blocks_equal_those_of_the_gguf_package(format, isa):
    values = awkward_weights()
    matrix = LoneMatrix(format, *values.shape, isa)
    assert matrix.load(values) == DONE
    expected = gguf.quantize(values, gguf_type(format)).view(np.uint8)
    np.testing.assert_array_equal(matrix.blocks(), expected)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    arrays(
        np.float32,
        st.tuples(st.integers(1, 3), st.integers(1, 100)),
        elements=st.floats(-65504, 65504, width=16),
    ),
    st.sampled_from(["q8_0", "q4_0"]),
)
def test_any_rows_quantize_as_gguf_does_once_padded(values, format):
    padded = np.pad(values, ((0, 0), (0, -values.shape[1] % 32)))
    expected = gguf.quantize(padded, gguf_type(format))
    np.testing.assert_array_equal(_native.quantize(values, format), expected)


def loaded_matrix(format, rows, columns, isa, random):
    matrix = LoneMatrix(format, rows, columns, isa)
    if format in ENCODED:
        assert matrix.load(random.normal(0, 1, (rows, columns)).astype(np.float32)) == DONE
        return matrix
    values, size = FORMATS[format].block_values, FORMATS[format].block_bytes
    blocks = random.integers(0, 256, (rows, round_up(columns, values) // values, size), np.uint8)
    if format == "mxfp4":
        blocks[..., 0] = random.integers(115, 130, blocks.shape[:2])
    else:
        scales = blocks[..., slice(208, 210) if format == "q6_k" else slice(0, 4)]
        scales.view(np.float16)[:] = random.normal(0, 0.01, blocks.shape[:2])[..., None]
    assert matrix.load(blocks.reshape(rows, -1), format) == DONE
    np.testing.assert_array_equal(matrix.blocks(), blocks.reshape(rows, -1))
    return matrix


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("rows", "columns", "tokens"), [(1, 72, 1), (17, 512, 5), (150, 768, 19)])
def test_product_matches_float64(format, rows, columns, tokens, isa):
    random = np.random.default_rng(rows)
    matrix = loaded_matrix(format, rows, columns, isa, random)
    weights = dequantized(matrix.blocks(), format)[:, :columns].astype(np.float64)
    # Whole numbers that reach 127 in every block lose nothing to activation quantization.
    inputs = random.integers(-127, 128, (tokens, columns)).astype(np.float32)
    inputs[:, ::32] = 127
    inputs[0] = -127
    inputs *= 1024  # Beyond fp16.
    bound = (columns + 64) * 2.0**-24 * (abs(inputs) @ abs(weights).T)
    assert (abs(matrix.times(inputs) - inputs @ weights.T) <= bound).all()


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("format", ["q8_0", "q8align", "q4_0"])
@pytest.mark.parametrize("sign", [1, -1])
def test_blocks_of_extremes_do_not_saturate(format, sign, isa):
    values = np.full((16, 64), 127, np.float32)
    values[:, 0] = 127 * sign
    matrix = LoneMatrix(format, 16, 64, isa)
    matrix.load(values)
    inputs = np.full((6, 64), 127, np.float32)
    expected = inputs @ dequantized(matrix.blocks(), format).T
    np.testing.assert_allclose(matrix.times(inputs), expected, rtol=1e-6)


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize(
    ("format", "value", "result"),
    [
        *[(format, bad, "not_finite") for format in ENCODED for bad in (np.nan, -np.inf)],
        ("fp16", 70000, "too_large"),
        ("q4_0", 1e6, "too_large"),
        ("q8_0", 1e7, "too_large"),
        ("q4_0", 70000, "done"),
        ("q8align", 1e30, "done"),
    ],
)
def test_values_that_a_format_cannot_hold_are_refused(format, value, result, isa):
    values = np.ones((20, 41), np.float32)
    values[19, 40] = value
    assert LoneMatrix(format, 20, 41, isa).load(values).name == result


@pytest.mark.parametrize("isa", ISAS)
def test_importance_lowers_the_error_where_inputs_are_large(isa):
    random = np.random.default_rng(1)
    values = random.normal(0, 1, (64, 256)).astype(np.float32)
    importance = random.lognormal(0, 2, 256).astype(np.float32)

    def weighted_errors(**options):
        matrix = LoneMatrix("q4_0", *values.shape, isa)
        matrix.load(values, **options)
        return (dequantized(matrix.blocks(), "q4_0") - values) ** 2 @ importance

    assert (weighted_errors(importance=importance) < weighted_errors()).all()
