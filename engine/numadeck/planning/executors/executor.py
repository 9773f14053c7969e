"""What planning asks of an executor. No answer may import torch or the native module."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from numadeck.architectures.operations import PagedCache
from numadeck.architectures.program import Program
from numadeck.architectures.weights import Weight
from numadeck.formats import Format, KvFormat
from numadeck.hardware.abilities import Abilities
from numadeck.hardware.devices import ResolvedDevice
from numadeck.planning.plan import CachePlan, Shard
from numadeck.settings import Settings, Store

# The process without a model. benchmarks/numa.py holds this against a measured peak.
PROCESS_BYTES = 50 << 20


@dataclass(frozen=True, slots=True)
class Assignment:
    """A program that an executor is to run, on which device and with which settings."""

    program: Program
    settings: Settings
    device: ResolvedDevice


class Executor(ABC):
    abilities: ClassVar[Abilities]
    process_bytes: ClassVar[int] = PROCESS_BYTES  # With the executor's libraries.

    @abstractmethod
    def arrange(self, shards: tuple[Shard, ...]) -> tuple[Shard, ...]:
        """Its own shards, given those that the settings ask for."""

    @abstractmethod
    def default_quant(self, device: ResolvedDevice) -> tuple[Format, str]:
        """What Auto makes of a source that is not quantized, and why."""

    @abstractmethod
    def weight_bytes(
        self, work: Assignment, weight: Weight, format: Format, store: Store, rows: tuple[int, ...]
    ) -> tuple[int, ...]:
        """On each shard, given how many of the rows each computes."""

    @abstractmethod
    def page_bytes(self, work: Assignment, cache: PagedCache, format: KvFormat) -> int:
        """One page of one KV head in one layer."""

    @abstractmethod
    def slot_bytes(self, work: Assignment, threads: tuple[int, ...]) -> tuple[int, ...]:
        """One copy of the recurrent state, on each shard."""

    @abstractmethod
    def scratch_bytes(
        self, work: Assignment, batch: int, cache: CachePlan, threads: tuple[int, ...]
    ) -> tuple[int, ...]:
        """Activations and work space on each shard, given its threads."""
