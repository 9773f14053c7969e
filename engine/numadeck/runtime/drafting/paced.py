"""A drafter that asks its source for only as many tokens as are likely to pay."""

from collections import deque
from collections.abc import Mapping, Sequence
from weakref import WeakKeyDictionary

from numadeck.architectures.program import Program
from numadeck.architectures.rope import turns_alike
from numadeck.arrays import Floats
from numadeck.monitor import Monitor
from numadeck.runtime.decoding import Decoding
from numadeck.runtime.drafting.pacing import Outcome, Pacer
from numadeck.runtime.drafting.source import DraftSource
from numadeck.settings.hosts import MAX_HOSTS


class PacedDrafter:
    def __init__(self, source: DraftSource, target: Program) -> None:
        self.source = source
        self.needs_hidden, self.needs_states = source.needs_hidden, source.needs_states
        self._target = target
        # By the number of replies in a step: the fuller it is, the more each further row costs.
        self._pacers: dict[int, Pacer] = {}
        self._sources: WeakKeyDictionary[Decoding, DraftSource] = WeakKeyDictionary()
        # For each step under way, by reply: the level and the length.
        self._proposed: deque[dict[int, tuple[int, int]]] = deque(maxlen=MAX_HOSTS + 1)

    def follow(self, reply: Decoding, position: int, states: Floats) -> None:
        self._source_for(reply).follow(reply.tokens, position, states)

    def propose(self, replies: Sequence[Decoding], rows: int, monitor: Monitor) -> list[list[int]]:
        if len(replies) not in self._pacers:
            self._pacers[len(replies)] = Pacer(self.source.expected_acceptance, self.source.longest)
        pacer, drafts = self._pacers[len(replies)], []
        self._proposed.append(proposed := {})
        for reply in replies:
            source, tokens = self._source_for(reply), reply.tokens
            level, limit = source.level(tokens), min(reply.room - 1, rows // len(replies))
            count = 0 if level is None else pacer.length(level, limit)
            # Where rope depends on the length, a batch would not compute what single steps do.
            is_useful = count and turns_alike(self._target, len(tokens), len(tokens) + count)
            drafts.append(source.guess(tokens, reply.hidden, count, monitor) if is_useful else [])
            proposed[reply.number] = level or 0, len(drafts[-1])
        return drafts

    def record(self, accepted: Mapping[int, int], seconds: float) -> None:
        same = [each for each in self._proposed if each.keys() == accepted.keys()]
        for each in same:
            self._proposed.remove(each)
        for proposed in same[-1:]:
            outcomes = [Outcome(*proposed[number], count) for number, count in accepted.items()]
            self._pacers[len(outcomes)].record(outcomes, seconds)

    def close(self) -> None:
        self._sources.clear()
        self.source.close()

    def _source_for(self, reply: Decoding) -> DraftSource:
        if reply not in self._sources:
            self._sources[reply] = self.source.for_reply()
            for pacer in self._pacers.values():
                pacer.start_reply()
        return self._sources[reply]
