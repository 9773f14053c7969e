"""A backend with no model. Its pages and slots hold checksums, and so its logits betray any
page that was lost, shared wrongly or overwritten."""

from types import SimpleNamespace
from zlib import crc32

import numpy as np
from msgspec.structs import replace

from numadeck.backends.local import LocalBackend
from numadeck.errors import CancelledError
from numadeck.planning.plan import PAGE
from tests.planning.machines import two_sockets
from tests.planning.shapes import Shape
from tests.runtime.crowd import VOCABULARY


class LedgerBackend(LocalBackend):
    def __init__(self, windows=(None,), slots=0, **settings):
        attentions = {at: {"window": window} for at, window in enumerate(windows)}
        shape = Shape(layers=len(windows), vocabulary=VOCABULARY, attentions=attentions)
        plan = shape.plan(two_sockets(), **{"context": 500, "batch": 64, **settings})
        plan = replace(plan, cache=replace(plan.cache, slots=slots))
        super().__init__(SimpleNamespace(program=shape.program, plan=plan))
        self.pages = [np.full((pool.pages, PAGE), -1) for pool in plan.cache.pools]
        self.states = [-1] * slots
        self.steps = []  # For each, the position and length of every span.

    def copy_page(self, pool, source, target):
        self.pages[pool][target] = self.pages[pool][source]

    def multiply(self, weight, inputs):
        raise NotImplementedError

    def close(self):
        pass

    def _run(self, batch, monitor):
        assert len(batch.inputs) <= self.plan.batch
        assert len(batch.spans) <= self.plan.cache.parallel
        # Like a real one, a stopped step leaves rubbish wherever it may write.
        spoiled, sums = batch.stop.is_set, []
        for span in batch.spans:
            self._write(span, spoiled)
        if spoiled:
            raise CancelledError
        for span in batch.spans:
            state = self.states[span.read_slot] if self.states and span.position else 0
            for row, token in enumerate(span.inputs):
                state = crc32(bytes([token]), state) if self.states else 0
                if row in span.logit_rows:
                    sums.append(crc32(self._seen(span, span.position + row), state))
            if self.states:
                assert 0 <= span.write_slot != span.read_slot
                self.states[span.write_slot] = state
        for logits, total in zip(batch.logits, sums, strict=True):
            logits[:] = np.random.default_rng(total).normal(0, 3, VOCABULARY)
        self.steps.append([(span.position, len(span.inputs)) for span in batch.spans])

    def _write(self, span, spoiled):
        at = np.arange(span.position, span.position + len(span.inputs))
        for memory, table in zip(self.pages, span.pages, strict=True):
            pages = np.array(table)[at // PAGE]
            assert pages.min() >= 0
            memory[pages, at % PAGE] = -2 if spoiled else at * VOCABULARY + span.inputs
        if self.states:
            self.states[span.write_slot] = -2

    def _seen(self, span, position):
        seen = []
        for pool, memory, table in zip(self.plan.cache.pools, self.pages, span.pages, strict=True):
            at = np.arange(max(0, position + 1 - (pool.window or position + 1)), position + 1)
            pages = np.array(table)[at // PAGE]
            assert pages.min() >= 0
            seen.append(memory[pages, at % PAGE])
        return np.concatenate(seen).tobytes()
