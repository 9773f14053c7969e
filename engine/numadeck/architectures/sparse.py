"""Attention to chosen entries of the past. Operations find a memory by name, as they do a buffer:
it is what the latest `Remember` of that name has kept."""

from dataclasses import dataclass

from numadeck.architectures.operations import Norm, PagedCache, Rotation
from numadeck.architectures.weights import Weight


@dataclass(frozen=True, slots=True)
class Remember:
    """Norm and rotate keys, and keep them with their values, if any.

    Entry e is made at position (e + 1) · stride - 1, and is seen from there on.
    """

    memory: str
    key: str
    value: str | None
    cache: PagedCache
    key_norm: Norm | None = None
    rotation: Rotation | None = None


@dataclass(frozen=True, slots=True)
class Choose:
    """Scores a memory's entries, and lists the `count` best in ascending order, padded with -1.

    A score is Σ weight · max(query · key, 0) over the heads. With `adds_tail`, the list also has
    the entry that is still being pooled.

    With `block`, each head makes its own list, of blocks of so many entries. A block's score is
    its largest query · key, and the latest `forced` blocks are always taken.
    """

    memory: str
    query: str
    target: str
    heads: int
    count: int
    weights: str | None = None
    query_norm: Norm | None = None
    rotation: Rotation | None = None
    adds_tail: bool = False
    block: int | None = None
    forced: int = 0

    @property
    def target_width(self) -> int:
        return (self.heads if self.block else 1) * (self.count + self.adds_tail)


@dataclass(frozen=True, slots=True)
class Recall:
    """The entries of a memory that a query sees: all within its window, or those listed.

    `chosen` has one list, or one for each KV head. An item stands for `group` entries in a row.
    """

    memory: str
    chosen: str | None = None
    group: int = 1
    lists: int = 1


@dataclass(frozen=True, slots=True)
class AttendSparse:
    """One softmax over everything recalled. A memory without values lends the start of its keys."""

    query: str
    target: str
    heads: int
    value_width: int
    scale: float
    recalls: tuple[Recall, ...]
    rotation: Rotation | None = None
    query_norm: Norm | None = None
    sinks: Weight | None = None
    rotates_back: bool = False  # Undo the query's rotation on the result.
