"""What each planned page pool holds, for the fit display."""

import msgspec
from msgspec.structs import replace

from numadeck.architectures.recurrent import Recurrent
from numadeck.hardware.devices import HOST
from numadeck.planning.cache import head_page_bytes, pages_for, window_pages
from numadeck.planning.executors.executor import Assignment
from numadeck.planning.parts import with_programs
from numadeck.planning.plan import PAGE, LoadPlan


class Holding(msgspec.Struct, frozen=True):
    """One kind of cache."""

    layers: int
    window: int | None
    tokens: int  # Of all replies together, in whole pages.
    replies: int  # That can run together when each fills the context. Shorter ones take less.
    size_bytes: int
    reason: str  # A phrase that says why it is this large.
    is_draft: bool = False
    slots: int = 0  # Copies of a recurrent state, which does not grow with the tokens.
    place: str = ""  # Which part of a divided plan has it.

    @property
    def label(self) -> str:
        layers = f"{self.layers} {'draft ' * self.is_draft}layer{'s' * (self.layers > 1)}"
        layers += self.place and f" on {self.place}"
        if self.slots:
            return f"{layers}, recurrent"
        return f"{layers}, window of {self.window:,}" if self.window else layers


def list_holdings(
    work: Assignment, plan: LoadPlan, *, is_draft: bool = False
) -> tuple[Holding, ...]:
    devices, found = {each.name: each for each in work.device.each}, list[Holding]()
    for own, part in with_programs(plan, work.program):
        device = HOST if own.placed_part else devices[own.device]
        held = _held(Assignment(part.program, work.settings, device), own, is_draft)
        found += (replace(each, place=own.label if plan.parts else "") for each in held)
    return tuple(found)


def _held(work: Assignment, plan: LoadPlan, is_draft: bool) -> tuple[Holding, ...]:
    cache, found = plan.cache, []
    for pool, (kind, layers) in zip(cache.pools, work.program.caches.items(), strict=True):
        replies = pool.pages // pages_for(cache.context)
        reason = "one context" if cache.tokens == cache.context else "set by cache_tokens"
        if window := pool.window:
            fitting = (
                count
                for count in range(cache.parallel, 0, -1)
                if window_pages(window, count, plan.batch) <= pool.pages
            )
            replies = max(replies, next(fitting, 0))
            if pool.pages < pages_for(cache.tokens):
                each = "one reply" if cache.parallel == 1 else f"each of {cache.parallel} replies"
                reason = f"a window for {each}, and a batch"
        found.append(
            Holding(
                layers=len(layers),
                window=pool.window,
                tokens=pool.pages * PAGE,
                replies=min(replies, cache.parallel),
                size_bytes=len(pool.owners) * head_page_bytes(work, kind, cache.format),
                reason=reason,
                is_draft=is_draft,
            )
        )
    if cache.slots:
        snapshots = cache.slots - 2 * cache.parallel
        found.append(
            Holding(
                layers=sum(
                    any(isinstance(op, Recurrent) for op in each) for each in work.program.layers
                ),
                window=None,
                tokens=cache.tokens,
                replies=cache.parallel,
                size_bytes=sum(cache.shard_bytes) - sum(each.size_bytes for each in found),
                reason=f"two copies for each reply, and {snapshots} snapshots for reuse",
                is_draft=is_draft,
                slots=cache.slots,
            )
        )
    return tuple(found)
