"""Checks that a host has the same weights as the engine, without reading them all."""

import hashlib
import re

import numpy as np

from numadeck.architectures.program import Program
from numadeck.checkpoints.checkpoint import Checkpoint
from numadeck.checkpoints.stored.tensors import matrix_shape
from numadeck.errors import CheckpointError
from numadeck.monitor import Monitor
from numadeck.protocol.hosts import Fingerprint

_VALUES = 64  # From each of a tensor's first, middle and last rows.
_LONG_NUMBER = re.compile(r"\d+\.\d{7,}(?:e[-+]\d+)?")


def take_fingerprint(checkpoint: Checkpoint, section: Program, monitor: Monitor) -> Fingerprint:
    samples = None
    if not checkpoint.missing_bytes(section.tensors):
        checkpoint.fetch(monitor, section.tensors)
        samples = {name: _sample(checkpoint, name, monitor) for name in _sampled(section)}
    return Fingerprint(_outline(checkpoint, section), checkpoint.revision, samples)


def fetch_the_same(
    checkpoint: Checkpoint, section: Program, expected: Fingerprint, monitor: Monitor
) -> None:
    """Whatever can be compared before a download is."""
    if _outline(checkpoint, section) != expected.outline:
        raise _differs(checkpoint, "its config or its tensors' shapes or types differ")
    if expected.samples is None and checkpoint.revision != expected.revision:
        raise _differs(checkpoint, f"it is not of the hub's revision {expected.revision:.12}")
    checkpoint.fetch(monitor, section.tensors)
    for name, theirs in (expected.samples or {}).items():
        own, other = (np.frombuffer(e, "<f4") for e in (_sample(checkpoint, name, monitor), theirs))
        # An adapter's sums may be rounded differently by another CPU.
        noise = 1e-5 * np.abs(np.nan_to_num(other)).max()
        if not np.allclose(own, other, rtol=0, atol=noise, equal_nan=True):
            raise _differs(checkpoint, f"{name} holds other values")


def _differs(checkpoint: Checkpoint, how: str) -> CheckpointError:
    return CheckpointError(
        f"Its copy of {checkpoint.name} has other weights than the engine's: {how}.",
        "Copy or download the same model on every machine.",
    )


def _outline(checkpoint: Checkpoint, section: Program) -> str:
    text = repr((section, [checkpoint.tensors[name] for name in sorted(section.tensors)]))
    # The last digits of a rope's frequencies depend on the CPU.
    rounded = _LONG_NUMBER.sub(lambda number: f"{float(number[0]):.5g}", text)
    return hashlib.sha256(rounded.encode()).hexdigest()


def _sampled(section: Program) -> set[str]:
    """Every tensor, but of a layer's experts only the first and the last."""
    ends = (weight.sources[at].tensor for weight in section.weights for at in (0, -1))
    return {*ends, *(name for lookup in section.lookups for name in lookup.tensors)}


def _sample(checkpoint: Checkpoint, name: str, monitor: Monitor) -> bytes:
    monitor.check()
    rows, columns = matrix_shape(checkpoint.tensors[name].shape)
    found = [checkpoint.read_rows(name, at, at + 1) for at in sorted({0, rows // 2, rows - 1})]
    return np.concatenate(found)[:, :: 1 + columns // _VALUES].astype("<f4").tobytes()
