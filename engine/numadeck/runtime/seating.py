"""Which of a model's requests run, and which wait for a seat or for pages."""

import time
from bisect import insort
from collections import Counter
from operator import attrgetter
from typing import Any

from numadeck.runtime.cache import Match, SequenceCache
from numadeck.runtime.requests import Request
from numadeck.runtime.sequences import CachedSequence, common_prefix

_WORTH_WAITING = 32  # Tokens of a prompt that another request is about to compute.
_age = attrgetter("number")


class Seating:
    """Both lists are in order of arrival."""

    def __init__(self, cache: SequenceCache) -> None:
        self.cache = cache
        self.running: list[Request[Any]] = []
        self.waiting: list[Request[Any]] = []
        self.prompt_tokens = 0  # Of all replies so far.
        self.reused_tokens = 0

    def add(self, request: Request[Any]) -> None:
        insort(self.waiting, request, key=_age)

    def leave(self, request: Request[Any], *, is_sound: bool = True) -> None:
        """What a reply computed stays for reuse, unless something went wrong with it."""
        self.running.remove(request)
        if is_sound and (request.is_reply or not (request.is_done or request.is_abandoned)):
            self.cache.keep(sequence_of(request))
        else:
            self.cache.drop(sequence_of(request))

    def set_back(self, request: Request[Any]) -> None:
        """It waits again, and later computes whatever has been evicted meanwhile."""
        self.leave(request)
        self.add(request)

    def sweep(self) -> None:
        """Let abandoned requests go."""
        for request in [each for each in self.running if each.is_abandoned]:
            self.leave(request)
        self.waiting = [each for each in self.waiting if not each.is_abandoned]

    def fill(self) -> None:
        """Seat as many waiting requests as there is room for."""
        candidates = self.waiting.copy()
        while candidates:
            # A call with a thousand texts must not keep the seats from everyone else.
            seats = Counter(each.inbox for each in self.running)
            request = min(candidates, key=lambda each: seats[each.inbox])
            is_full = len(self.running) >= self.cache.plan.parallel
            if is_full and seats[request.inbox] + 1 >= max(seats.values()):
                return
            match = self.cache.find(
                request.tokens, request.skippable, request.extent, request.sequence
            )
            if self._gains_by_waiting(request, match):
                candidates.remove(request)
            elif is_full:
                self.set_back(max(self.running, key=lambda each: (seats[each.inbox], _age(each))))
            elif self.running and not self._has_room(request, match):
                return  # Smaller requests would overtake it for ever.
            else:
                candidates.remove(request)
                self._seat(request, match)

    def _gains_by_waiting(self, request: Request[Any], match: Match) -> bool:
        for other in self.running:
            done = len(sequence_of(other).tokens)
            if other.is_reply and done < other.skippable:
                shared = common_prefix(other.tokens, request.tokens, request.skippable)
                least = 1 if other.inbox is request.inbox else _WORTH_WAITING
                if shared > done and shared - match.length >= least:
                    return True
        return False

    def _has_room(self, request: Request[Any], match: Match) -> bool:
        wanted = [(match, len(request.tokens))]
        for other in self.running:
            sequence = sequence_of(other)
            wanted.append((Match(sequence, len(sequence.tokens)), len(other.tokens)))
        return self.cache.has_room(wanted)

    def _seat(self, request: Request[Any], match: Match) -> None:
        request.sequence = self.cache.open(match, request.extent, request.sequence)
        request.sequence.branch_at = request.branch_at
        if request.started_at is None:
            request.started_at, request.cached_tokens = time.perf_counter(), match.length
            if request.is_reply:
                self.prompt_tokens += request.prompt_length
                self.reused_tokens += match.length
        insort(self.running, request, key=_age)
        self.waiting.remove(request)


def sequence_of(request: Request[Any]) -> CachedSequence:
    assert request.sequence is not None
    return request.sequence
