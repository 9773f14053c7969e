"""The one table of number formats. A new format needs a row here, its name below, and kernels."""

from dataclasses import dataclass
from typing import Literal, get_args

# Plain floats, which are also what torch computes in.
Dtype = Literal["fp32", "fp16", "bf16"]
# What weights can be rounded to.
Quant = Literal[
    "fp32", "fp16", "bf16", "q8_0", "q4_0", "q8align",
    "q6_k", "q5_k", "q5_0", "q4_k", "iq4_nl", "iq4_xs", "mxfp4", "q3_k",
]  # fmt: skip
# Formats beyond `Quant` are only ever kept from a quantized source.
Format = Quant | Literal[
    "q5_1", "q4_1", "nvfp4", "q2_k",
    "iq3_s", "iq3_xxs", "iq2_s", "iq2_xs", "iq2_xxs", "iq1_m", "iq1_s",
]  # fmt: skip
KvFormat = Literal["fp32", "fp16", "q8_0"]

QUANTS: tuple[Quant, ...] = get_args(Quant)
KV_FORMATS: tuple[KvFormat, ...] = get_args(KvFormat)


@dataclass(frozen=True, slots=True)
class FormatInfo:
    """A row of a matrix is a run of blocks. A plain float is a block of one value."""

    name: Format  # Also its label.
    block_values: int
    block_bytes: int
    bits: int  # Of one value, without its share of the block's scales.
    gguf_type: int | None  # None where GGUF has no such type.
    gguf_file_type: int | None  # What labels a file that is mostly in this format.
    description: str
    aliases: tuple[str, ...] = ()
    # The mean square error of rounding normal values, as a share of theirs. Only for the formats
    # whose scales are searched for, which are those that calibration improves.
    error: float = 0.0
    fallback: Quant | None = None  # For rows that are no whole number of its large blocks.

    @property
    def is_plain(self) -> bool:
        return self.block_values == 1

    @property
    def is_quant(self) -> bool:
        return self.name in QUANTS

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.block_bytes / self.block_values

    @property
    def has_codebook(self) -> bool:
        return self.name.startswith("iq") and self.bits < 4

    def for_width(self, columns: int) -> Format:
        return self.fallback if self.fallback and columns % self.block_values else self.name

    def row_bytes(self, columns: int) -> int:
        """A last, partial block takes the room of a whole one."""
        return -(-columns // self.block_values) * self.block_bytes


# Narrowest first. The columns: values and bytes of a block, bits, and GGUF's two codes.
_ROWS = (
    FormatInfo("iq1_s",   256, 50,  1,  19,   24, "Runs of eight ternary values from a codebook."),
    FormatInfo("iq1_m",   256, 56,  1,  29,   31, "iq1_s with twice the scales."),
    FormatInfo("iq2_xxs", 256, 66,  2,  16,   19, "Runs of eight from a codebook of 256."),
    FormatInfo("iq2_xs",  256, 74,  2,  17,   20, "Runs of eight from a codebook of 512."),
    FormatInfo("iq2_s",   256, 82,  2,  22,   28, "Runs of eight from a codebook of 1,024."),
    FormatInfo("q2_k",    256, 84,  2,  10,   10, "2-bit blocks with scales and offsets."),
    FormatInfo("iq3_xxs", 256, 98,  3,  18,   23, "Runs of four from a codebook of 256."),
    FormatInfo("iq3_s",   256, 110, 3,  21,   26, "Runs of four from a codebook of 512."),
    FormatInfo("q3_k",    256, 110, 3,  11,   12,
               "3-bit blocks: for a model that fits no other way.", (), 0.0207, "iq4_nl"),
    FormatInfo("mxfp4",   32,  17,  4,  39,   38,
               "4-bit floats in blocks, each scaled by a power of two.", (), 0.0125),
    FormatInfo("iq4_xs",  256, 136, 4,  23,   30,
               "iq4_nl with quantized scales: the best of its size.", (), 0.0055, "iq4_nl"),
    FormatInfo("q4_0",    32,  18,  4,  2,    2,
               "4-bit blocks: the fastest, at some cost in quality.", ("q4",), 0.0065),
    FormatInfo("iq4_nl",  32,  18,  4,  20,   25,
               "4-bit blocks whose levels lie closest together around zero.", (), 0.0054),
    FormatInfo("q4_k",    256, 144, 4,  12,   15,
               "4-bit blocks with quantized scales and offsets.", (), 0.0051, "iq4_nl"),
    FormatInfo("nvfp4",   64,  36,  4,  40,   39,
               "4-bit floats, with an 8-bit float as the scale of every 16."),
    FormatInfo("q4_1",    32,  20,  4,  3,    3,
               "4-bit blocks, each with a scale and an offset."),
    FormatInfo("q5_0",    32,  22,  5,  6,    8,
               "5-bit blocks: a quarter of q4_0's loss.", (), 0.0016),
    FormatInfo("q5_k",    256, 176, 5,  13,   17,
               "5-bit blocks with quantized scales and offsets: little loss.", (), 0.00128, "q5_0"),
    FormatInfo("q5_1",    32,  24,  5,  7,    9,
               "5-bit blocks, each with a scale and an offset."),
    FormatInfo("q6_k",    256, 210, 6,  14,   18,
               "6-bit blocks with quantized scales: a very small loss.", (), 0.00029, "q8_0"),
    FormatInfo("q8_0",    32,  34,  8,  8,    7,
               "8-bit blocks: close to lossless.", ("q8",)),
    FormatInfo("q8align", 32,  36,  8,  None, None,
               "8-bit blocks aligned to cache lines, with fp32 scales.", ("q8_align",)),
    FormatInfo("fp16",    1,   2,   16, 1,    1,
               "Plain half precision.", ("float16", "f16", "half")),
    FormatInfo("bf16",    1,   2,   16, 30,   32,
               "Plain bfloat16, as most models are published.", ("bfloat16",)),
    FormatInfo("fp32",    1,   4,   32, 0,    0,
               "Plain single precision: the reference.", ("float32", "f32", "full")),
)  # fmt: skip

# Keyed by `str`, so that a checkpoint's encoding can be looked up as it is.
FORMATS: dict[str, FormatInfo] = {row.name: row for row in _ROWS}
PLAIN_FORMATS: tuple[Dtype, ...] = get_args(Dtype)
ALIASES: dict[str, Format] = {alias: row.name for row in _ROWS for alias in row.aliases}


def row_bytes(format: Format, columns: int) -> int:
    return FORMATS[format].row_bytes(columns)
