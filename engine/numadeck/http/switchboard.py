"""Finds the model that a request names, loading it and making room for it if that is allowed."""

import dataclasses
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from numadeck.checkpoints.library import scan_library
from numadeck.errors import SettingsError
from numadeck.hardware.memory_sampler import MemorySampler
from numadeck.hardware.topology import read_topology
from numadeck.http import failures
from numadeck.http.failures import ApiError
from numadeck.loading.inspection import inspect_settings, preview_load
from numadeck.loading.library import with_support
from numadeck.monitor import Monitor, Quiet, WarningCollector
from numadeck.planning.fit import Credit
from numadeck.planning.review import PlanReview, require_fit
from numadeck.protocol.preview import Preview
from numadeck.protocol.server_report import ServedModel, ServerOptions
from numadeck.records.local_profiles import adapt_to_this_machine
from numadeck.records.profiles import Profile, list_profiles
from numadeck.runtime.meter import Meter
from numadeck.runtime.models import Models
from numadeck.runtime.runner import Runner
from numadeck.runtime.scheduler import POLL_S
from numadeck.runtime.starting import load_prepared, prepare
from numadeck.settings import Settings
from numadeck.settings.parser import parse_settings

_SCAN_FRESH_S = 5.0
_MOST_WARNINGS = 100
_OF_ONE_MODEL = (
    "task",
    "pooling",
    "draft",
    "adapter",
    "weight_budget",
    "overcommit",
    "host_layers",
)


@dataclasses.dataclass(frozen=True)
class Offer:
    """A model that a request may name."""

    settings: Settings
    size_bytes: int = 0
    architecture: str = ""
    profile: Profile | None = None


@dataclasses.dataclass(frozen=True)
class Library:
    """How models are found and loaded on demand."""

    settings: Settings = dataclasses.field(default_factory=Settings)
    folders: tuple[str, ...] = ()
    meter: Meter | None = None


class Switchboard:
    """A name is only ever looked up among those on offer, so it cannot be a path."""

    def __init__(
        self, models: Models, options: ServerOptions, library: Library | None = None
    ) -> None:
        self.models, self._options, self._library = models, options, library or Library()
        self._named: dict[str, Offer] = {}  # At the start. The first is the default.
        self._scanned: tuple[float, dict[str, Offer]] = (-_SCAN_FRESH_S, {})
        self._lock = threading.Lock()
        self._users = Counter[Runner]()
        self._own: dict[str, Runner] = {}  # Those that may be unloaded, least recently used first.
        self._leaving: Runner | None = None
        self._unknown: set[str] = set()

    def start_with(self, settings: Settings, monitor: Monitor) -> Runner:
        """Loads a model that the operator has named, which may be downloaded."""
        prepared = prepare(settings, monitor, self._credit(replaces=False))
        name = prepared.preview.name
        if name in self._named:
            raise SettingsError(f"Two of the models are called {name}.", "Rename one of them.")
        self._named[name] = Offer(settings)
        return self._add(load_prepared(prepared, monitor, self._library.meter), name)

    def offers(self) -> dict[str, Offer]:
        loaded = {runner.name: Offer(runner.preview.settings) for runner in self.models.runners}
        return (
            self._named
            | loaded
            | {
                name: offer
                for name, offer in self._scan().items()
                if name not in loaded | self._named
            }
        )

    def loaded(self) -> tuple[ServedModel, ...]:
        return tuple(map(_describe, self.models.runners))

    def preview(self, name: str, monitor: Monitor) -> Preview:
        """Without loading anything."""
        name = self._resolve(name)
        if runner := self.models.find(name):
            return runner.preview
        if name not in (offers := self.offers()):
            raise failures.no_model()
        settings = _settings_of(offers[name], monitor)
        return preview_load(
            inspect_settings(settings, _offline(monitor)), settings, monitor=monitor
        )

    @contextmanager
    def lease(self, name: str, monitor: Monitor) -> Iterator[Runner]:
        """The model is not unloaded to make room meanwhile."""
        name = self._resolve(name)
        while (runner := self._take(name)) is None:
            if name not in self.offers() and not self.models.is_loading:
                raise failures.no_model()
            with self.models.changing(monitor, loads=True):
                if (lost := self.models.find(name)) and self._can_reconnect(lost):
                    self.models.unload(lost)
                if not self.models.find(name) and (offer := self.offers().get(name)):
                    self._load(name, _settings_of(offer, monitor), _offline(monitor))
                if runner := self._take(name):  # Before the next load can push it out.
                    break
            name = self._resolve(name)
        try:
            yield runner
        finally:
            with self._lock:
                self._users -= Counter([runner])
                if self._own.get(runner.name) is runner:
                    self._own[runner.name] = self._own.pop(runner.name)

    def close(self) -> None:
        """Unloads what it has loaded."""
        with self._lock:
            own, self._own = self._own, {}
        for runner in own.values():
            self.models.unload(runner)

    def _resolve(self, asked: str) -> str:
        """An empty name stands for whichever model comes first."""
        for name in (asked, asked.removesuffix(":latest")):  # Ollama's clients add that.
            if name and (self.models.find(name) or name in self._named or name in self._scan()):
                return name
        if asked and self._options.strict_names and not self.models.is_loading:
            message = f"There is no model called {asked!r:.200}. GET /v1/models lists them."
            raise ApiError(404, "model_not_found", message, "model")
        if asked and self._options.strict_names:
            return asked
        name = f"{asked!a:.100}"
        if asked and name not in self._unknown and len(self._unknown) < _MOST_WARNINGS:
            self._unknown.add(name)
            Monitor().warn(f"There is no model called {name}, so the default one answers.")
        return next(iter(self._named), "")

    def _take(self, name: str) -> Runner | None:
        with self._lock:
            if (runner := self.models.find(name)) is None or runner is self._leaving:
                return None
            if self._can_reconnect(runner):
                return None
            self._users[runner] += 1
            return runner

    def _can_reconnect(self, runner: Runner) -> bool:
        """A model of ours that has lost a host is loaded again for the next request."""
        return runner.failure is not None and self._own.get(runner.name) is runner

    def _scan(self) -> dict[str, Offer]:
        if self._options.library and time.monotonic() - self._scanned[0] > _SCAN_FRESH_S:
            base = parse_settings(dict.fromkeys(_OF_ONE_MODEL), self._library.settings)
            entries = map(with_support, scan_library(self._library.folders, WarningCollector()))
            offers = {
                each.name: Offer(
                    replace(base, model=each.model), each.size_bytes, each.architecture
                )
                for each in entries
                if each.complete and not each.problem
            }
            for entry in list_profiles():
                if entry.profile:
                    offers[entry.name] = Offer(entry.profile.settings, profile=entry.profile)
            self._scanned = time.monotonic(), offers
        return self._scanned[1]

    def _load(self, name: str, settings: Settings, monitor: Monitor) -> None:
        inspection = inspect_settings(settings, monitor)
        inspection.draft_for(settings, monitor)

        def review(*, replaces: bool) -> PlanReview:
            credit = self._credit(replaces=replaces)
            return preview_load(inspection, settings, credit, monitor=monitor).review

        # Nothing is unloaded for a model that would not fit even alone.
        require_fit(review(replaces=True), settings)
        while not review(replaces=False).fit.fits:
            if not self._unload_one(monitor):
                break
        prepared = prepare(settings, monitor, self._credit(replaces=False))
        self._add(load_prepared(prepared, monitor, self._library.meter), name)

    def _unload_one(self, monitor: Monitor) -> bool:
        """The idle one that was used longest ago, or if none is idle, a busy one once it is."""
        with self._lock:
            own = [each for each in self._own.values() if each in self.models.runners]
            leaving = self._leaving = min(own, key=lambda each: each in self._users, default=None)
        if leaving is None:
            return False
        try:
            while leaving in self._users:
                monitor.check()
                time.sleep(POLL_S)
            self.models.unload(leaving)
            with self._lock:
                self._own.pop(leaving.name, None)
        finally:
            self._leaving = None
        return True

    def _add(self, runner: Runner, name: str) -> Runner:
        with self._lock:
            self.models.add(runner, name)
            self._own[name] = runner
        return runner

    def _credit(self, *, replaces: bool) -> Credit | None:
        return self.models.credit(MemorySampler(read_topology()).sample(), replaces=replaces)


def _offline(monitor: Monitor) -> Monitor:
    quiet = Quiet(monitor)
    quiet.may_download = False
    return quiet


def _settings_of(offer: Offer, monitor: Monitor) -> Settings:
    if offer.profile is None:
        return offer.settings
    settings, notes = adapt_to_this_machine(offer.profile)
    for note in notes:
        monitor.warn(note)
    return settings


def _describe(runner: Runner) -> ServedModel:
    review = runner.preview.review
    size, quant = review.fit.model_bytes, review.choices["quant"].value
    return ServedModel(runner.name, quant, runner.context, size)
