"""What a cache holds of one sequence, and how much of it another could start from."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from numadeck.architectures.program import RopeTable
from numadeck.architectures.rope import DynamicRope, Rope
from numadeck.backends.batch import NO_PAGE, NO_SLOT
from numadeck.planning.cache import pages_for
from numadeck.planning.plan import PAGE, CachePlan


class Extent(NamedTuple):
    """The lengths on which some ropes depend."""

    length: int  # That the sequence is being extended to.
    prompt_length: int


@dataclass(eq=False, slots=True)
class CachedSequence:
    extent: Extent
    pages: list[list[int]]  # For each pool.
    tokens: list[int] = field(default_factory=list)  # Those that have been computed.
    slot: int = NO_SLOT  # The recurrent state after `tokens`.
    next_slot: int = NO_SLOT  # Where a step under way writes.
    branch_at: int = 0  # Where a later prompt is expected to part from this one.

    def reusable(self, plan: CachePlan, tokens: list[int], most: int) -> int:
        """How many of the first `most` tokens need not be computed again."""
        length = common_prefix(self.tokens, tokens, most)
        if plan.slots and length < len(self.tokens):
            return 0  # Recurrent state cannot be rewound.
        while (gap := self._first_gap(plan, length)) is not None:
            length = gap * PAGE
        return length

    def _first_gap(self, plan: CachePlan, length: int) -> int | None:
        """A page that the next position would attend to, and that a window has returned."""
        for pool, pages in zip(plan.pools, self.pages, strict=True):
            first = pool.first_seen(length)
            if pool.window and NO_PAGE in (seen := pages[first : pages_for(length)]):
                return first + seen.index(NO_PAGE)
        return None


def common_prefix(one: list[int], other: list[int], most: int) -> int:
    most, length = min(most, len(one), len(other)), 0
    if most <= 0 or one[0] != other[0]:
        return 0
    while length + PAGE <= most and one[length : length + PAGE] == other[length : length + PAGE]:
        length += PAGE
    return next((at for at in range(length, most) if one[at] != other[at]), most)


def keys_survive(ropes: Sequence[RopeTable], before: Extent, after: Extent, is_own: bool) -> bool:
    """Whether keys that were computed for one extent serve another.

    Like transformers, a reply with dynamic rope keeps its own older keys.
    """
    for rope in ropes:
        if isinstance(rope, DynamicRope):
            if not is_own and (rope.regime(*before) or rope.regime(*after)):
                return False
        elif isinstance(rope, Rope) and rope.regime(*before) != rope.regime(*after):
            return False
    return True
