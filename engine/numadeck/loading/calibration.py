"""What a sample text shows about a model's matrices: their inputs' sizes, and their sensitivity."""

import hashlib
import io
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import replace

import msgspec
import numpy as np

from numadeck.arrays import Floats
from numadeck.bundled import resource
from numadeck.errors import PromptError, StorageError
from numadeck.folders import user_folder
from numadeck.loading.inspection import Inspection
from numadeck.loading.sections import SectionLoader, States, cut_sections, cut_windows
from numadeck.monitor import Monitor
from numadeck.settings import Settings
from numadeck.storage import write_atomically

VERSION = 1  # Of the cached files. Raise it when the measurement changes.
_TOKENS = 2048
_RANKING_TOKENS = 192  # Read once for every matrix of a layer.

Arrays = dict[str, Floats]


class Calibration:
    """Measures one fetched model layer by layer on the CPU, and caches what it finds."""

    def __init__(self, inspection: Inspection, settings: Settings, monitor: Monitor) -> None:
        self._checkpoint = inspection.checkpoint
        self._config = inspection.mapped.config
        self._program = inspection.mapped.program
        # As good as the source for this purpose, and several times as fast.
        self._loader = SectionLoader.on_cpu(self._checkpoint, settings, "q8align")
        self._monitor = monitor
        self._text = resource("texts", "calibration.txt").read_text(encoding="utf-8")
        self._key = self._fingerprint()

    def importance(self) -> Arrays:
        """By matrix, the mean square of each input."""
        return self._cached("importance", self._measure_importance)

    def sensitivity(self, importance: Mapping[str, Floats]) -> dict[str, float]:
        """By matrix, how far rounding it alone to q4_0 moves its layer's output."""
        kind = "calibrated-sensitivity" if importance else "sensitivity"
        found = self._cached(kind, lambda: self._measure_sensitivity(importance))
        return {name: float(value) for name, value in found.items()}

    def _measure_importance(self) -> Arrays:
        embedding, layers, ending = cut_sections(self._program)
        states = self._loader.advance(embedding, self._windows(_TOKENS), self._monitor)
        found: Arrays = {}
        for done, section in enumerate((*layers, ending)):
            self._monitor.progress("Calibrating", done, len(layers) + 1, "steps")
            states, energy = self._loader.observe(section, states, self._monitor)
            found |= energy
        self._monitor.progress("Calibrating", len(layers) + 1, len(layers) + 1, "steps")
        return found

    def _measure_sensitivity(self, importance: Mapping[str, Floats]) -> Arrays:
        embedding, layers, _ = cut_sections(self._program)
        states = self._loader.advance(embedding, self._windows(_RANKING_TOKENS), self._monitor)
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

    def _windows(self, tokens: int) -> States:
        tokenizer = self._checkpoint.load_text(self._monitor).tokenizer
        if tokenizer is None:
            raise PromptError(
                f"calibrate and weight_budget read a text, but {self._checkpoint.name} has no "
                "usable tokenizer.",
                "Put its tokenizer files beside the weights, or turn those settings off.",
            )
        return States(cut_windows(tokenizer, self._text, tokens, self._program.max_context))

    def _fingerprint(self) -> str:
        """Follows the content, so that a moved model is known and a fine-tuned one is not."""
        digest = hashlib.sha256(self._text.encode())
        digest.update(msgspec.json.encode(self._config, enc_hook=str, order="sorted"))
        for weight in self._program.weights:
            self._monitor.check()
            digest.update(f"{weight.name}{weight.shape}".encode())
            digest.update(self._checkpoint.read_rows(weight.sources[0].tensor, 0, 1).tobytes())
        return digest.hexdigest()[:32]

    def _cached(self, kind: str, measure: Callable[[], Arrays]) -> Arrays:
        path = user_folder("cache") / "calibration" / f"{self._key}-{kind}-{VERSION}.npz"
        try:
            with path.open("rb") as file, np.lib.npyio.NpzFile(file) as stored:
                return dict(stored)
        except (FileNotFoundError, NotADirectoryError):
            pass
        except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
            self._monitor.warn(f"The cached {path} cannot be read ({error}); measuring again.")
        found, content = measure(), io.BytesIO()
        np.savez(content, allow_pickle=False, **found)
        try:
            write_atomically(path, content.getvalue())
        except StorageError as error:
            self._monitor.warn(f"The calibration was not cached. {error}")
        return found
