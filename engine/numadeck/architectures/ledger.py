"""Accounts for every tensor of a checkpoint."""

import re
from collections.abc import Iterable, Mapping
from functools import cached_property

from numadeck.checkpoints.checkpoint import TensorInfo
from numadeck.errors import CheckpointError
from numadeck.monitor import Monitor

_MOST_LISTED = 12


class Ledger:
    """Compares the tensors that a model needs with those stored.

    Without `stored`, it only collects what a config implies.
    """

    def __init__(
        self, stored: Mapping[str, TensorInfo] | None, ignorable: Iterable[str] = ()
    ) -> None:
        self.stored = stored or {}
        self.has_headers = stored is not None
        self.needed: dict[str, tuple[int, ...]] = {}
        self.skipped = set(ignorable)
        self._warnings: dict[str, None] = {}

    @cached_property
    def biases(self) -> list[str]:
        return [name for name in self.stored if name.endswith(".bias")]

    def need(self, name: str, shape: tuple[int, ...]) -> str:
        self.needed[name] = shape
        return name

    def first_stored(self, *names: str) -> str:
        """The first of several spellings that is stored, else simply the first."""
        return next((name for name in names if name in self.stored), names[0])

    def unused(self) -> list[str]:
        return [name for name in self.stored if name not in self.needed]

    def warn(self, message: str) -> None:
        self._warnings[message] = None

    def settle(self, model: str, family: str, monitor: Monitor) -> None:
        """Raise one error that lists everything missing, unexpected or misshapen, or else warn."""
        missing, misshapen = [], []
        for name, shape in self.needed.items():
            if (info := self.stored.get(name)) is None:
                missing.append(name)
            elif info.shape != shape:
                misshapen.append(f"{name} is {list(info.shape)}, not {list(shape)}")
        unexpected = [name for name in self.unused() if name not in self.skipped]
        found = {"Missing": missing, "Unexpected": unexpected, "Misshapen": misshapen}
        if lines := [f"{kind}: {_listed(names)}." for kind, names in found.items() if names]:
            raise CheckpointError(
                "\n".join([f"The tensors of {model} do not match its {family} config.", *lines]),
                "Check that every shard is present, that config.json belongs to these weights, "
                "and that the task suits this model.",
            )
        for message in self._warnings:
            monitor.warn(message)


def _listed(entries: list[str]) -> str:
    """Name a few in full. Of many, name one of each kind and count those like it."""
    if len(entries) <= _MOST_LISTED:
        return "; ".join(entries)
    kinds: dict[str, list[str]] = {}
    for entry in entries:
        kinds.setdefault(re.sub(r"\.\d+\.", ".", entry), []).append(entry)
    lines = [
        first + (f" and {len(rest):,} like it" if rest else "") for first, *rest in kinds.values()
    ]
    shown = 2 * _MOST_LISTED
    more = [f"{len(lines) - shown:,} more kinds"] if len(lines) > shown else []
    return "; ".join(lines[:shown] + more)
