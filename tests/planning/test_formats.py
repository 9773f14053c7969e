"""The table of formats, against the gguf package and the native module."""

from typing import get_args

import gguf
import numpy as np
import pytest

from numadeck import _native, formats
from numadeck.formats import FORMATS, FormatInfo
from tests.native.matrices import gguf_type

IN_GGUF = [row for row in FORMATS.values() if row.gguf_type is not None]


def test_the_types_name_the_rows():
    quants, kept = get_args(formats.Format)
    assert sorted(get_args(quants) + get_args(kept)) == sorted(FORMATS)
    assert {name for name, row in FORMATS.items() if row.is_plain} == set(formats.PLAIN_FORMATS)
    assert set(formats.KV_FORMATS) <= set(formats.QUANTS)


@pytest.mark.parametrize("row", IN_GGUF, ids=lambda row: row.name)
def test_a_row_agrees_with_the_gguf_package(row: FormatInfo):
    kind = gguf.GGMLQuantizationType(row.gguf_type)
    assert kind == gguf_type(row.name)
    assert gguf.GGML_QUANT_SIZES[kind] == (row.block_values, row.block_bytes)
    label = gguf.LlamaFileType(row.gguf_file_type).name
    assert label in {
        f"{start}_{kind.name}{end}" for start in ("ALL", "MOSTLY") for end in ("", "_M", "_MOE")
    }


def test_a_format_without_a_gguf_type_is_unknown_to_gguf():
    others = {name.upper() for name, row in FORMATS.items() if row not in IN_GGUF}
    assert not others & gguf.GGMLQuantizationType.__members__.keys()


def test_scales_cost_at_most_one_bit_a_weight():
    assert all(0 <= row.bits_per_weight - row.bits <= 1 for row in FORMATS.values())


@pytest.mark.parametrize("name", ["q4_0", "q8_0"])
def test_the_native_module_writes_rows_of_that_size(name):
    blocks = _native.quantize(np.ones((3, 96), np.float32), name)
    assert blocks.shape == (3, formats.row_bytes(name, 96))
