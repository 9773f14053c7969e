"""What an engine and its hosts tell each other of a spread model. Plain data."""

import msgspec


class Fingerprint(msgspec.Struct, frozen=True):
    """Tells one machine's copy of some layers from another's."""

    outline: str  # A digest of their operations and their tensors' headers.
    revision: str  # The hub's commit.
    samples: dict[str, bytes] | None  # By tensor, a few of its values. None before a download.


class Headway(msgspec.Struct, frozen=True):
    """Counts that stand still when a machine or a link has stalled."""

    received: int = 0  # Steps.
    sent: int = 0
    pulses: int | None = None  # While it is in a step that has to show signs of life.


class HostSample(msgspec.Struct, frozen=True):
    host: str
    resident_bytes: int
    device_bytes: dict[str, int]
    # The means over the steps since the last sample, if there were any.
    step_s: float | None = None  # From a step's arrival to its leaving.
    links_s: float | None = None  # That a step spent on all the links together.
    last_s: float | None = None  # And then on the engine's own machine.

    @property
    def total_bytes(self) -> int:
        return self.resident_bytes + sum(self.device_bytes.values())
