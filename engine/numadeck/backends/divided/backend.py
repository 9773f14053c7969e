"""Runs the parts of a divided model in turn. Only activations cross, through pinned rows."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import numpy as np
import torch

from numadeck.arrays import Floats
from numadeck.backends.backend import LoadRequest
from numadeck.backends.batch import Batch
from numadeck.backends.divided.observing import JoinedObservation
from numadeck.backends.divided.streaming import Streaming
from numadeck.backends.local import LocalBackend
from numadeck.backends.native.backend import NativeBackend
from numadeck.backends.torch.backend import TorchBackend
from numadeck.backends.torch.transfers import host_buffer
from numadeck.backends.torch.walk import TorchWalk
from numadeck.monitor import Monitor, Quiet, Unit
from numadeck.planning.fit import shard_weight_bytes
from numadeck.planning.parts import divide_as_planned
from numadeck.planning.placement import Placement


class DividedBackend(LocalBackend):
    def __init__(self, request: LoadRequest, monitor: Monitor) -> None:
        super().__init__(request)
        self._divided = divided = divide_as_planned(self.plan, self.program)
        self._host: NativeBackend | None = None
        self._devices: dict[int, TorchBackend] = {}
        self._parts: list[LocalBackend] = []
        self.streaming: Streaming | None = None
        kinds = list(self.program.caches)
        self._pools = [[*map(kinds.index, each.program.caches)] for each in divided.parts]
        try:
            self._load(request, monitor)
        except BaseException:
            self.close()
            raise

    @property
    def fast_paths(self) -> tuple[str, ...]:
        names = dict.fromkeys(name for part in self._parts for name in part.fast_paths)
        return (*names, *([self.streaming.label] if self.streaming else ()))

    @contextmanager
    def adopt_thread(self) -> Iterator[None]:
        """torch's own threads would inherit the one CPU that the native backend pins us to."""
        with ExitStack() as undo:
            undo.enter_context(self._parts[-1].adopt_thread())
            if self._host and self.plan.device != "cpu":
                undo.enter_context(self._host.adopt_thread())
            yield

    def copy_page(self, pool: int, source: int, target: int) -> None:
        for part, pools in zip(self._parts, self._pools, strict=True):
            if pool in pools:
                part.copy_page(pools.index(pool), source, target)

    def multiply(self, weight: str, inputs: Floats) -> Floats:
        owners = (p for p in self._parts if any(each.name == weight for each in p.plan.weights))
        return next(owners).multiply(weight, inputs)

    def prove_placement(self) -> Placement:
        return self._host.prove_placement() if self._host else super().prove_placement()

    def close(self) -> None:
        self.streaming = None
        for part in reversed(self._parts):
            part.close()

    def _load(self, request: LoadRequest, monitor: Monitor) -> None:
        parts = zip(self._divided.parts, self.plan.parts, strict=True)
        requests = [replace(request, program=part.program, plan=plan) for part, plan in parts]
        progress = _Progress(monitor, sum(shard_weight_bytes(self.plan)))
        for at, own in enumerate(requests):
            if own.plan.placed_part:
                self._host = host = NativeBackend(own, progress)
                self._parts.append(host)
                self.isa, self.binding_problem = host.isa, host.binding_problem
                self.pinning_problem = host.pinning_problem
            else:
                self._devices[at] = TorchBackend(own, progress)
                self._parts.append(self._devices[at])
            progress.before += sum(shard_weight_bytes(own.plan))
        self.shortlists = self._parts[-1].shortlists
        self._note_compiling()

        device, programs = torch.device(self.plan.device), [own.program for own in requests]
        widths = {n: p.buffers[n] for p in programs for leg in p.legs for n in leg.arrivals}
        self._mailboxes = {
            name: host_buffer((self.plan.batch, width), torch.float32, device).zero_()
            for name, width in widths.items()
        }
        self._rows = {name: rows.numpy() for name, rows in self._mailboxes.items()}
        self._host_rows = [
            [[self._rows[name] for name in names] for names in (leg.arrivals, leg.departures)]
            for leg in (programs[0].legs if self._host else ())
        ]
        if self._host and any(plan.stream_bytes for plan in self.plan.parts):
            self.streaming = Streaming(
                self._divided, self._host, requests[0], self._devices, self._mailboxes, monitor
            )

    def _run(self, batch: Batch, monitor: Monitor | None) -> None:
        self._blamed: TorchBackend | None = None
        try:
            with ExitStack() as undo:
                for part in self._devices.values():
                    undo.enter_context(part.stepping())
                self._step(batch, monitor)
        except Exception as error:
            if not (self._blamed and self._blamed.recover(error, monitor)):
                raise
            self._run(batch, monitor)
        finally:
            self._note_compiling()

    def _step(self, batch: Batch, monitor: Monitor | None) -> None:
        self._post_given(batch)
        seen = JoinedObservation(batch.observation, self.program, self._divided)
        batches = [self._batch_for(at, batch, seen) for at in range(len(self._parts))]
        streaming = self.streaming
        if streaming and len(batch.inputs) < streaming.least_rows:
            streaming = None
        mailboxes = streaming.mailboxes if streaming else self._mailboxes
        walks: dict[int, TorchWalk] = {}
        for at, part in self._devices.items():
            self._blamed = part
            walks[at] = part.walk(batches[at], monitor, mailboxes)

        latest: TorchWalk | None = None
        for visit in self._divided.visits:
            started = time.perf_counter_ns()
            if streaming and visit.home is not None:
                self._blamed = self._devices[visit.home]
                seen.note_visitors(visit, streaming.run(visit, walks[visit.home].values))
                continue
            self._blamed, walk = self._devices.get(visit.part), walks.get(visit.part)
            if latest and latest is not walk:
                latest.settle()
                started = time.perf_counter_ns()
            if latest := walk:
                walk.run_leg(visit.leg)
            else:
                assert self._host is not None
                self._host.run_leg(batches[0], monitor, visit.leg, *self._host_rows[visit.leg])
            if visit is not self._divided.visits[-1]:
                seen.note_leg(visit, None if walk else started)
        for at, walk in walks.items():
            self._blamed = self._devices[at]
            walk.finish()
        seen.note_leg(self._divided.visits[-1], None)
        seen.finish()

    def _post_given(self, batch: Batch) -> None:
        column = 0
        for name in self.program.given if batch.given is not None else ():
            assert batch.given is not None
            start, column = column, column + self.program.buffers[name]
            if name in self._rows:
                self._rows[name][: len(batch.given)] = batch.given[:, start:column]

    def _batch_for(self, at: int, batch: Batch, seen: JoinedObservation) -> Batch:
        pools = self._pools[at]
        spans = [replace(span, pages=[span.pages[pool] for pool in pools]) for span in batch.spans]
        own = replace(batch, spans=spans, given=None, observation=seen.of_part(at))
        if at == len(self._parts) - 1:
            return own
        # The rows still tell a device whether this is a decoding step.
        rows = batch.logit_rows if at in self._devices else np.empty(0, np.int32)
        return replace(own, logit_rows=rows, hidden=None)

    def _note_compiling(self) -> None:
        self.compile_mode = self._parts[-1].compile_mode
        self.compile_seconds = sum(part.compile_seconds for part in self._parts)


class _Progress(Quiet):
    """Shows the parts' loads as one."""

    def __init__(self, parent: Monitor, total: int) -> None:
        super().__init__(parent)
        self.before, self._total = 0, total

    def progress(self, stage: str, done: int, total: int, unit: Unit = "bytes") -> None:
        shown = (self.before + done, self._total) if unit == "bytes" else (done, total)
        self.parent.progress(stage, *shown, unit)

    def weight_loaded(self, name: str) -> None:
        self.parent.weight_loaded(name)
