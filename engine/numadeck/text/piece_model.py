"""Writing a sentencepiece model, which is a protocol buffer, from its pieces."""

import struct
from collections.abc import Iterable
from enum import IntEnum


class TokenKind(IntEnum):
    """Token types, numbered alike in GGUF and sentencepiece."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


Piece = tuple[str, TokenKind, float]  # With its score.


def piece_model(pieces: Iterable[Piece], space_first: bool) -> bytes:
    """Byte-pair encoding that changes no text, with byte fallback if it has such pieces."""
    fields, has_bytes = [], False
    for token, kind, score in pieces:
        piece = _message(1, token.encode()) + b"\x15" + struct.pack("<f", score) + _number(3, kind)
        fields.append(_message(1, piece))
        has_bytes |= kind == TokenKind.BYTE
    byte_pairs, byte_fallback = _number(3, 2), _number(35, has_bytes)
    keep_spaces = _number(4, False)
    trainer = _message(2, byte_pairs + byte_fallback)
    return b"".join([*fields, trainer, _message(3, _number(3, space_first) + keep_spaces)])


def without_leading_space(model: bytes) -> bytes:
    return model + _message(3, _number(3, False))  # A later field wins.


def _number(field: int, value: int) -> bytes:
    return _varint(field << 3) + _varint(value)


def _message(field: int, content: bytes) -> bytes:
    return _varint(field << 3 | 2) + _varint(len(content)) + content


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)
