"""One sequence with a backend's pools to itself, for work that needs no scheduler."""

from collections.abc import Sequence

import numpy as np

from numadeck.architectures.program import Program
from numadeck.arrays import Floats, TokenIds
from numadeck.backends.backend import Backend
from numadeck.backends.batch import NO_PAGE, NO_SLOT, Batch, Output, Span, StopFlag
from numadeck.errors import ContextError, PromptError
from numadeck.monitor import Monitor
from numadeck.planning.cache import pages_for
from numadeck.planning.plan import LoadPlan, PoolPlan


def require_room(plan: LoadPlan, length: int) -> None:
    if length > plan.cache.context:
        raise ContextError(
            f"{length:,} tokens exceed the context of {plan.cache.context:,}.",
            "Shorten the input or load the model with a larger context.",
        )


def require_tokens(count: int) -> None:
    if count == 0:
        raise PromptError("The input has no tokens.", "Give at least one.")


def unknown_tokens(vocabulary: int) -> PromptError:
    return PromptError(
        f"Token ids must be a flat list of whole numbers from 0 to {vocabulary - 1}.",
        "Use this model's own tokenizer.",
    )


class SoloSequence:
    """Takes each pool's pages in turn, so it overwrites any other sequence of the backend."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.length = 0
        self._prompt_length = 0
        self._tokens: list[int] = []
        self._slot = NO_SLOT

    def rollback(self, length: int) -> None:
        """Forget every position from `length` on. A windowed pool that has wrapped has less."""
        is_inside_state = self._slot != NO_SLOT and 0 < length < self.length
        if not 0 <= length <= self.length or is_inside_state:
            raise ValueError(f"cannot roll {self.length} positions back to {length}")
        self._slot = self._slot if length else NO_SLOT
        self.length = length
        self._prompt_length = min(self._prompt_length, length)

    def forward(
        self,
        inputs: Sequence[int] | TokenIds | Floats,
        *,
        logits_at: Sequence[int] = (-1,),
        hidden: bool = False,
        monitor: Monitor | None = None,
        tokens: Sequence[int] | TokenIds = (),
    ) -> Output:
        """Append token ids, or without a prologue hidden states, and the `tokens` behind them.

        `logits_at` holds ascending indices into `inputs`; negative ones count from the end. The
        first inputs are the prompt. After a failure, `length` counts the finished batches.
        """
        backend, monitor = self.backend, monitor or Monitor()
        values, batch = self._checked(inputs), backend.plan.batch
        count, length = len(values), self.length + len(values)
        if self.length == 0:
            self._prompt_length = length
        rows = [at + count if at < 0 else at for at in logits_at] if backend.program.head else []
        if rows and (rows != sorted(rows) or rows[0] < 0 or rows[-1] >= count):
            raise ValueError(f"logits_at must ascend within the {count} inputs")
        self._tokens[self.length :] = tokens if backend.program.vocabulary is None else values

        outputs = []
        for start in range(0, count, batch):
            monitor.check()
            stop = min(start + batch, count)
            end = self.length + stop - start
            span = Span(
                values[start:stop],
                self.length,
                [_ring(pool, self.length, end) for pool in backend.plan.cache.pools],
                [row - start for row in rows if start <= row < stop],
                length,
                self._prompt_length,
                hidden,
                self._slot,
                int(self._slot == 0) if backend.plan.cache.slots else NO_SLOT,
                self._tokens[max(0, self.length - backend.program.reach) : end],
            )
            outputs += backend.run([span], monitor=monitor)
            self.length, self._slot = end, span.write_slot
            backend.require_finite(outputs[-1])
            if count > batch:
                monitor.progress("Reading the prompt", stop, count, "tokens")
        if len(outputs) == 1:
            return outputs[0]
        states = [each.hidden for each in outputs if each.hidden is not None]
        logits = np.concatenate([each.logits for each in outputs])
        return Output(logits, np.concatenate(states) if states else None)

    def _checked(self, inputs: Sequence[int] | TokenIds | Floats) -> TokenIds | Floats:
        values, vocabulary = np.asarray(inputs), self.backend.program.vocabulary
        require_tokens(values.size)
        require_room(self.backend.plan, self.length + len(values))
        if vocabulary is None:
            return np.ascontiguousarray(values, np.float32)
        is_ids = values.ndim == 1 and values.dtype.kind in "iu"
        if not is_ids or values.min() < 0 or values.max() >= vocabulary:
            raise unknown_tokens(vocabulary)
        return values.astype(np.int32)


def trial_batch(program: Program, plan: LoadPlan, position: int, count: int, slot: int) -> Batch:
    """Made-up tokens for checking or timing single operations. It writes `slot`, 0 or 1."""
    end = position + count
    tokens = np.arange(position, end, dtype=np.int32) % (program.vocabulary or 1)
    pages = [_ring(pool, position, end) for pool in plan.cache.pools]
    slots = (1 - slot if position else NO_SLOT, slot) if plan.cache.slots else (NO_SLOT, NO_SLOT)
    span = Span(tokens, position, pages, (), end, end, False, *slots)
    angles = [rope.angles(position, end, end, end) for rope in program.ropes]
    nothing = np.empty(0, np.int32), np.empty((0, 0), np.float32)
    return Batch([span], tokens, angles, *nothing, None, StopFlag())


def _ring(pool: PoolPlan, position: int, end: int) -> list[int]:
    first = pool.first_seen(position)
    return [NO_PAGE] * first + [tile % pool.pages for tile in range(first, pages_for(end))]
