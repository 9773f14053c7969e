"""Runs the sample text through a model, a layer at a time, and learns from its inputs."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import msgspec
import numpy as np

from numadeck import _native
from numadeck.architectures.reading import read_weight
from numadeck.architectures.weights import Weight
from numadeck.arrays import Bytes, Floats, TokenIds
from numadeck.errors import NumericError, PromptError
from numadeck.formats import FORMATS, Format
from numadeck.loading.calibration.feedback import Feedback
from numadeck.loading.calibration.sample import read_sample, sample_windows, spread
from numadeck.loading.calibration.store import Arrays, Store
from numadeck.loading.inspection import Inspection
from numadeck.loading.sections import WINDOW, SectionLoader, States, cut_sections, run_section
from numadeck.monitor import Monitor
from numadeck.planning.mixing import raisable
from numadeck.planning.plan import LoadPlan
from numadeck.settings import Settings

VERSION = 2  # Of the cached files. Raise it when a method changes.
_MOST_FOR_FEEDBACK = 10e9  # Parameters, unless it is asked for.
_LEAST_VISITS = 64  # Tokens that an expert must have seen for their covariance to help.
_CHUNK_VALUES = 4 << 20
_LARGEST = 8 * 65504  # That any of the formats can hold.


class Calibration:
    """Measures one fetched model on the CPU, and caches what it finds."""

    def __init__(self, inspection: Inspection, settings: Settings, monitor: Monitor) -> None:
        self._checkpoint = inspection.checkpoint
        self._program = inspection.mapped.program
        # As good as the source for this purpose, and several times as fast.
        self._loader = SectionLoader.on_cpu(self._checkpoint, settings, "q8align")
        self._monitor = monitor
        self._sample = read_sample(settings.calibration_text, monitor)
        self._store = Store(self._fingerprint(inspection), monitor)
        is_small = inspection.mapped.summary.parameters <= _MOST_FOR_FEEDBACK
        self.feeds_back = (
            is_small if settings.calibration == "auto" else settings.calibration == "feedback"
        )

    def importance(self) -> Arrays:
        """By matrix, the mean square of each input."""
        return self._store.arrays("importance", self._measure_importance)

    def sensitivity(self, importance: Mapping[str, Floats]) -> dict[str, float]:
        """By matrix, how far rounding it alone to q4_0 moves its layer's output."""
        kind = "calibrated-sensitivity" if importance else "sensitivity"
        found = self._store.arrays(kind, lambda: self._measure_sensitivity(importance))
        return {name: float(value) for name, value in found.items()}

    def rounded(self, plan: LoadPlan, importance: Mapping[str, Floats]) -> dict[str, Path]:
        """The layers' matrices with error feedback. A cancelled run keeps what it has done."""
        formats = {each.name: each.format for each in raisable(plan)}
        weights = [weight for weight in self._program.weights if weight.name in formats]
        paths = {w: self._store.folder / f"{w.name}.{formats[w.name]}" for w in weights}
        sizes = {
            paths[w]: w.count * w.rows * FORMATS[formats[w.name]].row_bytes(w.columns)
            for w in weights
        }
        if missing := set(self._store.reserve(sizes)):
            wanted = {w: formats[w.name] for w in weights if paths[w] in missing}
            for weight, blocks in self._round_layers(wanted, importance):
                self._store.write(paths[weight], blocks)
        return {weight.name: path for weight, path in paths.items()}

    def _round_layers(
        self, wanted: Mapping[Weight, Format], importance: Mapping[str, Floats]
    ) -> Iterator[tuple[Weight, list[Bytes]]]:
        embedding, layers, _ = cut_sections(self._program)
        while wanted.keys().isdisjoint(layers[-1].weights):
            layers.pop()
        progress = partial(self._monitor.progress, "Rounding with feedback", unit="steps")
        progress(0, len(layers))
        states = self._loader.advance(embedding, States(self._windows), self._monitor)
        for done, layer in enumerate(layers, 1):
            weights = [weight for weight in layer.weights if weight in wanted]
            blocks: dict[Weight, list[Bytes]] = {weight: [] for weight in weights}
            with self._loader.watch(layer, weights, states, self._monitor) as backend:
                states = run_section(backend, states, self._monitor)
                for item in range(max((weight.count for weight in weights), default=0)):
                    latest, feedback = None, None
                    for weight in (each for each in weights if item < each.count):
                        inputs = backend.take_observed(weight.name, item)
                        # Queries, keys and values share their inputs, as gate and up do.
                        if latest is None or not np.array_equal(inputs, latest):
                            latest, feedback = inputs, None
                            if len(inputs) >= _LEAST_VISITS:
                                feedback = Feedback(inputs, self._monitor)
                        usual = importance.get(weight.name)
                        blocks[weight] += self._round(weight, item, wanted[weight], feedback, usual)
            yield from blocks.items()
            progress(done, len(layers))

    def _round(
        self,
        weight: Weight,
        item: int,
        format: Format,
        feedback: Feedback | None,
        usual: Floats | None,
    ) -> Iterator[Bytes]:
        """Without `feedback`, only the scales follow what the whole stack's inputs usually are."""
        step = max(1, _CHUNK_VALUES // weight.columns // 16) * 16
        for start in range(0, weight.rows, step):
            self._monitor.check()
            values = read_weight(
                self._checkpoint, weight, item, start, min(start + step, weight.rows)
            )
            if np.abs(values).max() > _LARGEST:
                cause = f"{weight.sources[item].tensor} holds values too large for {format}."
                raise NumericError(cause, "Choose q8align, bf16 or fp32.")
            yield (
                feedback.round(values, format)
                if feedback
                else _native.quantize(values, format, usual)
            )

    def _measure_importance(self) -> Arrays:
        embedding, layers, ending = cut_sections(self._program)
        states = self._loader.advance(
            embedding, States(spread(self._windows, 8, WINDOW // 2)), self._monitor
        )
        found: Arrays = {}
        for done, section in enumerate((*layers, ending)):
            self._monitor.progress("Calibrating", done, len(layers) + 1, "steps")
            states, energy = self._loader.observe(section, states, self._monitor)
            found |= energy
        self._monitor.progress("Calibrating", len(layers) + 1, len(layers) + 1, "steps")
        return found

    def _measure_sensitivity(self, importance: Mapping[str, Floats]) -> Arrays:
        embedding, layers, _ = cut_sections(self._program)
        states = self._loader.advance(
            embedding, States(spread(self._windows, 3, 64)), self._monitor
        )
        found: Arrays = {}
        for done, layer in enumerate(layers):
            self._monitor.progress("Ranking tensors", done, len(layers), "steps")
            exact = self._loader.advance(layer, states, self._monitor)
            for weight in layer.weights:
                if not weight.is_vector and weight.role != "router":
                    lossy = replace(
                        self._loader, formats={weight.name: "q4_0"}, importance=importance
                    )
                    drift = lossy.advance(layer, states, self._monitor).drift_from(exact, layer)
                    found[weight.name] = np.array(drift, np.float32)
            states = exact
        self._monitor.progress("Ranking tensors", len(layers), len(layers), "steps")
        return found

    @cached_property
    def _windows(self) -> list[TokenIds]:
        text = self._checkpoint.load_text(self._monitor)
        if text.tokenizer is None:
            raise PromptError(
                f"calibrate and weight_budget read a text, but {self._checkpoint.name} has no "
                "usable tokenizer.",
                "Put its tokenizer files beside the weights, or turn those settings off.",
            )
        return sample_windows(self._sample, text, self._program.max_context, self._monitor)

    def _fingerprint(self, inspection: Inspection) -> str:
        """Follows the content, so that a moved model is known and a fine-tuned one is not."""
        described = VERSION, self._sample, inspection.mapped.config
        digest = hashlib.sha256(msgspec.json.encode(described, enc_hook=str, order="sorted"))
        for weight in self._program.weights:
            self._monitor.check()
            digest.update(f"{weight.name}{weight.shape}".encode())
            for item in range(weight.count):
                digest.update(self._sampled_rows(weight, item))
        return digest.hexdigest()[:32]

    def _sampled_rows(self, weight: Weight, item: int) -> bytes:
        source, rows = weight.sources[item], sorted({0, weight.rows // 2, weight.rows - 1})
        if not source.is_as_stored:  # Any row of it would mean reading all.
            return self._checkpoint.read_rows(source.tensor, 0, 1).tobytes()
        return b"".join(
            read_weight(self._checkpoint, weight, item, at, at + 1).tobytes() for at in rows
        )
