"""Decoding steps on the kernels as CUDA graphs: one for each leg and number of rows.

The kernels read positions, pages and experts on the device, so a graph serves every depth.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from numadeck.backends.batch import Batch
from numadeck.backends.torch.graphs import Recorder
from numadeck.backends.torch.network import Network
from numadeck.backends.torch.operations import Values
from numadeck.backends.torch.span_tables import MOST_REPLAYED
from numadeck.backends.torch.transfers import is_pinned_for, upload


@dataclass(slots=True)
class Recording:
    arrived: Tensor  # Refilled for each step.
    values: Values  # Its views.
    legs: dict[int, Callable[[], Values]] = field(default_factory=dict)


class Replays:
    def __init__(self, model: Network) -> None:
        self.seconds = 0.0  # Spent on recording.
        self._model = model
        self._recorder = Recorder(model.device)
        self._recordings: dict[int, Recording] = {}

    def open(self, batch: Batch) -> Recording | None:
        """None for a step that reads a prompt, whose size is unlikely to come again."""
        rows, device = len(batch.inputs), self._model.device
        if rows > MOST_REPLAYED or len(batch.logit_rows) < rows > 1:
            return None
        parcel = self._model.parcel(batch, wants_all_rows=True)
        if recording := self._recordings.get(rows):
            recording.arrived.copy_(parcel.bytes, non_blocking=is_pinned_for(device))
            return recording
        arrived = upload(parcel.bytes, device)
        return self._recordings.setdefault(rows, Recording(arrived, parcel.views(arrived)))

    def run(self, recording: Recording, leg: int, work: Callable[[], Values]) -> Values:
        """The values after a leg. They last until the next step."""
        if leg in recording.legs:
            return recording.legs[leg]()
        started = time.perf_counter()
        # Running a leg again only rewrites the same pages and slots, so it is harmless.
        direct, replay = work(), self._recorder.record(work)
        replayed = replay()
        for name, expected in direct.items():
            is_result = expected is not replayed[name] and expected.is_floating_point()
            if is_result and (replayed[name] - expected).abs().max() > 0.01 * expected.abs().max():
                raise RuntimeError("the replayed step disagrees with the direct one")
        recording.legs[leg] = replay
        self.seconds += time.perf_counter() - started
        return replayed
