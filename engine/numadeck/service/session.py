"""What the engine keeps between commands."""

import threading
import time
from dataclasses import dataclass, field

from numadeck.errors import EngineError
from numadeck.hardware.memory_sampler import MemorySampler
from numadeck.hardware.topology import read_topology
from numadeck.loading.inspection import Inspection, inspect_model, preview_load
from numadeck.planning.fit import Credit, credit_for
from numadeck.planning.review import PlanReview
from numadeck.protocol.events import LoadStarted, ModelUnloaded
from numadeck.protocol.preview import Preview
from numadeck.runtime.meter import Meter
from numadeck.runtime.runner import Runner
from numadeck.runtime.starting import load_prepared, prepare
from numadeck.service.hosting import Hosting
from numadeck.service.job import Job
from numadeck.settings import Settings

# Headers serve previews for this long after their last use. A load always reads them afresh.
_HEADERS_FRESH_S = 60.0


@dataclass
class _Previewed:
    key: tuple[str, str] = ("", "")
    inspection: Inspection | None = None
    used_at: float = field(default_factory=time.monotonic)
    lock: threading.Lock = field(default_factory=threading.Lock)


class Session:
    """Only the work thread loads and unloads; queries and telemetry read."""

    def __init__(self) -> None:
        self.runner: Runner | None = None
        self.review: PlanReview | None = None  # Of the model that is loaded or loading.
        self.meter = Meter()
        self.hosting = Hosting(lambda: self.runner)
        self.topology = read_topology()
        self.memory = MemorySampler(self.topology)
        self._previewed = _Previewed()

    def require_runner(self) -> Runner:
        if self.runner is None:
            raise EngineError("No model is loaded.", "Load one first.")
        return self.runner

    def preview(self, settings: Settings, job: Job) -> Preview:
        key, entry = (settings.model, settings.task), self._previewed
        if entry.key != key or time.monotonic() - entry.used_at > _HEADERS_FRESH_S:
            entry = self._previewed = _Previewed(key)
        # Previews that were overtaken while they waited here drop out, which keeps the last quick.
        with entry.lock:
            job.check()
            entry.inspection = entry.inspection or inspect_model(settings.model, settings.task, job)
            entry.used_at = time.monotonic()
            return preview_load(entry.inspection, settings, self.credit())

    def load(self, settings: Settings, job: Job) -> Runner:
        prepared = prepare(settings, job, self.credit())
        self._previewed = _Previewed()
        job.check()
        self.unload(job)
        self.review = prepared.preview.review
        job.emit(LoadStarted(prepared.preview))
        try:
            self.runner = load_prepared(prepared, job, self.meter)
        except BaseException:
            self.review = None
            raise
        return self.runner

    def unload(self, job: Job) -> None:
        if runner := self.runner:
            self.runner = self.review = None
            self.hosting.turnstile.interrupt()
            runner.close()
            job.emit(ModelUnloaded())

    def credit(self) -> Credit | None:
        review = self.review
        return credit_for(review.plan, self.memory.sample(), review.draft) if review else None
