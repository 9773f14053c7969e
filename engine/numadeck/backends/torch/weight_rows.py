"""Reads and rounds a plan's matrices on all threads, a chunk of rows at a time."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import NamedTuple, TypeVar

import numpy as np

from numadeck.architectures.reading import block_factor, read_blocks, read_weight
from numadeck.architectures.weights import Weight
from numadeck.arrays import Bytes, Floats
from numadeck.backends.backend import LoadRequest
from numadeck.backends.torch.blocks import quantize
from numadeck.checkpoints.files import ModelFiles
from numadeck.errors import NumericError
from numadeck.formats import FORMATS, Format

T = TypeVar("T")
Part = tuple[Weight, int]  # One matrix of a weight's stack.

_MOST_THREADS = 32  # Each holds a chunk.


class Chunk(NamedTuple):
    part: Part
    start: int
    stop: int
    row: int  # Of the matrix that it is joined into.


class WeightRows:
    def __init__(self, request: LoadRequest) -> None:
        self._request, self._checkpoint = request, request.checkpoint
        self._formats = {each.name: each.format for each in request.plan.weights}
        self._threads = min(_MOST_THREADS, len(request.plan.shards[0].cpus))

    def ahead(self, read: Callable[[Chunk], T], chunks: Sequence[Chunk]) -> Iterator[T]:
        """The results in order, while the threads work on the next ones."""
        if len(chunks) == 1 or self._threads == 1:
            yield from map(read, chunks)
            return
        with ThreadPoolExecutor(self._threads) as pool:
            begun = (pool.submit(read, chunk) for chunk in chunks)
            coming: deque[Future[T]] = deque(islice(begun, self._threads))
            while coming:
                coming.extend(islice(begun, 1))
                yield coming.popleft().result()

    def values(self, chunk: Chunk) -> Floats:
        weight, item = chunk.part
        values = read_weight(self._checkpoint, weight, item, chunk.start, chunk.stop)
        if not np.isfinite(values).all():
            raise NumericError(
                f"{weight.sources[item].tensor} holds values that are not finite.",
                "The checkpoint is damaged; fetch or convert it again.",
            )
        return np.require(values, np.float32, ("C", "W"))

    def blocks(self, chunk: Chunk) -> Bytes:
        """In the planned format, as GGUF lays them out."""
        (weight, item), start, stop, _ = chunk
        format = self._formats[weight.name]
        if path := self._request.rounded.get(weight.name):
            size = FORMATS[format].row_bytes(weight.columns)
            span = (item * weight.rows + start) * size, (stop - start) * size
            return ModelFiles(path.parent, path.name).read_array(path.name, *span).reshape(-1, size)
        if self._keeps_blocks(chunk.part):
            blocks = read_blocks(self._checkpoint, weight.sources[item], start, stop)
            return np.require(blocks, requirements="W")
        try:
            return quantize(self.values(chunk), format, self._request.importance.get(weight.name))
        except OverflowError:
            raise out_of_range(chunk.part, format) from None

    def factor(self, part: Part) -> float:
        """What the blocks' values are still to be multiplied by."""
        source = part[0].sources[part[1]]
        return block_factor(self._checkpoint, source) if self._keeps_blocks(part) else 1.0

    def input_order(self, part: Part) -> list[int]:
        """Empty for the natural order."""
        if not self._keeps_blocks(part):
            return []
        order = self._checkpoint.input_order(part[0].sources[part[1]].tensor)
        return [] if order is None else list(order.tolist())

    def _keeps_blocks(self, part: Part) -> bool:
        """Whether the checkpoint's own blocks go to the device as they are."""
        source, format = part[0].sources[part[1]], self._formats[part[0].name]
        encoding = self._checkpoint.tensors[source.tensor].encoding
        return source.is_as_stored and encoding == format and not FORMATS[format].is_plain


def out_of_range(part: Part, format: Format) -> NumericError:
    weight, item = part
    return NumericError(
        f"{weight.sources[item].tensor} has values that {format} cannot hold.",
        "Load it as bf16, q8align or fp32.",
    )
