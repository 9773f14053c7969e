"""How the torch backend stores weights, and the bytes that it takes. Never imports torch."""

from dataclasses import dataclass
from typing import Literal

from numadeck.architectures.operations import Attend, Embed, PagedCache, ProjectHeads, RouteExperts
from numadeck.architectures.program import Program
from numadeck.architectures.recurrent import Average, Convolve, Recurrent
from numadeck.architectures.sparse import AttendSparse, Choose
from numadeck.architectures.weights import Weight
from numadeck.formats import FORMATS, row_bytes
from numadeck.hardware.devices import ResolvedDevice
from numadeck.planning.footprint import round_up
from numadeck.planning.plan import PAGE
from numadeck.settings import Dtype, Format, KvFormat, Settings

# Rows and columns come in these multiples for the packed int4 matmul; with the wider columns it
# runs its fastest tiling.
INT4_ROWS, INT4_COLUMNS = 32, 128
FOUR_BIT_FORMATS = tuple(name for name, format in FORMATS.items() if format.bits == 4)
MOST_SCORES = 1 << 24  # That attention to chosen entries works out at a time.
# A step of few rows is cut into so many programs, to occupy every multiprocessor of a GPU. At most
# so many share one softmax, and each leaves at most so many sums.
PROGRAMS, MOST_SPLITS, _SPLIT_SUMS = 256, 32, 16 * (256 + 1)
_PAD = 32
_PACKED_FORMATS = ("q8_0", "q8align", "q4_0", "q4_1", "q4_k")
_SUPER_BLOCK_BYTES = {"q4_k": 148}  # Its 6-bit scales are held as whole bytes.
# By format, the bytes of a block in the planes of the Triton kernels, where they differ.
_PLANE_BYTES = {"q4_k": 148, "q5_k": 180, "iq4_xs": 138, "mxfp4": 18}

Kernel = Literal["int4", "int8"]


@dataclass(frozen=True, slots=True)
class Storage:
    """One matrix as it lies on the device. `rows` and `columns` include zero padding."""

    format: Format
    rows: int
    columns: int
    transposed: bool = False
    pad_stride: bool = False
    kernel: Kernel | None = None  # The packed matmul that serves it, if that passes its check.
    is_planar: bool = False  # Laid out for the Triton kernels.


def packed_kernels(kind: str, dtype: Dtype) -> tuple[Kernel, ...]:
    """torch's packed matmuls that are worth using. On the CPU only bf16 ones are vectorised."""
    if kind == "cpu" and dtype == "bf16":
        return "int4", "int8"
    return ("int4",) if kind == "mps" or (kind, dtype) == ("cuda", "bf16") else ()


def padded_stride(length: int) -> int:
    """An aligned length that is no large power of two, whose rows would share cache sets."""
    return round_up(length, 2 * _PAD) + _PAD


def unpack_limit(kind: str) -> int:
    """The most weights that are unpacked at a time. On the CPU they should stay in cache."""
    return 1 << 20 if kind == "cpu" else 1 << 25


def storage_of(
    weight: Weight,
    format: Format,
    program: Program,
    settings: Settings,
    kind: str,
    dtype: Dtype,
    has_kernels: bool = False,
) -> Storage:
    """Apply the weight layout: the user's choices, else the family's."""
    is_plain = FORMATS[format].is_plain
    rows, columns = weight.rows, round_up(weight.columns, FORMATS[format].block_values)
    if has_kernels and (not is_plain or weight in program.stacks or weight.role == "router"):
        return Storage(format, rows, columns, is_planar=True)
    is_head = weight.role == "head" or bool(program.head and program.head.linear.weight is weight)
    is_table = any(
        isinstance(op, Embed) and weight in (op.table, op.positions) for op in program.prologue
    )
    is_head_stack = weight.role not in ("gate", "up", "down") and any(
        isinstance(op, ProjectHeads) and op.stack is weight for op in program.operations
    )
    if is_head_stack or (is_table and not is_head):
        return Storage(format, rows, columns)

    def is_on(switch: str, *, by_default: bool = True) -> bool:
        chosen = getattr(settings.layout, switch)
        return bool(by_default and getattr(program.layout, switch) if chosen is None else chosen)

    if weight.role in ("query", "key", "value") and is_on("pad_attention"):
        rows = padded_stride(rows)
    if is_plain:
        # The CPU multiplies transposed 16-bit matrices slower, fp16 ones ten times so.
        helps = kind != "cpu" or format == "fp32"
        transposed = is_on("transpose_head" if is_head else "transpose_layers", by_default=helps)
        return Storage(format, rows, columns, transposed, is_on("pad_gemm"))
    kernel: Kernel = "int4" if format in FOUR_BIT_FORMATS else "int8"
    if kernel == "int4" and is_on("pad_4bit"):
        rows, columns = round_up(rows, INT4_ROWS), round_up(columns, INT4_COLUMNS)
    # Rows cannot be looked up in the int4 kernel's private order.
    suits = kernel == "int8" or (rows % INT4_ROWS == 0 and not is_table)
    usable = suits and format in _PACKED_FORMATS and kernel in packed_kernels(kind, dtype)
    return Storage(format, rows, columns, kernel=kernel if usable else None)


def weight_bytes(
    weight: Weight, format: Format, program: Program, settings: Settings, device: ResolvedDevice
) -> int:
    """Exact, except that matrices which the backend joins share one `pad_gemm` margin."""
    if weight.is_vector:
        return 4 * weight.columns
    stored = storage_of(
        weight, format, program, settings, device.kind, device.dtype, device.has_kernels
    )
    rows, columns = stored.rows, stored.columns
    if stored.pad_stride and stored.transposed:
        rows = padded_stride(rows)
    elif stored.pad_stride:
        columns = padded_stride(columns)
    if stored.is_planar:
        row = planar_row_bytes(format, columns)
    elif stored.kernel == "int4":
        row = columns // 32 * (16 + 2 * FORMATS[device.dtype].block_bytes)
    elif stored.kernel == "int8":
        row = row_bytes("q8_0", columns)
    elif format in _SUPER_BLOCK_BYTES:
        row = columns // FORMATS[format].block_values * _SUPER_BLOCK_BYTES[format]
    else:
        row = row_bytes(format, columns)
    return weight.count * rows * row


def planar_row_bytes(format: Format, columns: int) -> int:
    info = FORMATS[format]
    return -(-columns // info.block_values) * _PLANE_BYTES.get(format, info.block_bytes)


def cache_tile_bytes(kv: KvFormat, cache: PagedCache, dtype: Dtype) -> int:
    """One page of one KV head in one layer. 16-bit dtypes do without an fp16 entry's gain."""
    gain = 4 if (kv, dtype) == ("fp16", "fp32") else 0
    widths = filter(None, (cache.key_width, cache.value_width))
    return PAGE // (cache.stride or 1) * sum(row_bytes(kv, width) + gain for width in widths)


def state_values(op: Recurrent) -> int:
    """What an operation keeps in one slot."""
    if isinstance(op, Convolve):
        return op.depth * op.convolution.channels
    if isinstance(op, Average):
        return 2 * op.width * (3 if op.overlaps else 1)
    inputs = sum((each.taps - 1) * each.channels for each in op.convolutions)
    return inputs + op.heads * op.key_width * op.value_width


def scratch_bytes(program: Program, batch: int, context: int, device: ResolvedDevice) -> int:
    """An estimate of the temporaries in the largest step."""
    matrices = [weight for weight in program.weights if not weight.is_vector]
    inner = max((weight.rows for weight in matrices if weight.role == "up"), default=0)
    values = batch * (2 * sum(program.buffers.values()) + 4 * inner)
    values += batch * max(map(_routed_values, program.routings), default=0)
    values += max((_attention_values(op, batch, context) for op in program.attentions), default=0)
    for cache in (each for each in program.caches if each.stride):
        entries = context // (cache.stride or 1) * cache.kv_heads
        recalled = 2 * entries * (cache.key_width + (cache.value_width or 0))
        values += recalled + 6 * min(MOST_SCORES, 64 * batch * entries)
    largest = max((weight.rows * weight.columns for weight in matrices), default=0)
    unpacked = 3 * 4 * min(2 * largest, unpack_limit(device.kind))
    sparse = sparse_kernel_bytes(program, batch, context, device.dtype) if device.has_kernels else 0
    return values * FORMATS[device.dtype].block_bytes + unpacked + sparse


def sparse_kernel_bytes(program: Program, batch: int, context: int, dtype: Dtype) -> int:
    """The plain operations need their room as well: they run at load, and if a kernel fails."""
    size, choosing, attending = FORMATS[dtype].block_bytes, 0, 0
    for op in program.operations:
        if isinstance(op, Choose):
            row = (op.heads if op.block else 1) * round_up(context, PAGE) // (op.block or 1)
            scores = min(batch * row, max(MOST_SCORES, row))
            own = batch * (size * program.buffers[op.query] + 8 * op.target_width)
            choosing = max(choosing, own + 4 * scores)
        elif isinstance(op, AttendSparse):
            results = (1 + op.rotates_back) * op.heads * op.value_width
            sums = batch * op.heads * MOST_SPLITS * (op.value_width + 1)
            own = batch * size * (program.buffers[op.query] + results)
            attending = max(attending, own + 4 * min(sums, 2 * PROGRAMS * _SPLIT_SUMS))
    return choosing + attending


def _routed_values(op: RouteExperts) -> int:
    """The kernels need one of the three outputs, which leaves room for act-order's inputs."""
    return op.routing.top_k * (2 * op.up.weight.rows + 3 * op.down.weight.rows)


def _attention_values(attend: Attend, batch: int, context: int) -> int:
    seen = min(context, (attend.window or context) + batch + PAGE)
    mask = batch * seen * (2 * attend.heads if attend.alibi else 2)
    return mask + 2 * seen * attend.kv_heads * (attend.key_width + attend.value_width)
