"""CUDA graphs: a whole decoding step is recorded once and replayed with one launch."""

from collections.abc import Callable

import torch
from torch import Tensor

from numadeck.backends.torch.model import Cache, Inputs, Model
from numadeck.monitor import Monitor
from numadeck.planning.footprint import round_up

# A graph's shapes are fixed, so it attends over a multiple of this and is then recorded anew.
_LENGTH_STEP = 256


def graphs_available(device: torch.device) -> bool:
    return device.type == "cuda"


def graph_length(positions: int, context: int) -> int:
    return min(round_up(positions, _LENGTH_STEP), context)


class DecodeGraph:
    """One token's pass over one sequence's cache. `inputs` become the graph's own buffers."""

    def __init__(self, model: Model, inputs: Inputs, cache: Cache, length: int) -> None:
        self.length = length
        self._inputs = inputs
        # Running a step again only rewrites the same cache position, so it is harmless.
        expected = model.run(inputs, cache, Monitor()).float().clone()
        self._replay = record(lambda: model.run(inputs, cache, Monitor()), model.device)
        error = (self._replay() - expected).abs().max()
        if error > 0.01 * expected.abs().max():
            raise RuntimeError("the replayed step disagrees with the direct one")

    def __call__(self, inputs: Inputs) -> Tensor:
        for buffer, tensor in zip(self._inputs.tensors(), inputs.tensors(), strict=True):
            buffer.copy_(tensor)
        return self._replay()


def record(work: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    """A function that repeats the kernels of `work` on the same memory."""
    with torch.cuda.device(device):
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()  # type: ignore[no-untyped-call]
        # Libraries set up their work space for a stream on first use, which cannot be recorded.
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            work()
        torch.cuda.current_stream().wait_stream(stream)
        # Telemetry asks for memory figures from another thread meanwhile.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            result = work()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay
