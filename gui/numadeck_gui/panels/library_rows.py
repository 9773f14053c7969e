"""What the library says of each model."""

import math
from typing import NamedTuple

from numadeck.protocol.figures import rough_rate
from numadeck.protocol.rating import Rating, Way
from numadeck.protocol.reports import LibraryEntry
from numadeck.protocol.shapes import Shape
from numadeck.units import format_bytes
from numadeck_gui.formatting import large_count, short_name
from numadeck_gui.widgets.table import Figure, Row

HEADERS = ("Model", "Architecture", "Format", "Size", "Runs here", "Estimated tok/s", "Found in")
_UNKNOWN = Figure(-math.inf, "–")


class Listed(NamedTuple):
    model: str
    name: str
    architecture: str
    stored: str
    size_bytes: int
    source: str
    obstacle: str = ""  # Known without reading its headers.

    def row(self, rating: Rating | None, min_tps: float) -> Row:
        way = (rating.best(min_tps) or rating.best()) if rating else None
        size = Figure(self.size_bytes, format_bytes(self.size_bytes)) if self.size_bytes else None
        if size is None and rating and rating.parameters:  # Sorted as if stored in 16 bits.
            size = Figure(2 * rating.parameters, f"{large_count(rating.parameters)} weights")
        speed = way and way.estimate and way.estimate.decode_tps
        return (
            self.name,
            self.architecture,
            self.stored,
            size or _UNKNOWN,
            self.obstacle or _verdict(rating, way),
            Figure(speed, rough_rate(speed)) if speed else _UNKNOWN,
            self.source,
        )


def listed_entry(entry: LibraryEntry) -> Listed:
    obstacles = {
        "Not supported": entry.problem,
        "Incomplete": not entry.complete,
        "With its base": entry.base is not None,
    }
    return Listed(
        entry.model,
        entry.name,
        entry.architecture + (f" for {short_name(entry.base)}" if entry.base else ""),
        entry.file_format,
        entry.size_bytes,
        {"hub": "hub cache", "hub search": "the hub"}.get(entry.source, entry.source),
        next((text for text, holds in obstacles.items() if holds), ""),
    )


def listed_shape(shape: Shape) -> Listed:
    return Listed(shape.model, short_name(shape.model), shape.description, "any", 0, "built in")


def _verdict(rating: Rating | None, way: Way | None) -> str:
    if rating is None:
        return "…"
    if rating.problem:
        return rating.problem if rating.is_supported else "Not supported"
    if way is None:
        return f"No: needs {format_bytes(min(each.peak_bytes for each in rating.ways))}"
    return (
        f"Fits as {way.label if len(way.label) < 12 else 'stored'}, {format_bytes(way.peak_bytes)}"
    )
