"""Runs a program in C++, one call for each step."""

import os
import threading
import traceback
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import cast

import numpy as np

from numadeck import _native
from numadeck.arrays import Bytes, Floats, TokenIds
from numadeck.backends.backend import LoadRequest
from numadeck.backends.batch import Batch
from numadeck.backends.local import LocalBackend
from numadeck.backends.native.loading import LoadedWeight, WeightLoader
from numadeck.backends.native.proof import Region, prove_placement
from numadeck.backends.observing import Delay
from numadeck.errors import CancelledError, DeviceError, EngineError, FitError
from numadeck.monitor import Monitor
from numadeck.planning.fit import shard_weight_bytes
from numadeck.planning.placement import Placement
from numadeck.planning.plan import LoadPlan, Shard

# A draft model shares its target's threads: two pools would spin on each other's CPUs.
_pools: weakref.WeakValueDictionary[tuple[Shard, ...], _native.Pool] = weakref.WeakValueDictionary()
os.register_at_fork(after_in_child=_pools.clear)  # Threads do not survive a fork.

_UNSEEN = None, False, Delay()


@dataclass(slots=True)
class _Loaded:
    pool: _native.Pool
    weights: _native.Weights
    by_name: dict[str, LoadedWeight]
    matrices: dict[str, _native.Matrix]
    decoder: _native.Decoder


def choose_isa(wanted: str) -> str:
    """The instruction set to run: the fastest for "auto", else `wanted` if this CPU has it."""
    supported = _native.supported_isas()
    if wanted == "auto":
        return supported[0]
    if wanted not in supported:
        raise DeviceError(
            f"This CPU has no instruction set called {wanted!r}.",
            f"Choose auto or one of: {', '.join(supported)}.",
        )
    return wanted


class NativeBackend(LocalBackend):
    def __init__(self, request: LoadRequest, monitor: Monitor) -> None:
        super().__init__(request)
        self.isa = choose_isa(request.settings.isa)
        self._process = os.getpid()
        self._rows = {weight.name: weight.rows for weight in self.program.weights}
        self._adopted: set[int] = set()  # Threads inside `adopt_thread`.
        with _reserving("the weights"):
            self._state: _Loaded | None = self._load(request, monitor)
        self.binding_problem = self._loaded.weights.binding_problem
        self.pinning_problem = self._loaded.pool.pinning_problem
        if self.binding_problem:
            monitor.warn(f"Memory is not bound to its nodes: {self.binding_problem}.")
        if self.pinning_problem:
            monitor.warn(f"Threads are not pinned to their CPUs: {self.pinning_problem}.")

    def _load(self, request: LoadRequest, monitor: Monitor) -> _Loaded:
        pool = _pool_for(self.plan.shards)
        weights = _native.Weights(pool, self.isa, shard_weight_bytes(self.plan))
        by_name = WeightLoader(weights, request, monitor).load_all()
        matrices = {name: own for name, own in by_name.items() if isinstance(own, _native.Matrix)}
        return _Loaded(pool, weights, by_name, matrices, self._decoder(weights, by_name, self.plan))

    def _decoder(
        self, weights: _native.Weights, by_name: dict[str, LoadedWeight], plan: LoadPlan
    ) -> _native.Decoder:
        cache = plan.cache
        pools = [(pool.pages, pool.owners) for pool in cache.pools]
        with _reserving("the KV cache and the activations"):
            return _native.Decoder(
                weights,
                self.program,
                by_name,
                plan.batch,
                cache.format,
                cache.context,
                pools,
                cache.slots,
            )

    def replan(self, plan: LoadPlan) -> bool:
        nodes = [[shard.memory_node for shard in each.shards] for each in (plan, self.plan)]
        if plan.backend != "native" or plan.weights != self.plan.weights or nodes[0] != nodes[1]:
            return False
        loaded, pool = self._loaded, _pool_for(plan.shards)
        loaded.weights.use_pool(pool)
        loaded.decoder = self._decoder(loaded.weights, loaded.by_name, plan)
        loaded.pool, self.plan = pool, plan
        if threading.get_ident() in self._adopted:
            pool.adopt_caller()
        return True

    @property
    def _loaded(self) -> _Loaded:
        if self._state is None:
            raise EngineError("The model has been unloaded.", "Load it again.")
        if self._process != os.getpid():
            raise EngineError(
                "The model was loaded before this process was forked; its threads stayed behind.",
                "Load it again in this process.",
            )
        return self._state

    @contextmanager
    def adopt_thread(self) -> Iterator[None]:
        self._loaded.pool.adopt_caller()
        self._adopted.add(threading.get_ident())
        try:
            yield
        finally:
            self._adopted.discard(threading.get_ident())
            for pool in list(_pools.values()):  # `replan` or `close` may have let go of ours.
                pool.release_caller()

    def copy_page(self, pool: int, source: int, target: int) -> None:
        self._loaded.decoder.copy_page(pool, source, target)

    def _run(self, batch: Batch, monitor: Monitor | None) -> None:
        self.run_leg(batch, monitor, None)

    def run_leg(
        self,
        batch: Batch,
        monitor: Monitor | None,
        leg: int | None,
        arrivals: Sequence[Floats] = (),
        departures: Sequence[Floats] = (),
    ) -> None:
        """One of `Program.legs`, with rows for each buffer that crosses; or the whole program."""
        has_tokens = self.program.vocabulary is not None
        decoder, seen = self._loaded.decoder, batch.observation
        choices, is_timed, delay = (seen.choices, seen.is_timed, seen.delay) if seen else _UNSEEN
        if not decoder.step(
            [(len(s.inputs), s.position, s.pages, s.read_slot, s.write_slot) for s in batch.spans],
            cast(TokenIds, batch.inputs) if has_tokens else None,
            batch.given,
            batch.rope_angles,
            batch.logit_rows,
            batch.logits,
            batch.hidden,
            batch.stop.cell,
            monitor.check if monitor else None,
            choices,
            is_timed,
            delay,
            leg,
            arrivals,
            departures,
        ):
            raise CancelledError
        if seen and seen.is_timed:
            seen.marks = decoder.marks()

    def multiply(self, weight: str, inputs: Floats) -> Floats:
        loaded = self._loaded
        outputs = np.empty((len(inputs), self._rows[weight]), np.float32)
        for start in range(0, len(inputs), self.plan.batch):
            batch = slice(start, start + self.plan.batch)
            loaded.decoder.multiply(loaded.matrices[weight], inputs[batch], outputs[batch])
        return outputs

    def close(self) -> None:
        self._state = None

    def prove_placement(self) -> Placement:
        return prove_placement(self, self.regions(), self.worker_affinities())

    def regions(self) -> list[Region]:
        """Where the weights, the scratch and the page pools lie."""
        decoder = self._loaded.decoder
        found = [
            Region("weights", name, *region)
            for name, weight in self._loaded.by_name.items()
            for region in weight.regions()
        ]
        found += [Region("scratch", "", *region) for region in decoder.scratch_regions()]
        found += [Region("cache", "", *region) for region in decoder.cache_regions()]
        return found

    def worker_affinities(self) -> list[list[list[int]]]:
        """By shard and worker, the CPUs that the kernel allows it while a step runs."""
        return self._loaded.pool.affinities()

    def read_blocks(
        self, weight: str, item: int = 0, start: int = 0, stop: int | None = None
    ) -> Bytes:
        """Rows of a matrix as GGUF lays them out: [rows, bytes]. `start` is a whole tile.

        A q8align block ends in its fp32 scale.
        """
        return self._loaded.weights.read_blocks(self._loaded.matrices[weight], item, start, stop)

    def read_stack(self, weight: str, first: int, rows: Bytes) -> None:
        """Fills `rows` likewise with whole matrices, on all threads."""
        self._loaded.weights.read_stack(self._loaded.matrices[weight], first, rows)

    def observe(self, weight: str) -> None:
        """Keep the rows that a matrix multiplies from now on. Not for a router."""
        self._loaded.matrices[weight].observe()

    def take_observed(self, weight: str, item: int = 0) -> Floats:
        """Those of one matrix of a stack, since they were last taken."""
        return self._loaded.matrices[weight].take_observed(item)


def _pool_for(shards: tuple[Shard, ...]) -> _native.Pool:
    if pool := _pools.get(shards):
        return pool
    try:
        pool = _pools[shards] = _native.Pool([(shard.memory_node, shard.cpus) for shard in shards])
        return pool
    except OSError as error:
        raise DeviceError(
            f"The system refused to start the threads: {error.strerror}.", "Choose fewer threads."
        ) from None


@contextmanager
def _reserving(what: str) -> Iterator[None]:
    """Frees what failed work had taken, which its traceback would otherwise keep."""
    try:
        yield
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)
        if isinstance(error, MemoryError):
            raise FitError(
                f"The system refused memory for {what}.", "Choose a smaller format or context."
            ) from None
        raise
