"""Measurements and setups, as the workbench writes them."""

import math
from collections.abc import Mapping, Sequence

from numadeck.protocol.figures import plain_number, with_error
from numadeck.protocol.quality_report import Estimate
from numadeck.settings import Settings
from numadeck.units import format_bytes
from numadeck_gui.formatting import joined
from numadeck_gui.widgets.table import Figure

_UNMEASURED = Figure(-math.inf, "–")
_PHRASES = {
    "head_quant": "head {}",
    "kv": "KV {}",
    "threads": "{} threads",
    "nodes": "{}",
    "placement": "{}",
    "batch": "batch {}",
    "parallel": "parallel {}",
    "draft": "draft {}",
    "backend": "{}",
    "device": "{}",
}
_ALL = tuple(_PHRASES)


def number_cell(value: float | None) -> Figure:
    return _UNMEASURED if value is None else Figure(value, plain_number(value))


def estimate_cell(estimate: Estimate | None) -> Figure:
    return Figure(estimate.value, with_error(estimate)) if estimate else _UNMEASURED


def bytes_cell(size: float | None) -> Figure:
    return Figure(size, format_bytes(size)) if size else _UNMEASURED


def describe_setup(setup: Mapping[str, str], keys: Sequence[str] = _ALL) -> str:
    shown = {key: _PHRASES[key].format(setup[key]) for key in keys if key in setup}
    if shown.get("threads") == "1 threads":
        shown["threads"] = "1 thread"
    if keys is _ALL and setup.get("parallel") == str(Settings().parallel):
        del shown["parallel"]
    if setup.get("nodes") == "1 node":
        shown.pop("placement", None)
    return joined(setup.get("quant"), *shown.values())


def tell_apart(setups: Sequence[Mapping[str, str]]) -> list[str]:
    """Each setup's format, and whatever else is not the same in all of them."""
    keys = [
        key
        for key in _PHRASES
        if len({each.get(key) for each in setups if key in each or key == "draft"}) > 1
    ]
    return [describe_setup(setup, keys) for setup in setups]
