"""The loaded models by name, and the ledger of the memory that they hold or have been promised."""

import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from numadeck.errors import EngineError
from numadeck.monitor import Monitor
from numadeck.planning.fit import Credit, by_memory_node, credit_for
from numadeck.planning.plan import LoadPlan
from numadeck.runtime.runner import Runner
from numadeck.runtime.scheduler import POLL_S


class Models:
    """Whoever adds or removes holds `changing`. Reading is free: the dictionary is swapped."""

    def __init__(self) -> None:
        self._runners: Mapping[str, Runner] = {}
        self._changing = threading.Lock()
        self._swapping = threading.Lock()  # A server that stops unloads its own without waiting.
        self.is_loading = False

    @contextmanager
    def changing(self, monitor: Monitor, *, loads: bool) -> Iterator[None]:
        while not self._changing.acquire(timeout=POLL_S):
            monitor.check()
        try:
            self.is_loading = loads
            yield
        finally:
            self.is_loading = False
            self._changing.release()

    @property
    def runners(self) -> list[Runner]:
        """In the order of their loading."""
        return list(self._runners.values())

    def find(self, name: str = "") -> Runner | None:
        """No name stands for the first."""
        runners = self._runners
        return runners.get(name) if name else next(iter(runners.values()), None)

    def require(self, name: str = "") -> Runner:
        if runner := self.find(name):
            return runner
        if names := ", ".join(self._runners):
            raise EngineError(f"No model called {name!r:.200} is loaded.", f"Name one of {names}.")
        raise EngineError("No model is loaded.", "Load one first.")

    def add(self, runner: Runner, name: str = "") -> None:
        runner.name = name or runner.name
        assert runner.name not in self._runners
        with self._swapping:
            self._runners = {**self._runners, runner.name: runner}

    def unload(self, runner: Runner) -> None:
        with self._swapping:
            self._runners = {name: e for name, e in self._runners.items() if e is not runner}
        runner.close()

    def credit(self, resident: Mapping[int, int], *, replaces: bool) -> Credit | None:
        """What a new model may count on beyond free memory, given our bytes on each node.

        One that replaces the others gets their memory. One that joins them must leave them the
        pages that they have not touched yet, which the system still counts as free.
        """
        if not self._runners:
            return None
        total = Credit()
        for runner in self.runners:
            review = runner.preview.review
            if replaces:
                left = {node: n - total.node_bytes.get(node, 0) for node, n in resident.items()}
                total += credit_for(review.plan, left, review.draft)
            else:
                total += _untouched(review.plan, runner.untouched_share)
                total += _untouched(review.draft, 1.0) if review.draft else Credit()
        return total


def _untouched(plan: LoadPlan, share: float) -> Credit:
    """A debt: this share of its caches, and its scratch."""
    sizes = Counter[int]()
    for part in (each for each in plan.own.each_part if each.device == "cpu"):
        sizes.subtract(by_memory_node(part, (int(share * n) for n in part.cache.shard_bytes)))
        sizes.subtract(by_memory_node(part, part.scratch_bytes))
    hosts = {each.host: _untouched(each.plan, share) for each in plan.shares[:-1]}
    return Credit(dict(sizes), hosts=hosts)
