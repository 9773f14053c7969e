"""The one table of number formats. A new format needs a row here, its name below, and kernels."""

from dataclasses import dataclass
from typing import Literal, get_args

# Plain floats, which are also what torch computes in.
Dtype = Literal["fp32", "fp16", "bf16"]
# What weights can be rounded to.
Quant = Literal["fp32", "fp16", "bf16", "q8_0", "q4_0", "q8align"]
# Formats beyond `Quant` are only ever kept from a quantized source.
Format = Quant | Literal["q4_1", "q4_k", "q6_k", "mxfp4"]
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

    @property
    def is_plain(self) -> bool:
        return self.block_values == 1

    @property
    def is_quant(self) -> bool:
        return self.name in QUANTS

    @property
    def is_kv(self) -> bool:
        return self.name in KV_FORMATS

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.block_bytes / self.block_values

    def row_bytes(self, columns: int) -> int:
        """A last, partial block takes the room of a whole one."""
        return -(-columns // self.block_values) * self.block_bytes


# Narrowest first. The columns: values and bytes of a block, bits, and GGUF's two codes.
_ROWS = (
    FormatInfo("mxfp4",   32,  17,  4,  39,   38,
               "4-bit floats in blocks, each scaled by a power of two."),
    FormatInfo("q4_0",    32,  18,  4,  2,    2,
               "4-bit blocks: the smallest and fastest, at some cost in quality.", ("q4",)),
    FormatInfo("q4_k",    256, 144, 4,  12,   15,
               "4-bit blocks whose scales and offsets are quantized too."),
    FormatInfo("q4_1",    32,  20,  4,  3,    3,
               "4-bit blocks, each with a scale and an offset."),
    FormatInfo("q6_k",    256, 210, 6,  14,   18,
               "6-bit blocks whose scales are quantized too."),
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
