"""Measurements and setups, as the workbench writes them."""

import math
from collections.abc import Mapping, Sequence

from numadeck.protocol.quality_report import Estimate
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
    "backend": "{}",
    "device": "{}",
}


def plain_number(value: float) -> str:
    """Three digits, and no exponent for the sizes that people read."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}" if value else "0"


def with_error(estimate: Estimate, scale: float = 1, unit: str = "") -> str:
    value = plain_number(estimate.value * scale)
    decimals = len(value.partition(".")[2])
    error = estimate.error * scale
    shown = f"{error:.1g}" if "e" in value or error < 10**-decimals else f"{error:,.{decimals}f}"
    return f"{value}{unit} ± {shown}"


def number_cell(value: float | None) -> Figure:
    return _UNMEASURED if value is None else Figure(value, plain_number(value))


def estimate_cell(estimate: Estimate | None) -> Figure:
    return Figure(estimate.value, with_error(estimate)) if estimate else _UNMEASURED


def bytes_cell(size: float | None) -> Figure:
    return Figure(size, format_bytes(size)) if size else _UNMEASURED


def describe_setup(setup: Mapping[str, str], keys: Sequence[str] = tuple(_PHRASES)) -> str:
    shown = {key: _PHRASES[key].format(setup[key]) for key in keys if key in setup}
    if shown.get("threads") == "1 threads":
        shown["threads"] = "1 thread"
    if setup.get("nodes") == "1 node":
        shown.pop("placement", None)
    return joined(setup.get("quant"), *shown.values())


def tell_apart(setups: Sequence[Mapping[str, str]]) -> list[str]:
    """Each setup's format, and whatever else is not the same in all of them."""
    keys = [key for key in _PHRASES if len({each[key] for each in setups if key in each}) > 1]
    return [describe_setup(setup, keys) for setup in setups]
