"""The pacer against simulated machines and texts, on a simulated clock."""

import numpy as np
import pytest

from numadeck.runtime.drafting.pacing import Outcome, Pacer
from numadeck.runtime.drafting.source import DraftSource

LONGEST = 8


def new_pacer():
    return Pacer(DraftSource.expected_acceptance, LONGEST)


def speedup(pacer, acceptance, cost, steps=1500):
    """Tokens for each plain step's time. One step in twenty is interrupted, unseen by the total."""
    random, tokens, elapsed = np.random.default_rng(0), 0, 0.0
    for _ in range(steps):
        length = pacer.length(0, limit=100)
        accepted = min(int(random.geometric(1 - acceptance)) - 1, length)
        noise = random.uniform(0.95, 1.05) * (5 if random.random() < 0.05 else 1)
        pacer.record([Outcome(0, length, accepted)], 0.04 * cost(length) * noise)
        tokens, elapsed = tokens + accepted + 1, elapsed + cost(length)
    return tokens / elapsed


def best_speedup(acceptance, cost):
    lengths = range(LONGEST + 1)
    return max(
        (1 - acceptance ** (length + 1)) / (1 - acceptance) / cost(length) for length in lengths
    )


@pytest.mark.parametrize("acceptance", [0.5, 0.8, 0.95])
@pytest.mark.parametrize("token_cost", [0.02, 0.15, 0.4])
def test_it_comes_close_to_the_best_fixed_length(acceptance, token_cost):
    def cost(length):
        return 1 + token_cost * length

    assert speedup(new_pacer(), acceptance, cost) > 0.92 * best_speedup(acceptance, cost)


@pytest.mark.parametrize(("acceptance", "token_cost"), [(0.0, 0.3), (0.1, 0.3), (0.9, 1.2)])
def test_a_draft_that_does_not_pay_costs_almost_nothing(acceptance, token_cost):
    assert speedup(new_pacer(), acceptance, lambda length: 1 + token_cost * length) > 0.97


def test_it_starts_again_when_the_text_changes():
    pacer = new_pacer()
    speedup(pacer, 0.0, lambda length: 1 + 0.2 * length)
    assert speedup(pacer, 0.95, lambda length: 1 + 0.2 * length, steps=300) > 2


def test_good_luck_ends_with_the_reply():
    pacer = Pacer((0.3,), LONGEST)
    speedup(pacer, 0.95, lambda length: 1 + 0.05 * length, steps=300)
    assert pacer.length(0, limit=100) > 4
    pacer.start_reply()
    assert pacer.length(0, limit=100) <= 2


def test_it_keeps_within_the_limit():
    pacer = new_pacer()
    speedup(pacer, 0.95, lambda length: 1.0, steps=40)
    assert [pacer.length(0, limit) for limit in (0, 3, 100)] == [0, 3, LONGEST]
