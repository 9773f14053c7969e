"""`.bin` and `.pt` files. Only torch's weights-only reader sees their pickle, so no code runs.

Such a file is a zip archive of a small pickle and raw storages. Given the pickle alone, torch says
where each tensor lies, and rows are then read like those of any other file.
"""

import io
import math
import pickle
import struct
import zipfile
from collections.abc import Mapping
from typing import IO

import torch

from numadeck import limits
from numadeck.checkpoints.checkpoint import TensorInfo
from numadeck.checkpoints.decoding import refuse_lfs_pointer
from numadeck.checkpoints.files import COPY_AGAIN, ModelFiles
from numadeck.checkpoints.stored.tensors import ELEMENT_TYPES, StoredTensor
from numadeck.errors import CheckpointError, NumadeckError, UnsupportedModelError
from numadeck.libraries import require_working
from numadeck.monitor import Monitor

_ENCODINGS = {
    torch.float64: "fp64", torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16",
    torch.float8_e4m3fn: "fp8", torch.float8_e5m2: "fp8_e5m2", torch.int64: "i64",
    torch.int32: "i32", torch.int16: "i16", torch.int8: "i8", torch.uint8: "u8", torch.bool: "bool",
}  # fmt: skip
_RECORD_HEADER = struct.Struct("<26xHH")  # Ends with the lengths of a name and of padding.


def read_pickle(files: ModelFiles, file: str, monitor: Monitor) -> list[StoredTensor]:
    """A file's tensors. While it is still on the hub, their offsets only tell them apart."""
    label = files.label(file)
    start = files.read(file, 0, 64)
    refuse_lfs_pointer(start, label)
    try:
        if start.startswith(b"PK"):
            return _read_archive(files, file)
        if start.startswith(b"\x80"):
            return _read_old_format(files, file, monitor)
    except (NumadeckError, MemoryError):
        raise
    except pickle.UnpicklingError:
        require_working("torch", _read_sample)
        raise CheckpointError(
            f"{label} holds more than plain tensors, and numadeck runs no code from a checkpoint.",
            "Use a safetensors release of the model.",
        ) from None
    except Exception as error:  # zipfile and torch fail in many ways on a bad file.
        require_working("torch", _read_sample)
        reason = str(error).partition("\n")[0] or type(error).__name__
        raise CheckpointError(f"{label} is cut off or damaged ({reason}).", COPY_AGAIN) from None
    raise CheckpointError(f"{label} is not a torch weights file.", limits.DAMAGED)


def _read_sample() -> None:
    sample = io.BytesIO()
    torch.save({"weight": torch.ones(2)}, sample)
    with zipfile.ZipFile(sample) as archive:
        outline, records = _outline(archive, "a sample")
    [tensor] = _load(outline, "meta", "a sample").values()
    if _record_offset(tensor, "a sample") not in records:
        raise ValueError("it misplaces the tensor of a sample")


def _read_archive(files: ModelFiles, file: str) -> list[StoredTensor]:
    label = files.label(file)
    with zipfile.ZipFile(_Reader(files, file)) as archive:
        outline, records = _outline(archive, label)
    tensors = []
    for name, tensor in _load(outline, "meta", label).items():
        record = records[_record_offset(tensor, label)]
        info = _describe(name, tensor, label)
        first = int(tensor.storage_offset()) * tensor.element_size()
        if first + info.stored_bytes > record.file_size:
            raise CheckpointError(f"{name} in {label} reaches past its data.", limits.DAMAGED)
        offset = record.header_offset + first
        if files.is_local(file):
            offset = _data_offset(files.read(file, record.header_offset, 30), record) + first
            files.require_size(file, offset + info.stored_bytes)
        strides = None if tensor.is_contiguous() else tuple(tensor.stride())
        tensors.append(StoredTensor(info, file, offset, strides))
    return tensors


def _outline(archive: zipfile.ZipFile, label: str) -> tuple[IO[bytes], dict[int, zipfile.ZipInfo]]:
    """A copy of the archive with empty storages, and the real record behind each of its offsets."""
    limits.check_limit(label, len(archive.infolist()), limits.TENSORS, "tensors")
    copy, records = io.BytesIO(), {}
    with zipfile.ZipFile(copy, "w") as outline:
        for record in {record.filename: record for record in archive.infolist()}.values():
            name = record.filename.partition("/")[2]
            if name == "byteorder" and archive.open(record).read(3) == b"big":
                raise UnsupportedModelError(f"{label} is big-endian.", "Save it as safetensors.")
            if name in {"data.pkl", "version", ".data/version"}:
                limits.check_limit(
                    f"{name} in {label}", record.file_size, limits.CONFIG_BYTES, "bytes"
                )
                outline.writestr(record.filename, archive.open(record).read(record.file_size))
            elif name.startswith("data/") and not record.is_dir():
                if record.compress_type != zipfile.ZIP_STORED:
                    raise UnsupportedModelError(
                        f"{label} was compressed after torch wrote it.", "Use the original file."
                    )
                outline.writestr(record.filename, b"")
                records[copy.tell()] = record
    copy.seek(0)
    return copy, records


def _record_offset(tensor: torch.Tensor, label: str) -> int:
    # Private to torch, which has no public way to ask.
    offset: int | None = getattr(tensor.untyped_storage(), "_checkpoint_offset", None)
    if offset is None:
        raise UnsupportedModelError(
            f"torch {torch.__version__} does not say where the tensors of {label} lie.",
            "Use a safetensors release of the model, or torch 2.13.",
        )
    return offset


def _data_offset(header: bytes, record: zipfile.ZipInfo) -> int:
    lengths: tuple[int, int] = _RECORD_HEADER.unpack(header)
    return record.header_offset + _RECORD_HEADER.size + sum(lengths)


def _read_old_format(files: ModelFiles, file: str, monitor: Monitor) -> list[StoredTensor]:
    """Before version 1.6 torch wrote one stream, which can only be read whole."""
    label = files.label(file)
    if not files.is_local(file):
        raise CheckpointError(
            f"{label} is in torch's oldest format, whose tensors cannot be listed remotely.",
            f"Run `hf download {files.name}`, then open the model again.",
        )
    monitor.warn(f"{label} is in torch's oldest format, so all of it is held in memory.")
    with (files.folder / file).open("rb") as stream:
        loaded = _load(stream, "cpu", label)
    tensors = []
    for name, tensor in loaded.items():
        info = _describe(name, tensor, label)
        data = tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy()
        held = data.view(ELEMENT_TYPES[info.encoding])
        tensors.append(StoredTensor(info, file, tensor.data_ptr(), held=held))
    return tensors


def _load(stream: IO[bytes], device: str, label: str) -> dict[str, torch.Tensor]:
    content = torch.load(stream, map_location=device, weights_only=True)
    for wrapper in ("state_dict", "model"):
        if isinstance(content, Mapping) and isinstance(content.get(wrapper), Mapping):
            content = content[wrapper]
    items = content.items() if isinstance(content, Mapping) else ()
    if tensors := {str(name): value for name, value in items if isinstance(value, torch.Tensor)}:
        return tensors
    raise CheckpointError(f"{label} holds no named tensors.", "Save the model's state_dict().")


def _describe(name: str, tensor: torch.Tensor, label: str) -> TensorInfo:
    shape = tuple(tensor.shape)
    limits.check_shape(f"{name} in {label}", shape)
    if tensor.dtype not in _ENCODINGS:
        raise UnsupportedModelError(
            f"{name} in {label} has the type {tensor.dtype}, which numadeck cannot read.",
            "Use the model's bf16 or fp16 release.",
        )
    last = sum((length - 1) * step for length, step in zip(shape, tensor.stride(), strict=True))
    size = (last + 1) * tensor.element_size() if math.prod(shape) else 0
    return TensorInfo(name, shape, _ENCODINGS[tensor.dtype], size)


class _Reader(io.RawIOBase):
    """What zipfile needs of a file, which may be on the hub."""

    def __init__(self, files: ModelFiles, file: str) -> None:
        self._files = files
        self._file = file
        self._position = 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._files.size(self._file))[whence]
        if position < 0:
            raise OSError("it points before its own start")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        size = size if size >= 0 else self._files.size(self._file) - self._position
        subject = f"The directory of {self._files.label(self._file)}"
        limits.check_limit(subject, size, limits.HEADER_BYTES, "bytes")
        data = self._files.read(self._file, self._position, size)
        self._position += len(data)
        return data
