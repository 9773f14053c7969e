"""A GGUF file's metadata and tensor list.

The gguf package's reader takes seconds over a vocabulary, maps the file and trusts its counts.
"""

import math
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from numadeck import limits
from numadeck.checkpoints.decoding import refuse_lfs_pointer
from numadeck.checkpoints.files import ModelFiles
from numadeck.checkpoints.gguf.types import TensorType, tensor_type
from numadeck.errors import CheckpointError, UnsupportedModelError

MAGIC = b"GGUF"
_NUMBERS = {
    0: "B",
    1: "b",
    2: "H",
    3: "h",
    4: "I",
    5: "i",
    6: "f",
    7: "?",
    10: "Q",
    11: "q",
    12: "d",
}
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
_KEYS = 65_536


@dataclass(frozen=True, slots=True)
class Strings:
    """An array of strings, left undecoded until a tokenizer is built."""

    data: bytes
    count: int

    @classmethod
    def of(cls, texts: Sequence[str]) -> "Strings":
        encoded = (text.encode() for text in texts)
        return cls(b"".join(_LENGTH.pack(len(data)) + data for data in encoded), len(texts))

    def __iter__(self) -> Iterator[str]:
        position = 0
        for _ in range(self.count):
            start = position + _LENGTH.size
            position = start + _LENGTH.unpack_from(self.data, position)[0]
            yield self.data[start:position].decode(errors="replace")


@dataclass(frozen=True, slots=True)
class GgufTensor:
    name: str
    shape: tuple[int, ...]  # Slowest axis first, as in numpy.
    type: TensorType
    file: str
    offset: int

    @property
    def row_bytes(self) -> int:
        return self.shape[-1] // self.type.block_values * self.type.block_bytes

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])


@dataclass(frozen=True, slots=True)
class Header:
    metadata: dict[str, Any]
    tensors: list[GgufTensor]


def read_header(files: ModelFiles, file: str) -> Header:
    parser = _Parser(files, file)
    metadata = dict(parser.metadata())
    listed = [parser.tensor() for _ in range(parser.tensor_count)]
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1:
        raise parser.malformed("its alignment is not a positive number")
    data_start = parser.position + -parser.position % alignment
    tensors, end = [], 0
    for name, shape, kind, offset in sorted(listed, key=lambda entry: entry[3]):
        if offset < end:
            raise parser.malformed(f"{name} overlaps other data")
        tensors.append(GgufTensor(name, shape, kind, file, data_start + offset))
        end = offset + tensors[-1].rows * tensors[-1].row_bytes
    if tensors:
        files.require_size(file, data_start + end)
    return Header(metadata, tensors)


def read_architecture(files: ModelFiles, file: str) -> str:
    """Reads no further than that key, which normally comes first."""
    pairs = _Parser(files, file).metadata()
    return next((str(value) for key, value in pairs if key == "general.architecture"), "")


class _Parser:
    def __init__(self, files: ModelFiles, file: str) -> None:
        self._files = files
        self._file = file
        self._label = files.label(file)
        self._data = files.read(file, 0, 1 << 16)
        self._inner_arrays = 0
        self.position = len(MAGIC)
        refuse_lfs_pointer(self._data, self._label)
        if not self._data.startswith(MAGIC):
            raise CheckpointError(f"{self._label} is not a GGUF file.", limits.DAMAGED)
        if (version := self._number("I")) not in {2, 3}:
            kind = f"of version {version}" if version < 1 << 16 else "big-endian"
            raise UnsupportedModelError(
                f"{self._label} is {kind}.", "Use a little-endian GGUF of version 2 or 3."
            )
        self.tensor_count: int = self._number("Q")
        self._key_count = self._number("Q")
        limits.check_limit(self._label, self.tensor_count, limits.TENSORS, "tensors")
        limits.check_limit(self._label, self._key_count, _KEYS, "metadata keys")

    def metadata(self) -> Iterator[tuple[str, Any]]:
        for _ in range(self._key_count):
            yield self._string(), self._value(self._number("I"), depth=0)

    def tensor(self) -> tuple[str, tuple[int, ...], TensorType, int]:
        name = self._string()
        subject = f"{name[:200]} in {self._label}"
        axes = self._number("I")
        limits.check_limit(subject, axes, limits.AXES, "axes")
        shape = tuple(reversed([self._number("Q") for _ in range(axes)]))
        limits.check_shape(subject, shape)
        kind = tensor_type(self._number("I"), subject)
        if not shape or not all(shape) or shape[-1] % kind.block_values:
            raise self.malformed(f"{name[:200]} has the shape {list(shape)} in {kind.encoding}")
        return name, shape, kind, self._number("Q")

    def malformed(self, reason: str) -> CheckpointError:
        return CheckpointError(f"{self._label} is malformed: {reason}.", limits.DAMAGED)

    def _value(self, kind: int, depth: int) -> Any:
        if kind in _NUMBERS:
            return self._number(_NUMBERS[kind])
        if kind == _STRING:
            return self._string()
        if kind != _ARRAY:
            raise self.malformed(f"a value has the unknown type {kind}")
        kind, count = self._number("I"), self._number("Q")
        limits.check_limit(f"An array in {self._label}", count, limits.TOKENS, "items")
        if kind in _NUMBERS:
            dtype = np.dtype(f"<{_NUMBERS[kind]}")
            return np.frombuffer(self._take(count * dtype.itemsize), dtype)
        if kind == _STRING:
            return self._strings(count)
        limits.check_limit(self._label, depth + 1, limits.NESTING, "levels of nesting")
        self._inner_arrays += count
        limits.check_limit(self._label, self._inner_arrays, _KEYS, "nested arrays")
        for _ in range(count):  # Nothing that numadeck uses is an array of arrays.
            self._value(kind, depth + 1)
        return None

    def _strings(self, count: int) -> Strings:
        position, data, length_at = self.position, self._data, _LENGTH.unpack_from
        for _ in range(count):
            if position + 8 > len(data):
                data = self._reach(position + 8)
            position += 8 + length_at(data, position)[0]
        return Strings(self._take(position - self.position), count)

    def _string(self) -> str:
        return self._take(self._number("Q")).decode(errors="replace")

    def _number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._take(struct.calcsize(f"<{code}")))[0]

    def _take(self, size: int) -> bytes:
        start, self.position = self.position, self.position + size
        return self._reach(self.position)[start : self.position]

    def _reach(self, end: int) -> bytes:
        """The file up to at least `end`. Reads grow, since each may be a request to the hub."""
        if end > len(self._data):
            limits.check_limit(f"The header of {self._label}", end, limits.HEADER_BYTES, "bytes")
            self._files.require_size(self._file, end)
            wanted = min(max(end, 3 * len(self._data)), limits.HEADER_BYTES)
            self._data += self._files.read(self._file, len(self._data), wanted - len(self._data))
        return self._data
