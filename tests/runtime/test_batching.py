"""The scheduler's rules and the page pools, with no model."""

from collections import Counter

import numpy as np
import pytest

from numadeck.errors import NumericError
from numadeck.planning.plan import PAGE
from numadeck.runtime.budget import ChunkBudget
from numadeck.runtime.pages import PagePool
from numadeck.runtime.reading import Reading
from tests.runtime.crowd import VOCABULARY, Crowd, Reply, alone, check_random_crowd
from tests.runtime.ledger_backend import LedgerBackend


def text(count, seed=0):
    return np.random.default_rng(seed).integers(0, VOCABULARY, count).tolist()


def run(crowd, *requests):
    crowd.add(*requests)
    crowd.finish()
    return requests


def computed(backend):
    return sum(count for step in backend.steps for _, count in step)


def test_a_page_returns_when_its_last_holder_lets_go_and_low_pages_go_first():
    pool = PagePool(3)
    first, second = pool.take(), pool.take()
    pool.share(first)
    pool.release(first)
    assert pool.free == 1
    pool.release(first)
    assert (pool.take(), pool.holders(second), pool.touched) == (0, 1, 2)


@pytest.mark.parametrize("drafts", [False, True], ids=["plain", "drafting"])
@pytest.mark.parametrize(
    "kind",
    [{}, {"windows": (None, 100)}, {"windows": (40,), "parallel": 3}, {"slots": 7}],
    ids=["full", "mixed", "windowed", "recurrent"],
)
def test_random_crowds_in_too_small_a_pool_get_the_replies_that_they_would_alone(kind, drafts):
    happened = Counter()
    for seed in range(3):
        backend = LedgerBackend(cache_tokens=5 * PAGE, **kind)
        happened += check_random_crowd(backend, seed, 12, drafts=drafts)
    assert happened.keys() >= {"_evict", "_copy_page", "cancel", "together", "reused"}
    assert ("accepted" in happened) == drafts
    assert "set_back" in happened or "parallel" in kind


def test_replies_share_their_steps_up_to_parallel():
    backend = LedgerBackend(cache_tokens=2000, parallel=3)
    run(Crowd(backend), *(Reply(text(5, seed), 20) for seed in range(4)))
    assert [len(step) for step in backend.steps] == [3] * 20 + [1] * 20


def test_a_prompt_outlives_other_requests_and_is_reused_to_the_token():
    crowd, prompt = Crowd(LedgerBackend(context=4096)), text(700)
    run(crowd, Reply(prompt, 5))
    run(crowd, Reply(text(300, seed=1), 5))
    [again, branch] = run(crowd, Reply(prompt, 5), Reply([*prompt[:333], 199 - prompt[333]], 5))
    assert (again.cached_tokens, branch.cached_tokens) == (699, 333)


def test_the_least_recently_used_prefix_goes_first():
    crowd, prompts = Crowd(LedgerBackend(context=3 * PAGE)), [text(100, seed) for seed in range(4)]
    for prompt in (*prompts[:3], prompts[0], prompts[3]):
        run(crowd, Reply(prompt, 1))
    assert run(crowd, Reply(prompts[0], 1))[0].cached_tokens == 99
    assert run(crowd, Reply(prompts[1], 1))[0].cached_tokens == 0


def test_choices_read_their_prompt_once():
    backend = LedgerBackend(cache_tokens=2000)
    choices = [Reply(text(300), 4, seed) for seed in range(4)]
    for choice in choices:
        choice.inbox = choices[0].inbox
    run(Crowd(backend), *choices)
    assert computed(backend) == 299 + 4 * 4
    assert len({tuple(choice.generated) for choice in choices}) == 4


def test_a_call_with_every_seat_gives_up_a_share_and_computes_nothing_twice():
    backend = LedgerBackend(parallel=4)
    crowd = Crowd(backend)
    greedy, late = [[Reply(text(5, seed), n, seed) for seed in range(6)] for n in (60, 30)]
    for call in (greedy, late):
        for choice in call:
            choice.inbox = call[0].inbox
        crowd.add(*call)
        for _ in range(5):
            crowd.step()
    assert crowd.seating.running == [*greedy[:2], *late[:2]]
    crowd.finish()
    assert computed(backend) <= sum(len(each.tokens) - 1 for each in greedy + late)
    assert [len(each.generated) for each in greedy + late] == [60] * 6 + [30] * 6


def test_a_long_prompt_is_read_between_the_tokens_of_a_running_reply():
    backend = LedgerBackend(context=2000, cache_tokens=4000, batch=512)
    crowd = Crowd(backend)
    [running] = crowd.add(Reply(text(5), 1000))
    crowd.step()
    [long], start = crowd.add(Reply(text(1500, seed=1), 1)), len(backend.steps)
    while not long.is_done:
        crowd.step()
    steps = backend.steps[start:]
    assert len(running.generated) == 1 + len(steps) > 5


def test_the_chunk_follows_what_a_prompt_token_costs():
    for token_s, expected in ((0.001, 120), (0.01, 12), (1.0, 4)):
        budget = ChunkBudget()
        for _ in range(9):
            count = budget.tokens(1)
            budget.record(1, count, 0.04 + count * token_s)
        assert budget.tokens(1) == pytest.approx(expected, abs=1)


def test_the_youngest_is_set_back_and_computed_again():
    backend = LedgerBackend(context=2 * PAGE, cache_tokens=2 * PAGE)
    crowd = Crowd(backend)
    old, young = crowd.add(Reply(text(100), 60), Reply(text(100, seed=1), 60))
    while not old.is_done:
        crowd.step()
    assert 0 < len(young.generated) < 60
    crowd.finish()
    assert young.tokens == alone(backend, young).tokens


def test_an_absent_reader_gives_up_its_seat_and_loses_nothing():
    backend = LedgerBackend(parallel=1)
    crowd = Crowd(backend)
    unread, other = crowd.add(Reply(text(5), 300), Reply(text(5, seed=1), 5))
    crowd.finish(absent={unread})
    assert other.is_done
    assert len(unread.generated) <= 32
    crowd.read(unread)
    crowd.finish()
    assert unread.tokens == alone(backend, unread).tokens


def test_a_windowed_reply_holds_as_many_pages_at_any_length():
    crowd = Crowd(LedgerBackend(windows=(200,), context=131072))
    run(crowd, Reply(text(5), 1500))
    assert crowd.seating.cache.pools[0].touched <= 4


def test_texts_are_read_together_and_leave_nothing_behind():
    backend = LedgerBackend(cache_tokens=2000)
    crowd = Crowd(backend)
    run(crowd, *(Reading(text(8, seed), [7], hidden=False) for seed in range(8)))
    assert backend.steps == [[(0, 8)] * 8]
    assert not crowd.seating.cache.kept


def test_recurrent_state_is_reused_only_from_snapshots():
    backend, prompt = LedgerBackend(slots=8, context=2000, cache_tokens=8000), text(1500)
    crowd = Crowd(backend)
    [first] = run(crowd, Reply(prompt, 10))
    followers = (prompt, [*first.tokens, 1], [*prompt[:1200], 199 - prompt[1200]], prompt[:900])
    cached = [run(crowd, Reply(each, 1))[0].cached_tokens for each in followers]
    assert cached == [1499, 1509, 1024, 0]


def test_a_mask_limits_the_tokens_and_a_failure_ends_one_reply_alone():
    def only_multiples_of_32(generated):
        return np.ones(-(-VOCABULARY // 32), np.int32)

    def failing(generated):
        raise NumericError("Broken.", "Mend it.")

    masked, broken = run(
        Crowd(LedgerBackend()),
        Reply(text(5), 30, constraint=only_multiples_of_32),
        Reply(text(5, seed=1), 30, constraint=failing),
    )
    assert [token % 32 for token in masked.generated] == [0] * 30
    assert isinstance(broken.failure, NumericError)
