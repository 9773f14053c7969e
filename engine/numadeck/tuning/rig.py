"""Holds one model at a time for Tune or a sweep, and measures it."""

import math

import numpy as np

from numadeck.arrays import Floats, TokenIds
from numadeck.backends.solo import SoloSequence
from numadeck.hardware.memory_sampler import MemorySampler
from numadeck.hardware.topology import read_topology
from numadeck.loading.inspection import Inspection
from numadeck.loading.sections import cut_windows
from numadeck.monitor import Monitor
from numadeck.planning.fit import Credit, credit_for
from numadeck.planning.parts import operation_owners
from numadeck.protocol.bench_report import BenchReport, Workload
from numadeck.protocol.preview import Preview
from numadeck.runtime.meter import Meter
from numadeck.runtime.runner import Runner
from numadeck.runtime.starting import Prepared, load_prepared, refine
from numadeck.text.model_text import ModelText
from numadeck.tuning.bench import run_bench
from numadeck.tuning.divergence import CHUNK, Divergence
from numadeck.tuning.quality import evaluation_text, source_logits


class Rig:
    def __init__(
        self, inspection: Inspection, text: ModelText, meter: Meter | None, monitor: Monitor
    ) -> None:
        self.loads = 0
        self._inspection = inspection
        self._text = text
        self._meter = meter
        self._monitor = monitor
        self._runner: Runner | None = None
        self._is_calibrated = False
        self._unplanned: object = None
        self._source: tuple[TokenIds, Floats] | None = None
        self._divergences: dict[object, Divergence] = {}

    @property
    def runner(self) -> Runner:
        assert self._runner is not None
        return self._runner

    def credit(self) -> Credit | None:
        """The memory that the next load would get back."""
        if self._runner is None:
            return None
        return credit_for(self.runner.preview.review.plan, MemorySampler(read_topology()).sample())

    def switch(self, preview: Preview) -> None:
        """Loads only when the weights, or where they lie, must change."""
        prepared = Prepared(self._inspection, preview, text=self._text)
        prepared = refine(prepared, self._monitor, self.credit())
        is_calibrated, own = bool(prepared.importance), preview.settings
        # What changes the loaded model without showing in its plan.
        unplanned = own.isa, own.compile, own.layout, own.draft, own.memory_fraction
        unplanned_rounding = (own.calibration, own.calibration_text) if is_calibrated else None
        if self._runner and (unplanned, unplanned_rounding) == self._unplanned:
            if self._runner.preview.review.plan == prepared.preview.review.plan:
                self._runner.preview = prepared.preview
                return
            if self._runner.replan(prepared.preview):
                return
        self._is_calibrated, self._unplanned = is_calibrated, (unplanned, unplanned_rounding)
        self.close()
        self._runner = load_prepared(prepared, self._monitor, self._meter)
        self.loads += 1

    def close(self) -> None:
        if runner := self._runner:
            self._runner = None
            runner.close()

    def bench(self, workload: Workload) -> BenchReport:
        return run_bench(self.runner, workload, self._monitor)

    def divergence(self, tokens: int) -> Divergence:
        """On the start of the bundled text. Threads, nodes and batch do not change it."""
        plan = self.runner.preview.review.plan
        formats = tuple(weight.format for weight in plan.weights)
        key = (
            plan.backend,
            tuple(operation_owners(plan)),
            plan.dtype,
            plan.cache.format,
            formats,
            self._is_calibrated,
        )
        if key not in self._divergences:
            self._divergences[key] = self._measure_divergence(tokens)
        return self._divergences[key]

    def _measure_divergence(self, tokens: int) -> Divergence:
        runner, monitor = self.runner, self._monitor
        if self._source is None:
            tokenizer = runner.text.require_tokenizer()
            context = runner.preview.review.plan.cache.context
            window = cut_windows(tokenizer, evaluation_text(), tokens, context)[0]
            settings = runner.preview.settings
            self._source = window, source_logits(self._inspection, settings, window, monitor)
        window, expected = self._source
        found = Divergence()
        with runner.exclusive(monitor) as backend:
            sequence = SoloSequence(backend)
            for rows in np.array_split(range(len(expected)), math.ceil(len(expected) / CHUNK)):
                output = sequence.forward(window[rows], logits_at=range(len(rows)), monitor=monitor)
                found.add(expected[rows], output.logits, window[rows + 1])
        return found
