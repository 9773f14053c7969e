import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from numadeck import _native
from numadeck.formats import FORMATS, QUANTS
from numadeck.planning import footprint
from tests.native.matrices import DONE, ISAS, LoneMatrix, dequantized
from tests.support.blocks import BLOCK_FORMATS, gguf_type, random_blocks, scale_bytes

SEARCHED = [name for name, row in FORMATS.items() if row.error]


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
    if format not in BLOCK_FORMATS:
        assert matrix.load(random.normal(0, 1, (rows, columns)).astype(np.float32)) == DONE
        return matrix
    blocks = random_blocks(format, rows, columns, random)
    assert matrix.load(blocks, format) == DONE
    np.testing.assert_array_equal(matrix.blocks(), blocks)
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
@pytest.mark.parametrize("format", BLOCK_FORMATS)
def test_every_value_decodes_as_in_the_gguf_package_alone_or_in_a_batch(format, isa):
    # 65,536 runs of eight: each of the largest codebook's 2,048 entries comes about 32 times.
    matrix = loaded_matrix(format, 2048, 256, isa, np.random.default_rng(0))
    expected, inputs = dequantized(matrix.blocks(), format), 127 * np.eye(256, dtype=np.float32)
    found = matrix.times(inputs)
    bound = 1e-6 * abs(expected).max(axis=1, keepdims=True)
    assert (abs(found.T / 127 - expected) <= bound).all()
    mixed = np.random.default_rng(1).normal(0, 1, (9, 256)).astype(np.float32)
    together = matrix.times(mixed)
    for count in (1, 2, 3, 4):
        np.testing.assert_array_equal(matrix.times(mixed[:count]), together[:count])


@pytest.mark.parametrize("format", [name for name in BLOCK_FORMATS if FORMATS[name].has_codebook])
def test_those_bytes_reach_every_entry_of_a_codebook(format, monkeypatch):
    blocks = random_blocks(format, 2048, 256, np.random.default_rng(0))
    kind, taken, take = getattr(gguf.quants, format.upper()), set(), np.take_along_axis

    def note(table, indices, axis):
        if table is kind.grid:
            taken.update(np.unique(indices))
        return take(table, indices, axis)

    monkeypatch.setattr(np, "take_along_axis", note)
    dequantized(blocks, format)
    assert len(taken) == kind.grid_shape[0]


@pytest.mark.parametrize("format", BLOCK_FORMATS)
def test_a_matrix_takes_no_more_than_a_tenth_beyond_its_stored_size(format):
    values, size = gguf.GGML_QUANT_SIZES[gguf_type(format)]
    assert footprint.matrix_bytes(format, 2048, 2048) <= 1.1 * 2048 * 2048 / values * size
    assert FORMATS[format].gguf_type == gguf_type(format)


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("format", SEARCHED)
def test_rounding_errs_as_the_table_says(format, isa):
    values = np.random.default_rng(0).normal(0, 1, (64, 1024)).astype(np.float32)
    matrix = LoneMatrix(format, *values.shape, isa)
    assert matrix.load(values, importance=np.ones(1024, np.float32)) == DONE
    error = np.square(dequantized(matrix.blocks(), format) - values).mean()
    assert error == pytest.approx(FORMATS[format].error, rel=0.03)


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("format", SEARCHED)
def test_awkward_rows_are_rounded_well_and_alike_everywhere(format, isa):
    values = awkward_weights()
    matrix = LoneMatrix(format, *values.shape, isa)
    assert matrix.load(values) == DONE
    np.testing.assert_array_equal(matrix.blocks(), _native.quantize(values, format))
    errors = np.square(dequantized(matrix.blocks(), format) - values).mean(axis=1)
    # Row 25 is below what a scale in half precision can hold.
    assert (errors <= 0.04 * np.square(values).mean(axis=1) + 1e-13).all()


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("format", BLOCK_FORMATS)
@pytest.mark.parametrize("byte", [0x00, 0x7F, 0xFF])
def test_the_largest_codes_do_not_saturate(format, byte, isa):
    blocks = random_blocks(format, 16, 256, np.random.default_rng(0))
    ones = np.where(scale_bytes(format, blocks.shape), blocks, np.uint8(byte))
    matrix = LoneMatrix(format, 16, 256, isa)
    assert matrix.load(ones, format) == DONE
    weights = dequantized(ones, format).astype(np.float64)
    for count in (1, 6):
        inputs = np.full((count, 256), 127, np.float32)
        bound = 1e-5 * (inputs @ abs(weights).T) + 1e-4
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
        *[(format, bad, "not_finite") for format in QUANTS for bad in (np.nan, -np.inf)],
        ("fp16", 70000, "too_large"),
        ("q4_0", 1e6, "too_large"),
        *[(format, 1e10, "too_large") for format in SEARCHED if format != "mxfp4"],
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
@pytest.mark.parametrize("format", SEARCHED)
def test_importance_lowers_the_error_where_inputs_are_large(format, isa):
    random = np.random.default_rng(1)
    values = random.normal(0, 1, (64, 256)).astype(np.float32)
    importance = random.lognormal(0, 2, 256).astype(np.float32)

    def weighted_errors(**options):
        matrix = LoneMatrix(format, *values.shape, isa)
        matrix.load(values, **options)
        return (dequantized(matrix.blocks(), format) - values) ** 2 @ importance

    weighted, plain = weighted_errors(importance=importance), weighted_errors()
    assert weighted.sum() < (1 if format == "mxfp4" else 0.7) * plain.sum()
    assert format != "q4_0" or (weighted < plain).all()
