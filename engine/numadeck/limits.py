"""Limits on what a checkpoint may ask of its readers, each well above any real model."""

import math
from collections.abc import Sequence

from numadeck.errors import CheckpointError

MIB = 1 << 20

CONFIG_BYTES = 16 * MIB
HEADER_BYTES = 64 * MIB  # A safetensors or GGUF header, or a shard index.
TOKENIZER_BYTES = 128 * MIB
JSON_VALUES = 2_000_000
NESTING = 64
TENSORS = 500_000
SHARDS = 10_000
AXES = 8
AXIS_LENGTH = 1 << 28
ELEMENTS = 1 << 40
TOKENS = 2_000_000
TEXT_CHARACTERS = 8_000_000  # One prompt, or one rendered conversation.
TEMPLATE_BYTES = 1 * MIB
TEMPLATE_SECONDS = 2
TEMPLATE_MEMORY_BYTES = 512 * MIB

DAMAGED = "The file is damaged or is not part of a model. Download or copy it again."


def check_limit(subject: str, amount: int, limit: int, unit: str) -> None:
    if amount > limit:
        raise CheckpointError(f"{subject} has {amount:,} {unit}; the limit is {limit:,}.", DAMAGED)


def check_shape(subject: str, shape: Sequence[int]) -> None:
    check_limit(subject, len(shape), AXES, "axes")
    if any(length < 0 for length in shape):
        raise CheckpointError(f"{subject} has the shape {list(shape)}.", DAMAGED)
    check_limit(subject, max(shape, default=0), AXIS_LENGTH, "values along one axis")
    check_limit(subject, math.prod(shape), ELEMENTS, "values")
