"""What the machine did in some steps. Plain data, safe to import in the window."""

import msgspec
import numpy as np
from numpy.typing import NDArray


class WorkerLoad(msgspec.Struct, frozen=True):
    """Shares of the steps' time. The rest went to the host."""

    node: int
    cpu: int
    working: float
    waiting: float


class ExpertUse(msgspec.Struct, frozen=True):
    """Tables of [layer, expert], packed because a large model has tens of thousands of cells."""

    layers: tuple[int, ...]
    packed_counts: bytes
    packed_latest: bytes

    @property
    def counts(self) -> NDArray[np.uint32]:
        """How many tokens have chosen each."""
        return np.frombuffer(self.packed_counts, "<u4").reshape(len(self.layers), -1)

    @property
    def latest(self) -> NDArray[np.bool_]:
        """Those of the last step."""
        return np.frombuffer(self.packed_latest, np.bool_).reshape(len(self.layers), -1)


class Activity(msgspec.Struct, frozen=True):
    workers: tuple[WorkerLoad, ...]  # Empty where the executor hides its threads.
    read_gbps: dict[int, float]  # By the node that was read, while steps ran.
    experts: ExpertUse | None
    device_gbps: dict[str, float] = {}  # The same for the torch parts of a divided model.
