"""Whether a model runs here, and how fast. Plain data, safe to import in the window."""

import msgspec

from numadeck.planning.estimate import SpeedEstimate
from numadeck.settings import Auto, Quant


class Way(msgspec.Struct, frozen=True):
    """One format to load a model in."""

    quant: Quant | Auto
    label: str  # What that resolves to.
    peak_bytes: int
    fits: bool
    estimate: SpeedEstimate | None  # None until the machine is measured, or if it cannot generate.

    def reaches(self, min_tps: float) -> bool:
        return self.fits and (self.estimate.decode_tps if self.estimate else 0) >= min_tps


class Rating(msgspec.Struct, frozen=True):
    model: str  # Opens it.
    parameters: int = 0
    generates: bool = False
    ways: tuple[Way, ...] = ()  # The truest first.
    problem: str = ""  # Why there are none.
    is_supported: bool = True

    def best(self, min_tps: float = 0) -> Way | None:
        """The truest that fits and is fast enough."""
        return next((way for way in self.ways if way.reaches(min_tps)), None)
