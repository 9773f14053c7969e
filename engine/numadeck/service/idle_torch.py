"""torch cannot be unloaded, so its memory stays beside every later native model."""

import sys

from msgspec.structs import replace

from numadeck.planning.executors.torch import TORCH_BYTES
from numadeck.protocol.preview import Preview


def holds_torch() -> bool:
    return "torch" in sys.modules


def idle_torch_bytes(preview: Preview) -> int:
    is_counted = preview.device.abilities.imports_torch or preview.settings.hosts
    return TORCH_BYTES if holds_torch() and not is_counted else 0


def with_idle_torch(preview: Preview) -> Preview:
    """The peaks for this process, not for a fresh one. It is resident already, so all still fit."""
    extra, review = idle_torch_bytes(preview), preview.review
    fit = replace(
        review.fit,
        peak_bytes=review.fit.peak_bytes + extra,
        base_bytes=review.fit.base_bytes + extra,
        headroom_bytes=review.fit.headroom_bytes + extra,
    )
    formats = tuple(replace(each, peak_bytes=each.peak_bytes + extra) for each in review.formats)
    return replace(preview, review=replace(review, fit=fit, formats=formats))
