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
from numadeck.backends.torch.transfers import Marker, is_pinned_for, upload


@dataclass(slots=True)
class Recording:
    arrived: Tensor  # Refilled for each step.
    values: Values  # Its views.
    legs: dict[int, Callable[[], Values]] = field(default_factory=dict)
    # After the last leg so far. Earlier legs' values are let go, for other graphs to overwrite.
    latest: Values = field(default_factory=dict)


class Replays:
    def __init__(self, model: Network) -> None:
        self.seconds = 0.0  # Spent on recording.
        self._model = model
        self._recorder = Recorder(model.device)
        self._recordings: dict[int, Recording] = {}

    def open(self, batch: Batch) -> Recording | None:
        """None for a step that reads a prompt, whose size is unlikely to come again."""
        rows, device = len(batch.inputs), self._model.device
        is_prompt = rows > MOST_REPLAYED or len(batch.logit_rows) < rows > 1
        if is_prompt or not self._model.reads_spans_on_device:
            return None
        parcel = self._model.parcel(batch, wants_all_rows=True)
        if recording := self._recordings.get(rows):
            recording.arrived.copy_(parcel.bytes, non_blocking=is_pinned_for(device))
            return recording
        arrived = upload(parcel.bytes, device)
        return self._recordings.setdefault(rows, Recording(arrived, parcel.views(arrived)))

    def record(
        self, recording: Recording, leg: int, work: Callable[[], Values], arrivals: list[Tensor]
    ) -> Values:
        """Also runs the leg, and returns the values after it. They last until the next step."""
        started, arrived = time.perf_counter(), [rows.clone() for rows in arrivals]
        # Running a leg again rewrites the same pages and slots, and may have replaced its arrivals.
        direct, replay = work(), self._recorder.record(work)
        Marker(self._model.device).place().wait()
        for rows, original in zip(arrivals, arrived, strict=True):
            rows.copy_(original)
        replayed = replay()
        for name, expected in direct.items():
            is_result = expected is not replayed[name] and expected.is_floating_point()
            if is_result and (replayed[name] - expected).abs().max() > 0.01 * expected.abs().max():
                raise RuntimeError("the replayed step disagrees with the direct one")
        recording.latest.clear()
        recording.legs[leg], recording.latest = replay, replayed
        if leg == len(self._model.legs) - 1:
            for name in replayed.keys() & self._model.program.buffers.keys():
                if name not in self._model.program.outputs:
                    del replayed[name]
        self.seconds += time.perf_counter() - started
        return replayed
