"""CUDA graphs: a whole decoding step is recorded once and replayed with one launch.

A graph belongs to no sequence. Tokens, positions and slots are tensors, refilled for each replay.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from numadeck.backends.batch import Batch
from numadeck.backends.torch.network import Inputs, Network
from numadeck.backends.torch.operations import POSITIONS
from numadeck.planning.footprint import round_up
from numadeck.planning.plan import LoadPlan

# A graph's shapes are fixed, so it attends over a multiple of this and is then recorded anew.
_LENGTH_STEP = 256

T = TypeVar("T")
Work = Callable[[], Tensor]


def graphs_available(device: torch.device) -> bool:
    return device.type == "cuda"


@dataclass(frozen=True, slots=True)
class _Graph:
    buffers: list[Tensor]
    replay: Work

    def fits(self, tensors: list[Tensor]) -> bool:
        return [each.shape for each in self.buffers] == [each.shape for each in tensors]


class DecodeGraphs:
    """For compiled stages: steps of one-token spans, a graph for each power of two of them."""

    def __init__(self, model: Network, plan: LoadPlan) -> None:
        self.recordings = 0
        self._model, self._plan = model, plan
        self._recorder = Recorder(model.device)
        self._graphs: dict[int, _Graph] = {}

    def prepare(self, batch: Batch) -> Inputs:
        """Repeats of the last span fill the graph's rows. They write what it writes."""
        count = len(batch.spans)
        rows = np.arange(min(1 << (count - 1).bit_length(), self._plan.batch)).clip(max=count - 1)
        padded = replace(
            batch,
            spans=[batch.spans[row] for row in rows],
            inputs=batch.inputs[rows],
            logit_rows=rows.astype(np.int32),
            given=None if batch.given is None else batch.given[rows],
            rope_angles=[angles[rows] for angles in batch.rope_angles],
        )
        length = round_up(max(span.position for span in batch.spans) + 1, _LENGTH_STEP)
        return self._model.prepare(padded, min(length, self._plan.cache.context))

    def run(self, inputs: Inputs) -> Tensor:
        """The hidden states, which last until the next run."""
        rows, tensors = len(inputs.values[POSITIONS]), inputs.tensors()
        if rows not in self._graphs or not self._graphs[rows].fits(tensors):
            if rows in self._graphs:  # Freeing one graph frees the cuBLAS work space of them all.
                self._graphs.clear()
            self._graphs[rows] = _Graph(tensors, self._record(inputs))
        else:
            for buffer, tensor in zip(self._graphs[rows].buffers, tensors, strict=True):
                buffer.copy_(tensor)
        return self._graphs[rows].replay()

    def _record(self, inputs: Inputs) -> Work:
        self.recordings += 1
        model = self._model

        def work() -> Tensor:
            return model.run(inputs, lambda: None)

        # Running a step again only rewrites the same slots, so it is harmless.
        expected = work().float().clone()
        replay = self._recorder.record(work)
        if (replay() - expected).abs().max() > 0.01 * expected.abs().max():
            raise RuntimeError("the replayed step disagrees with the direct one")
        return replay


class Recorder:
    """Its graphs never run at once, so they share the memory of their temporaries."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream: torch.cuda.Stream | None = None  # Memory is only reused within a stream.
        self._living: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()

    def record(self, work: Callable[[], T]) -> Callable[[], T]:
        """A function that repeats the kernels of `work` on the same memory."""
        with torch.cuda.device(self._device):
            stream = self._stream = self._stream or torch.cuda.Stream()  # type: ignore[no-untyped-call]
            # Libraries set up their work space for a stream on first use, which cannot be recorded.
            stream.wait_stream(torch.cuda.current_stream())
            graph, other = torch.cuda.CUDAGraph(), next(iter(self._living), None)
            with torch.cuda.stream(stream):
                work()
                # Not `torch.cuda.graph`, which would empty the allocator's caches for every leg.
                # Telemetry asks for memory figures from another thread meanwhile.
                graph.capture_begin(
                    other.pool() if other else None, capture_error_mode="thread_local"
                )
                try:
                    result = work()
                finally:
                    graph.capture_end()
            torch.cuda.current_stream().wait_stream(stream)
        self._living.add(graph)

        def replay() -> T:
            graph.replay()
            return result

        return replay
