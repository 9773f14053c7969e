"""The header of a safetensors file.

The format's own library maps whole files, and cannot work from a range request.
"""

import math

import msgspec

from numadeck import limits
from numadeck.checkpoints.checkpoint import TensorInfo
from numadeck.checkpoints.decoding import decode_object, refuse_lfs_pointer
from numadeck.checkpoints.files import ModelFiles
from numadeck.checkpoints.stored.tensors import ELEMENT_TYPES, StoredTensor
from numadeck.errors import CheckpointError, UnsupportedModelError

_ENCODINGS = {
    "F64": "fp64", "F32": "fp32", "F16": "fp16",
    "F8_E4M3": "fp8", "F8_E5M2": "fp8_e5m2", "F8_E8M0": "e8m0",
}  # fmt: skip
_FIRST_READ = 1 << 17  # Holds most headers, which saves a second request.


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def read_safetensors(files: ModelFiles, file: str) -> list[StoredTensor]:
    label = files.label(file)
    start = files.read(file, 0, _FIRST_READ)
    refuse_lfs_pointer(start, label)
    files.require_size(file, 10)
    if not start[8:].lstrip().startswith(b"{"):
        raise CheckpointError(f"{label} is not a safetensors file.", limits.DAMAGED)
    length = int.from_bytes(start[:8], "little")
    limits.check_limit(f"The header of {label}", length, limits.HEADER_BYTES, "bytes")
    data_start = 8 + length
    files.require_size(file, data_start)
    start += files.read(file, len(start), data_start - len(start))
    header = decode_object(start[8:data_start], f"The header of {label}")
    header.pop("__metadata__", None)
    limits.check_limit(label, len(header), limits.TENSORS, "tensors")
    try:
        entries = msgspec.convert(header, dict[str, _Entry])
    except msgspec.ValidationError as error:
        raise CheckpointError(
            f"The header of {label} is malformed: {error}.", limits.DAMAGED
        ) from None

    tensors, end = [], 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        info = _describe(name, entry, label)
        if entry.data_offsets[0] < end:
            raise CheckpointError(f"{name} in {label} overlaps other data.", limits.DAMAGED)
        end = entry.data_offsets[1]
        tensors.append(StoredTensor(info, file, data_start + entry.data_offsets[0]))
    files.require_size(file, data_start + end)
    return tensors


def _describe(name: str, entry: _Entry, label: str) -> TensorInfo:
    subject = f"{name} in {label}"
    encoding = _ENCODINGS.get(entry.dtype, entry.dtype.lower())
    if encoding not in ELEMENT_TYPES:
        raise UnsupportedModelError(
            f"{subject} has the type {entry.dtype}, which numadeck cannot read.",
            "Use the model's bf16 or fp16 release.",
        )
    limits.check_shape(subject, entry.shape)
    size = math.prod(entry.shape) * ELEMENT_TYPES[encoding].itemsize
    if (given := entry.data_offsets[1] - entry.data_offsets[0]) != size:
        raise CheckpointError(f"{subject} needs {size:,} bytes but has {given:,}.", limits.DAMAGED)
    return TensorInfo(name, entry.shape, encoding, size)
