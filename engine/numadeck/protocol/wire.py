"""Messages on a byte stream: one greeting line, then length-prefixed MessagePack frames."""

import struct
from collections.abc import Iterator
from typing import IO

import msgspec

import numadeck

# Anything before this line, such as a login banner over ssh, is no part of the protocol.
GREETING_PREFIX = b"numadeck engine "
GREETING = GREETING_PREFIX + numadeck.__version__.encode() + b"\n"

_LENGTH = struct.Struct("<I")


def encode_frame(message: msgspec.Struct) -> bytes:
    payload = msgspec.msgpack.encode(message)
    return _LENGTH.pack(len(payload)) + payload


def read_frames(stream: IO[bytes]) -> Iterator[bytes]:
    """Each whole payload of a buffered stream, until it ends."""
    while len(header := stream.read(_LENGTH.size)) == _LENGTH.size:
        (length,) = _LENGTH.unpack(header)
        payload = stream.read(length)
        if len(payload) < length:
            return
        yield payload
