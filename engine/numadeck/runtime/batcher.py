"""One model's steps. In each, the running requests' computed tokens catch up with their known."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from numadeck.backends.backend import Backend, Finish
from numadeck.backends.batch import Output, Span, StopFlag
from numadeck.errors import CancelledError, FitError
from numadeck.monitor import Monitor
from numadeck.runtime.budget import ChunkBudget
from numadeck.runtime.decoding import Decoding
from numadeck.runtime.drafter import Drafter
from numadeck.runtime.meter import Meter
from numadeck.runtime.requests import Paused, PromptProgress, Request
from numadeck.runtime.seating import Seating, sequence_of
from numadeck.runtime.sequences import CachedSequence, Extent
from numadeck.runtime.stepping import cache_for


@dataclass(slots=True, eq=False)
class _Part:
    """One request's share of a step."""

    request: Request[Any]
    inputs: list[int]
    is_prompt: bool
    drafted: int = 0
    chosen: int = 0


@dataclass(slots=True, eq=False)
class _Flight:
    """A step that has begun."""

    parts: list[_Part]
    sequences: list[CachedSequence]  # A request that is set back meanwhile gets another.
    finish: Finish
    started: float


class _Stoppable(Monitor):
    def __init__(self, stop: StopFlag) -> None:
        super().__init__()
        self._stop = stop

    def check(self) -> None:
        if self._stop.is_set:
            raise CancelledError


class Batcher:
    """Decoding goes first, and prompts fill the rest of a step. It has no thread of its own."""

    def __init__(self, backend: Backend, drafter: Drafter | None, meter: Meter) -> None:
        self.backend = backend
        self.seating = Seating(cache_for(backend))
        self.stepping: tuple[Request[Any], ...] = ()
        self._drafter = drafter
        self._meter = meter
        self._budget = ChunkBudget()
        self._flights: deque[_Flight] = deque()
        self._read_until = self._decoded_until = 0.0

    @property
    def has_work(self) -> bool:
        return bool(self.seating.running or self.seating.waiting)

    @property
    def is_wasted(self) -> bool:
        """Nobody wants the results of the step under way. For any thread."""
        stepping = self.stepping
        return bool(stepping) and all(each.is_abandoned for each in stepping)

    def step(self, stop: StopFlag) -> None:
        """A failure ends the requests that it touches. A stopped step changes nothing.

        Where steps can overlap, this begins as many as there is room for, and ends the oldest.
        """
        started = time.perf_counter()
        self.seating.fill()
        while len(self._flights) < self.backend.overlap and self._begin(stop, started):
            started = time.perf_counter()
        if self._flights:
            self._finish(self._flights.popleft(), stop)

    def vacate(self) -> None:
        """Empty the cache for another use. Running requests start again afterwards."""
        for request in self.seating.running.copy():
            self.seating.set_back(request)
        self._flights.clear()
        self.seating.cache = cache_for(self.backend)

    def fail_all(self, error: Exception) -> None:
        seating = self.seating
        requests = [*seating.running, *seating.waiting]
        seating.running, seating.waiting = [], []
        self._flights.clear()
        seating.cache = cache_for(self.backend)
        for request in requests:
            request.notify(error)

    def _begin(self, stop: StopFlag, started: float) -> bool:
        with self._blaming(stop):
            replies, readers = self._choose()
            self.stepping = (*replies, *readers)
            parts = self._reserve(self._compose(replies, readers, stop))
            self.stepping = tuple(part.request for part in parts)
            if parts and not self.is_wasted:
                sequences = [sequence_of(part.request) for part in parts]
                finish = self.backend.begin(self._spans(parts))
                self._flights.append(_Flight(parts, sequences, finish, started))
                return True
        return False

    def _finish(self, flight: _Flight, stop: StopFlag) -> None:
        parts, outputs = self._standing(flight), None
        with self._blaming(stop):
            self.stepping = tuple(part.request for part in parts)
            if parts and not self.is_wasted:
                outputs = dict(zip(flight.parts, flight.finish(stop, None), strict=True))
        if outputs:
            parts = [part for part in parts if self._absorb(part, outputs[part])]
            self._record(parts, flight.started)
            for part in parts:
                self._deliver(part)

    @contextmanager
    def _blaming(self, stop: StopFlag) -> Iterator[None]:
        """An error ends the requests that are `stepping`."""
        try:
            yield
        except Exception as error:
            if not (isinstance(error, CancelledError) and stop.is_set):
                for request in [each for each in self.stepping if each in self.seating.running]:
                    self._fail(request, error)
        finally:
            self.stepping = ()

    def _standing(self, flight: _Flight) -> list[_Part]:
        running, pairs = self.seating.running, zip(flight.parts, flight.sequences, strict=True)
        return [p for p, own in pairs if p.request.sequence is own and p.request in running]

    def _choose(self) -> tuple[list[Decoding], list[Request[Any]]]:
        """The replies and the readers of prompts. Steps that overlap get equal shares of them."""
        flying = {part.request for flight in self._flights for part in self._standing(flight)}
        replies: list[Decoding] = []
        readers: list[Request[Any]] = []
        self.stepping = tuple(each for each in self.seating.running if each not in flying)
        for request in self.stepping:
            self.seating.cache.aim(sequence_of(request), request.extent)
            if isinstance(request, Decoding) and _is_decoding(request):
                replies.append(request)
            else:
                readers.append(request)
        steps = self.backend.overlap
        decoding = len(replies) + sum(isinstance(e, Decoding) and _is_decoding(e) for e in flying)
        if not decoding:
            return [], readers[: -(-len(self.seating.running) // steps)]
        # A step of prompts alone would hold up the replies behind it.
        return replies[: -(-decoding // steps)], readers if replies else []

    def _compose(
        self, replies: list[Decoding], readers: list[Request[Any]], stop: StopFlag
    ) -> list[_Part]:
        cache, rows = self.seating.cache, self.backend.plan.batch
        parts: list[_Part] = []
        for at, reply in enumerate(replies):
            count = min(_behind(reply), rows - (len(replies) - at - 1))
            parts.append(_Part(reply, _next_inputs(reply, count), is_prompt=False))
            rows -= count
        if readers:
            budget = min(rows, self._budget.tokens(len(replies))) if replies else rows
            parts += self._share(readers, budget)
        elif self._drafter and replies and len(parts) == sum(len(part.inputs) for part in parts):
            drafts = self._drafter.propose(replies, rows, _Stoppable(stop))
            for part, reply, draft in zip(parts, replies, drafts, strict=True):
                part.inputs += draft
                part.drafted = len(draft)
                extent = Extent(len(reply.tokens) + len(draft), reply.prompt_length)
                cache.aim(sequence_of(reply), extent)
        return parts

    def _share(self, readers: list[Request[Any]], budget: int) -> list[_Part]:
        """Short prompts go first, but the oldest keeps half of the step."""
        cache = self.seating.cache
        wanted = {r: min(_behind(r), cache.longest_step(sequence_of(r))) for r in readers}
        if not self.backend.program.is_causal:
            return _whole_texts(readers, budget)
        oldest = readers[0]
        counts = dict.fromkeys(readers, 0) | {oldest: min(wanted[oldest], -(-budget // 2))}
        budget -= counts[oldest]
        for request in sorted(readers, key=_behind):
            more = min(wanted[request] - counts[request], budget)
            counts[request] += more
            budget -= more
        return [_Part(r, _next_inputs(r, n), is_prompt=True) for r, n in counts.items() if n]

    def _reserve(self, parts: list[_Part]) -> list[_Part]:
        """When pages run out, the youngest is set back. The oldest always fits alone."""
        seating = self.seating
        for part in sorted(parts, key=lambda each: each.request.number):
            request = part.request
            while request in seating.running and not seating.cache.reserve(
                sequence_of(request), len(part.inputs)
            ):
                assert len(seating.running) > 1, "the plan has room for any one sequence"
                seating.set_back(seating.running[-1])
        return [part for part in parts if part.request in seating.running]

    def _spans(self, parts: list[_Part]) -> list[Span]:
        spans, drafts_from_hidden = [], bool(self._drafter and self._drafter.needs_hidden)
        for part in parts:
            request, sequence = part.request, sequence_of(part.request)
            rows = request.logit_rows(len(sequence.tokens), len(part.inputs))
            hidden = request.wants_hidden or (drafts_from_hidden and len(rows) > 0)
            hidden |= self._follower(request) is not None
            spans.append(self.seating.cache.span(sequence, part.inputs, rows, hidden))
            spans[-1].second_text, spans[-1].shortlist = request.second_text, request.shortlist
        return spans

    def _absorb(self, part: _Part, output: Output) -> bool:
        request, sequence = part.request, sequence_of(part.request)
        known = len(request.tokens)
        try:
            self.backend.require_finite(output)
            accepted = request.absorb(len(sequence.tokens), part.inputs, output)
            if (drafter := self._follower(request)) and isinstance(request, Decoding):
                assert output.hidden is not None
                drafter.follow(request, len(sequence.tokens), output.hidden[:accepted])
        except Exception as error:
            self._fail(request, error)
            return False
        part.chosen = len(request.tokens) - known
        self.seating.cache.advance(sequence, part.inputs, accepted)
        return True

    def _follower(self, request: Request[Any]) -> Drafter | None:
        drafter = self._drafter
        return drafter if drafter and drafter.needs_states and request.is_reply else None

    def _record(self, parts: list[_Part], started: float) -> None:
        """Everyone in a step waits for all of it. The model is charged overlapping time once."""
        now = time.perf_counter()
        seconds = now - started
        read = decoded = drafted = accepted = replies = 0
        for part in parts:
            if part.is_prompt:
                part.request.meter.prefilled(len(part.inputs), seconds)
                read += len(part.inputs)
            else:
                kept = max(part.chosen - 1, 0)
                part.request.meter.decoded(part.chosen, seconds, part.drafted, kept)
                decoded, drafted = decoded + part.chosen, drafted + part.drafted
                accepted, replies = accepted + kept, replies + 1
        if read:
            self._meter.prefilled(read, now - max(started, self._read_until))
            self._read_until = now
        if replies:
            added, self._decoded_until = now - max(started, self._decoded_until), now
            self._meter.decoded(decoded, added, drafted, accepted, replies * (seconds / added))
        self._budget.record(replies, read, seconds)
        if self._drafter and not read:
            self._drafter.record({part.request.number: part.chosen - 1 for part in parts}, seconds)

    def _deliver(self, part: _Part) -> None:
        request = part.request
        total = request.prompt_length - request.cached_tokens
        done = len(sequence_of(request).tokens) - request.cached_tokens
        if part.is_prompt and total > self.backend.plan.batch and 0 < done <= total:
            request.notify(PromptProgress(done, total))
        try:
            request.deliver()
        except Exception as error:
            self._fail(request, error)
            return
        if request.is_done:
            self.seating.leave(request)
        elif request.is_unread:
            self.seating.leave(request)
            request.notify(Paused())

    def _fail(self, request: Request[Any], error: Exception) -> None:
        if isinstance(error, MemoryError):
            cause = f"Memory ran out while reading {len(request.tokens):,} tokens."
            error = FitError(cause, "Shorten the input, or use a smaller batch.")
        self.seating.leave(request, is_sound=False)
        request.notify(error)


def _whole_texts(readers: list[Request[Any]], budget: int) -> list[_Part]:
    """The oldest always fits, because a step has room for the whole context."""
    parts = []
    for request in readers:
        if len(request.tokens) <= budget:
            parts.append(_Part(request, request.tokens.copy(), is_prompt=True))
            budget -= len(request.tokens)
    return parts


def _behind(request: Request[Any]) -> int:
    return len(request.tokens) - len(sequence_of(request).tokens)


def _is_decoding(reply: Decoding) -> bool:
    """More than one token is behind when recurrent state has to replay part of a draft."""
    return reply.last_chosen > 0 and _behind(reply) <= reply.last_chosen + 1


def _next_inputs(request: Request[Any], count: int) -> list[int]:
    start = len(sequence_of(request).tokens)
    return request.tokens[start : start + count]
