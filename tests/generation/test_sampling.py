import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.generation import logits_process

from numadeck import SettingsError
from numadeck.runtime.sampling import Sampler
from numadeck.settings.sampling import Sampling, parse_sampling
from numadeck.text.stopping import StopFilter


def make_logits(size, spread, seed=0):
    return (spread * np.random.default_rng(seed).standard_normal(size)).astype(np.float32)


def oracle(logits, seen, sampling):
    steps = [
        logits_process.RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty)),
        logits_process.TemperatureLogitsWarper(float(sampling.temperature)),
        logits_process.TopKLogitsWarper(sampling.top_k or len(logits)),
        logits_process.TopPLogitsWarper(sampling.top_p),
        logits_process.MinPLogitsWarper(sampling.min_p),
    ]
    scores = torch.from_numpy(logits).double()[None]
    for step in steps:
        scores = step(torch.tensor([seen]), scores)
    return scores.softmax(-1)[0].numpy()


@pytest.mark.parametrize(("size", "spread"), [(37, 2), (5003, 0.3), (49152, 4), (151936, 2)])
@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.5},
        {"top_k": 1},
        {"top_k": 40},
        {"top_k": 3000},
        {"top_p": 0.9},
        {"top_p": 0.3, "temperature": 2},
        {"top_p": 0},
        {"min_p": 0.05},
        {"top_k": 50, "top_p": 0.8, "min_p": 0.1, "repetition_penalty": 1.3},
    ],
    ids=str,
)
def test_distribution_matches_transformers(size, spread, options):
    logits, sampling = make_logits(size, spread), Sampling(**options)
    seen = [int(logits.argmax()), int(logits.argmin()), 3, 3]
    before = logits.copy()
    tokens, weights = Sampler(sampling, seen).candidates(logits)
    ours = np.zeros(size)
    ours[slice(None) if tokens is None else tokens] = weights / weights.sum(dtype=np.float64)
    # In fp32 the edge of a wide nucleus may move by one light token.
    assert np.abs(ours - oracle(logits, seen, sampling)).sum() < 1e-4
    assert np.array_equal(logits, before)


@pytest.mark.parametrize("options", [{}, {"top_p": 0.8}], ids=str)
def test_draws_follow_the_distribution(options):
    logits, sampling = make_logits(700, 3), Sampling(temperature=1, seed=1, **options)
    sampler, draws = Sampler(sampling, [0]), 10_000
    counts = np.bincount([sampler.sample(logits) for _ in range(draws)], minlength=len(logits))
    expected = draws * oracle(logits, [0], sampling)
    assert counts[expected == 0].sum() == 0
    assert (np.abs(counts - expected) <= 5 * np.sqrt(expected) + 2).all()


def test_a_seed_repeats_and_another_differs():
    def draws(seed):
        sampler = Sampler(Sampling(seed=seed), [0])
        return [sampler.sample(make_logits(1000, 1)) for _ in range(20)]

    assert draws(-7) == draws(-7) != draws(8)


def test_greedy_tokens_are_penalised_once_seen():
    sampler = Sampler(Sampling(temperature=0, repetition_penalty=2), [0])
    logits = np.array([4, 3, 2.5, 1], np.float32)
    assert [sampler.sample(logits) for _ in range(4)] == [1, 2, 0, 0]


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"temperature": "hot"},
        {"top_p": 1.5},
        {"top_k": 2.5},
        {"min_p": -0.1},
        {"max_tokens": -1},
        {"repetition_penalty": 0},
        {"seed": 1 << 70},
        {"stop": ""},
        {"stop": 3},
        {"logprobs": 1000},
        {"max_new_tokens": 3},
    ],
    ids=str,
)
def test_bad_options_are_named(options):
    with pytest.raises(SettingsError, match=next(iter(options))):
        parse_sampling(options)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.text("abc", max_size=3)), st.text("abc", min_size=1, max_size=4))
def test_streamed_text_ends_before_a_stop_string(pieces, stop):
    stops, whole = StopFilter([stop, "xy"]), "".join(pieces)
    shown = "".join(map(stops.push, pieces)) + stops.flush()
    assert (shown, stops.has_stopped) == (whole.partition(stop)[0], stop in whole)


def test_only_a_possible_stop_is_held_back():
    stops = StopFilter(["END"])
    assert [stops.push(text) for text in ("a E", "N", "x", "EN")] == ["a ", "", "ENx", ""]
