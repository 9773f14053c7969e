"""A request that reads its tokens once, for their logits or hidden states."""

from bisect import bisect_left
from collections.abc import Sequence

import numpy as np

from numadeck.arrays import Floats
from numadeck.backends.batch import Output
from numadeck.runtime.requests import Request


class Reading(Request[Output]):
    def __init__(self, tokens: Sequence[int], logits_at: Sequence[int], hidden: bool) -> None:
        """`logits_at` holds ascending positions."""
        super().__init__(tokens)
        self.wants_hidden = hidden
        self._logits_at = logits_at
        self._read = 0
        self._logits: Floats | None = None
        self._hidden: Floats | None = None

    @property
    def skippable(self) -> int:
        return self._read

    def logit_rows(self, position: int, count: int) -> Sequence[int]:
        first, last = (bisect_left(self._logits_at, at) for at in (position, position + count))
        return [at - position for at in self._logits_at[first:last]]

    def absorb(self, position: int, inputs: list[int], output: Output) -> int:
        first = bisect_left(self._logits_at, position)
        self._logits = _filled(self._logits, len(self._logits_at), first, output.logits)
        if output.hidden is not None:
            self._hidden = _filled(self._hidden, len(self.tokens), position, output.hidden)
        self._read = max(self._read, position + len(inputs))
        self.is_done = self._read == len(self.tokens)
        return len(inputs)

    def deliver(self) -> None:
        if self.is_done and self._logits is not None:
            output, self._logits, self._hidden = Output(self._logits, self._hidden), None, None
            self._send(output)


def _filled(whole: Floats | None, rows: int, first: int, part: Floats) -> Floats:
    if whole is None:
        whole = np.empty((rows, part.shape[1]), np.float32)
    whole[first : first + len(part)] = part
    return whole
