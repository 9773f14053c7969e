"""The loaded models by name, and the ledger of the memory that they hold or have been promised."""

import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from numadeck.errors import EngineError
from numadeck.monitor import Monitor
from numadeck.planning.fit import Credit, by_memory_node, credit_for
from numadeck.runtime.runner import Runner
from numadeck.runtime.scheduler import POLL_S


class Models:
    """Whoever adds or removes holds `changing`. Reading is free: the dictionary is swapped."""

    def __init__(self) -> None:
        self._runners: Mapping[str, Runner] = {}
        self._changing = threading.Lock()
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
        self._runners = {**self._runners, runner.name: runner}

    def unload(self, runner: Runner) -> None:
        self._runners = {name: each for name, each in self._runners.items() if each is not runner}
        runner.close()

    def credit(self, resident: Mapping[int, int], *, replaces: bool) -> Credit | None:
        """What a new model may count on beyond free memory, given our bytes on each node.

        One that replaces the others gets their memory. One that joins them must leave them the
        pages that they have not touched yet, which the system still counts as free.
        """
        if not self._runners:
            return None
        nodes, devices = Counter[int](), Counter[str]()
        for runner in self.runners:
            review = runner.preview.review
            if replaces:
                left = {node: size - nodes[node] for node, size in resident.items()}
                freed = credit_for(review.plan, left, review.draft)
                nodes.update(freed.node_bytes)
                devices.update(freed.device_bytes)
            else:
                nodes.subtract(_untouched_bytes(runner))
        return Credit(dict(nodes), dict(devices))


def _untouched_bytes(runner: Runner) -> Counter[int]:
    review, sizes = runner.preview.review, Counter[int]()
    for plan, share in ((review.plan, runner.untouched_share), (review.draft, 1.0)):
        for part in (each for each in (plan.each_part if plan else ()) if each.device == "cpu"):
            sizes.update(by_memory_node(part, (int(share * n) for n in part.cache.shard_bytes)))
            sizes.update(by_memory_node(part, part.scratch_bytes))
    return sizes
