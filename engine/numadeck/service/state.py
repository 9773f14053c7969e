"""What the engine keeps between commands."""

import threading
import time
from dataclasses import dataclass, field

from numadeck.hardware.memory_sampler import MemorySampler
from numadeck.hardware.topology import read_topology
from numadeck.loading.inspection import Inspection, inspect_settings, preview_load
from numadeck.planning.fit import Credit
from numadeck.planning.review import PlanReview
from numadeck.protocol.events import LoadStarted, ModelUnloaded
from numadeck.protocol.preview import Preview
from numadeck.runtime.meter import Meter
from numadeck.runtime.models import Models
from numadeck.runtime.runner import Runner
from numadeck.runtime.starting import load_prepared, prepare
from numadeck.service.hosting import Hosting
from numadeck.service.job import Job
from numadeck.service.share import HostedShare
from numadeck.service.watcher import Watcher
from numadeck.settings import Settings

# Headers serve previews for this long after their last use. A load always reads them afresh.
_HEADERS_FRESH_S = 60.0


@dataclass
class _Previewed:
    key: tuple[str | None, ...] = ()
    inspection: Inspection | None = None
    used_at: float = field(default_factory=time.monotonic)
    lock: threading.Lock = field(default_factory=threading.Lock)


class EngineState:
    """The work thread and the server's library load and unload; telemetry only reads."""

    def __init__(self) -> None:
        self.models = Models()
        self.review: PlanReview | None = None  # Of the model that was last loaded, or is loading.
        self.meter = Meter()
        self.hosting = Hosting(self.models)
        self.share = HostedShare()
        self.watcher = Watcher(self.models)
        self.topology = read_topology()
        self.memory = MemorySampler(self.topology)
        self._previewed = _Previewed()

    def preview(self, settings: Settings, job: Job) -> Preview:
        key, entry = (settings.model, settings.task, settings.adapter), self._previewed
        if entry.key != key or time.monotonic() - entry.used_at > _HEADERS_FRESH_S:
            entry = self._previewed = _Previewed(key)
        # Previews that were overtaken while they waited here drop out, which keeps the last quick.
        with entry.lock:
            job.check()
            entry.inspection = entry.inspection or inspect_settings(settings, job)
            entry.used_at = time.monotonic()
            return preview_load(entry.inspection, settings, self.credit(), monitor=job)

    def load(self, settings: Settings, job: Job, beside_as: str = "") -> Runner:
        """Beside other models, only one of the same name is replaced."""
        if beside_as:
            self.unload(job, beside_as)
            runner = load_prepared(prepare(settings, job, self.credit(replaces=False)), job)
        else:
            runner = self.load_unlisted(settings, job)
        self.models.add(runner, beside_as)
        return runner

    def load_unlisted(self, settings: Settings, job: Job) -> Runner:
        """No command or served request can reach this model. The caller closes it."""
        prepared = prepare(settings, job, self.credit())
        self._previewed = _Previewed()
        job.check()
        self.unload(job)
        self.review = prepared.preview.review
        job.emit(LoadStarted(prepared.preview))
        try:
            return load_prepared(prepared, job, self.meter)
        except BaseException:
            self.review = None
            raise

    def unload(self, job: Job, name: str = "") -> None:
        """No name stands for every model."""
        for runner in self.models.runners:
            if name in ("", runner.name):
                self.close(runner, job)

    def close(self, runner: Runner, job: Job) -> None:
        is_main = runner.preview.review is self.review or runner is self.models.find()
        self.review = None if is_main else self.review
        self.models.unload(runner)
        job.emit(ModelUnloaded(runner.name, is_main))

    def credit(self, *, replaces: bool = True) -> Credit | None:
        return self.models.credit(self.memory.sample(), replaces=replaces)
