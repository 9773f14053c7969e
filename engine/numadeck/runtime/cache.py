"""Which pages and slots belong to which sequence, and the prefixes that are kept for reuse."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from numadeck.architectures.program import RopeTable
from numadeck.backends.batch import NO_PAGE, NO_SLOT, Span
from numadeck.planning.cache import SNAPSHOT_EVERY, pages_for
from numadeck.planning.plan import PAGE, CachePlan
from numadeck.runtime.pages import PagePool
from numadeck.runtime.sequences import CachedSequence, Extent, keys_survive


class Match(NamedTuple):
    """The first `length` tokens of `source`."""

    source: CachedSequence
    length: int


class SequenceCache:
    """A sequence is open while its owner extends it, and is then kept until room is needed.

    Any sequence can be the start of a new one, which shares its pages and copies one only to
    write to it. A kept sequence with recurrent state is a snapshot. For one thread at a time.
    """

    def __init__(
        self,
        plan: CachePlan,
        ropes: Sequence[RopeTable],
        copy_page: Callable[[int, int, int], None],
        reach: int = 0,
    ) -> None:
        self.plan = plan
        self.pools = [PagePool(pool.pages) for pool in plan.pools]
        self.slots = PagePool(plan.slots)
        self.opened: list[CachedSequence] = []
        self.kept: dict[CachedSequence, None] = {}  # The least recently used first.
        self._ropes = ropes
        self._reach = reach
        self._copy_page = copy_page

    def find(
        self, tokens: list[int], most: int, extent: Extent, own: CachedSequence | None = None
    ) -> Match:
        """The longest usable start of `tokens`. `own` is what their owner last had open."""
        best = Match(CachedSequence(extent, [[] for _ in self.pools]), 0)
        others = [*reversed(self.kept), *self.opened] if most else []
        for source in [own, *others] if own in self.kept else others:
            length = source.reusable(self.plan, tokens, most)
            if length > best.length and keys_survive(
                self._ropes, source.extent, extent, source is own
            ):
                best = Match(source, length)
        return best

    def open(
        self, match: Match, extent: Extent, own: CachedSequence | None = None
    ) -> CachedSequence:
        source, sequence = match.source, self._fork(match, extent)
        if source in self.kept:
            is_replaced = match.length == len(source.tokens) and not self.plan.slots
            if source is own or is_replaced:
                self.drop(source)
            else:
                self.kept[source] = self.kept.pop(source)
        self.opened.append(sequence)
        return sequence

    def has_room(self, wanted: Sequence[tuple[Match, int]]) -> bool:
        """Whether all these starts could grow to their lengths, if nothing else were kept."""
        for index, pool in enumerate(self.plan.pools):
            shared: set[int] = set()
            private = 0
            for (source, done), length in wanted:
                whole = source.pages[index][pool.first_seen(done) : done // PAGE]
                shared.update(whole)
                more = pages_for(length) - done // PAGE
                if pool.window:
                    more = min(more, pages_for(pool.window) + 1 - len(whole))
                private += more
            if len(shared) + private > pool.pages:
                return False
        return not self.plan.slots or 2 * len(wanted) <= self.plan.slots

    def aim(self, sequence: CachedSequence, extent: Extent) -> None:
        """Say where the sequence is heading. That can make its keys stale, which empties it."""
        if not keys_survive(self._ropes, sequence.extent, extent, is_own=True):
            self._truncate(sequence, 0)
        sequence.extent = extent

    def longest_step(self, sequence: CachedSequence) -> int:
        """A step must end where a snapshot is due."""
        return self._next_snapshot(sequence) - len(sequence.tokens)

    def reserve(self, sequence: CachedSequence, count: int) -> bool:
        """Make room for a step of `count` tokens. False if open sequences hold too much."""
        start = len(sequence.tokens)
        for index, (pool, pages) in enumerate(zip(self.pools, sequence.pages, strict=True)):
            if start % PAGE and not self._unshare(sequence, index, start // PAGE):
                return False
            while len(pages) < pages_for(start + count):
                if pool.free:
                    pages.append(pool.take())
                elif not self._evict(index, sequence):
                    return False
        while self.plan.slots and sequence.next_slot == NO_SLOT:
            if self.slots.free:
                sequence.next_slot = self.slots.take()
            elif self.kept:
                self.drop(next(iter(self.kept)))
            else:
                return False
        return True

    def span(
        self, sequence: CachedSequence, inputs: list[int], logit_rows: Sequence[int], hidden: bool
    ) -> Span:
        """Call once every sequence of the step has reserved, since that can take spare pages."""
        start = len(sequence.tokens)
        pages = [each[: pages_for(start + len(inputs))] for each in sequence.pages]
        slots = sequence.slot, sequence.next_slot
        tokens = sequence.tokens[max(0, start - self._reach) :] + inputs
        return Span(inputs, start, pages, logit_rows, *sequence.extent, hidden, *slots, tokens)

    def advance(self, sequence: CachedSequence, inputs: list[int], accepted: int) -> None:
        """A step has run, and the first `accepted` of its inputs stand."""
        start, snapshot = len(sequence.tokens), self._next_snapshot(sequence)
        if not self.plan.slots:
            sequence.tokens += inputs[:accepted]
        elif accepted == len(inputs):
            sequence.tokens += inputs
            sequence.slot, sequence.next_slot = sequence.next_slot, sequence.slot
        length = len(sequence.tokens)
        self._truncate(sequence, length)
        # A prompt's pages stay as spares behind the window: other prompts may start alike.
        generated = pages_for(sequence.extent.prompt_length)
        for index, pool in enumerate(self.plan.pools):
            for at in range(max(generated, pool.first_seen(start)), pool.first_seen(length)):
                self._give_back(sequence, index, at)
        if self.plan.slots and length == snapshot:
            self._file(self._fork(Match(sequence, length), sequence.extent))

    def keep(self, sequence: CachedSequence) -> None:
        """Close a sequence, leaving it for reuse."""
        self.opened.remove(sequence)
        self._truncate(sequence, len(sequence.tokens))
        if sequence.tokens:
            self._file(sequence)

    def drop(self, sequence: CachedSequence) -> None:
        if sequence in self.kept:
            del self.kept[sequence]
        else:
            self.opened.remove(sequence)
        self._truncate(sequence, 0)

    def rewind(self, sequence: CachedSequence, length: int) -> None:
        """Go back to `length` tokens, or to fewer if a window or recurrent state demands it."""
        self._truncate(sequence, sequence.reusable(self.plan, sequence.tokens, length))

    def usage(self) -> tuple[int, int, int]:
        """The fullest pool's pages: all, in open sequences, and only kept. For any thread."""
        found = [(0, 0, 0)]
        for index, pool in enumerate(self.pools):
            held = {page for each in self.opened.copy() for page in each.pages[index].copy()}
            running = len(held - {NO_PAGE})
            found.append((pool.size, running, max(0, pool.size - pool.free - running)))
        return max(found, key=lambda each: ((each[1] + each[2]) / max(each[0], 1), each[0]))

    def _next_snapshot(self, sequence: CachedSequence) -> int:
        # Before the prompt's last token, because the same prompt again needs that one's logits.
        done, last = len(sequence.tokens), sequence.extent.prompt_length - 1
        if not self.plan.slots or done >= last:
            return self.plan.context + 1
        if done < sequence.branch_at < last:
            last = sequence.branch_at
        return min(last, (done // SNAPSHOT_EVERY + 1) * SNAPSHOT_EVERY)

    def _fork(self, match: Match, extent: Extent) -> CachedSequence:
        source, length = match
        pages = [
            [pool.share(page) for page in own[: pages_for(length)]]
            for pool, own in zip(self.pools, source.pages, strict=True)
        ]
        return CachedSequence(extent, pages, source.tokens[:length], self.slots.share(source.slot))

    def _file(self, sequence: CachedSequence) -> None:
        """Keep a sequence, in place of those that it makes needless."""
        for other in list(self.kept):
            length = len(other.tokens)
            if sequence.reusable(self.plan, other.tokens, length) == length and keys_survive(
                self._ropes, sequence.extent, other.extent, is_own=False
            ):
                self.drop(other)
        self.kept[sequence] = None

    def _unshare(self, sequence: CachedSequence, index: int, at: int) -> bool:
        pool, pages = self.pools[index], sequence.pages[index]
        while pool.holders(pages[at]) > 1:
            if pool.free:
                shared, pages[at] = pages[at], pool.take()
                pool.release(shared)
                self._copy_page(index, shared, pages[at])
            elif not self._evict(index, sequence):
                return False
        return True

    def _evict(self, index: int, needy: CachedSequence) -> bool:
        """Give up one page of a pool that no step needs. It may have other holders."""
        # A long prompt recycles its own pages before it takes those of other conversations.
        if len(needy.tokens) < needy.extent.prompt_length and self._evict_spare(needy, index):
            return True
        if oldest := next(iter(self.kept), None):
            if not self._evict_spare(oldest, index):
                length = 0 if self.plan.slots else (len(oldest.tokens) - 1) // PAGE * PAGE
                self._truncate(oldest, length)
                if length == 0:
                    del self.kept[oldest]
            return True
        return any(self._evict_spare(sequence, index) for sequence in self.opened)

    def _evict_spare(self, sequence: CachedSequence, index: int) -> bool:
        pages = sequence.pages[index]
        for at in range(self.plan.pools[index].first_seen(len(sequence.tokens))):
            if pages[at] != NO_PAGE:
                self._give_back(sequence, index, at)
                return True
        return False

    def _give_back(self, sequence: CachedSequence, index: int, at: int) -> None:
        self.pools[index].release(sequence.pages[index][at])
        sequence.pages[index][at] = NO_PAGE

    def _truncate(self, sequence: CachedSequence, length: int) -> None:
        """Also returns what was reserved for a step."""
        for pool, pages in zip(self.pools, sequence.pages, strict=True):
            while len(pages) > pages_for(length):
                pool.release(pages.pop())
        self.slots.release(sequence.next_slot)
        sequence.next_slot = NO_SLOT
        if length == 0:
            self.slots.release(sequence.slot)
            sequence.slot = NO_SLOT
        del sequence.tokens[length:]
