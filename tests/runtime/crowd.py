"""Drives a batcher step by step, with no thread, so that every run is the same."""

from collections import Counter

import numpy as np

from numadeck.backends.batch import StopFlag
from numadeck.protocol.results import Piece
from numadeck.runtime.batcher import Batcher
from numadeck.runtime.decoding import Decoding
from numadeck.runtime.meter import Meter
from numadeck.runtime.requests import Delivery, Paused
from numadeck.settings.sampling import Sampling

VOCABULARY = 200


class Reply(Decoding):
    """Keeps the logits that each token was drawn from."""

    def __init__(self, prompt, count, seed=0, context=1 << 20, **options):
        sampling = Sampling(temperature=1.0, top_k=0, top_p=1.0, max_tokens=count, seed=seed)
        super().__init__(prompt, sampling, self, context=context, vocabulary=VOCABULARY, **options)
        self.recipe, self.logits, self.failure = (prompt, count, seed, context), [], None

    def piece(self, decoding, chosen):
        self.logits += [row.copy() for _, row in chosen]
        return Piece("")

    @property
    def generated(self):
        return self.tokens[self.prompt_length :]


class Crowd:
    def __init__(self, backend, drafter=None):
        self.batcher = Batcher(backend, drafter, Meter())
        self.seating = self.batcher.seating
        self.requests = []

    def add(self, *requests):
        self.requests += requests
        for request in requests:
            self.seating.add(request)
        return requests

    def cancel(self, request):
        request.is_abandoned = True
        self.seating.sweep()

    def read(self, request):
        while not request.inbox.empty():
            sender, notice = request.inbox.get()
            if isinstance(notice, Delivery):
                sender.note_taken()
            elif isinstance(notice, Paused) and not sender.is_abandoned:
                self.seating.add(sender)
            elif isinstance(notice, Exception):
                sender.failure = notice

    def step(self, stop=None, absent=()):
        self.batcher.step(stop or StopFlag())
        for request in self.requests:
            if request not in absent:
                self.read(request)
        check_accounts(self.seating.cache)

    def finish(self, absent=()):
        self.step(absent=absent)
        while self.batcher.has_work:
            self.step(absent=absent)


def alone(backend, reply):
    crowd = Crowd(backend)
    [twin] = crowd.add(Reply(*reply.recipe))
    crowd.finish()
    return twin


def check_accounts(cache):
    """Each page and slot counts just the sequences that hold it, so none can leak."""
    sequences = [*cache.opened, *cache.kept]
    held = [
        [page for each in sequences for page in each.pages[at]] for at in range(len(cache.pools))
    ]
    held.append([slot for each in sequences for slot in (each.slot, each.next_slot)])
    for pool, pages in zip([*cache.pools, cache.slots], held, strict=True):
        counts = Counter(page for page in pages if page >= 0)
        assert [pool.holders(page) for page in range(pool.size)] == [
            counts[page] for page in range(pool.size)
        ]
        assert pool.free == pool.size - len(counts)


class Oracle:
    """A drafter that knows each reply, and errs now and then."""

    needs_hidden = needs_states = False

    def __init__(self, texts, seed=0):
        self.texts, self.random, self.accepted = texts, np.random.default_rng(seed), 0

    def propose(self, replies, rows, monitor):
        drafts = []
        for reply in replies:
            count = min(self.random.integers(5), reply.room - 1, rows // len(replies))
            right = self.texts[reply][len(reply.tokens) :][:count]
            drafts.append([int(token if self.random.random() < 0.8 else 0) for token in right])
        return drafts

    def record(self, accepted, seconds):
        self.accepted += sum(max(count, 0) for count in accepted.values())


def random_replies(random, count, context):
    """Many share a start, which may end anywhere in a page."""
    starts = [random.integers(0, VOCABULARY, context).tolist() for _ in range(3)]
    replies = []
    for seed in range(count):
        length = int(random.integers(1, context - 20))
        shared = int(random.choice([0, length, random.integers(length)]))
        prompt = starts[random.integers(3)][:shared]
        prompt += random.integers(0, VOCABULARY, length - shared).tolist()
        replies.append(Reply(prompt, int(random.integers(1, 170)), seed, context))
    return replies


def check_random_crowd(backend, seed, count, *, drafts):
    """Random arrivals, cancels, stopped steps and absent readers change no reply. Returns what
    happened, so that a test can tell that it all did."""
    random, happened = np.random.default_rng(seed), Counter()
    replies = random_replies(random, count, backend.plan.cache.context)
    for choice in replies[1 : count // 2]:  # One call, which has to share its seats.
        choice.inbox = replies[0].inbox
    twins = {reply: alone(backend, reply) for reply in replies}
    oracle = Oracle({reply: twin.tokens for reply, twin in twins.items()}, seed)
    crowd, coming, absent = Crowd(backend, oracle if drafts else None), replies.copy(), set()
    seating, cache = crowd.seating, crowd.seating.cache
    for owner, name in ((seating, "set_back"), (cache, "_evict"), (cache, "_copy_page")):
        setattr(owner, name, _counted(getattr(owner, name), name, happened))
    while coming or crowd.batcher.has_work:
        stop, luck = StopFlag(), random.random()
        if coming and random.random() < 0.1:
            crowd.add(coming.pop(0))
        if luck < 0.004 and seating.running:
            crowd.cancel(seating.running[random.integers(len(seating.running))])
            happened["cancel"] += 1
        elif luck < 0.02:
            stop.set()
        elif luck < 0.03:
            absent ^= {replies[random.integers(count)]}
        happened["together"] += len(seating.running) > 1
        crowd.step(stop, absent)
    crowd.finish()

    for reply, twin in twins.items():
        assert reply.failure is None
        assert reply.is_abandoned or reply.tokens == twin.tokens
        np.testing.assert_array_equal(reply.logits, twin.logits[: len(reply.logits)])
    assert not cache.opened
    for sequence in list(cache.kept):
        cache.drop(sequence)
    assert all(pool.free == pool.size for pool in (*cache.pools, cache.slots))
    return happened + Counter(reused=seating.reused_tokens, accepted=oracle.accepted)


def _counted(function, name, counts):
    def counting(*arguments):
        counts[name] += 1
        return function(*arguments)

    return counting
