"""draft=mtp, against transformers' MTP layer."""

import numpy as np
import pytest

import numadeck
from numadeck.runtime.drafting.own_layer import OwnLayer, Predictor
from tests.drafting.test_replies import reply
from tests.support.prediction import PREDICTING, with_prediction
from tests.support.running import TORCH, TWO_SHARDS
from tests.support.tiny_models import tiny_model, tiny_tokens

PROMPT = tiny_tokens(140)
EXACT = {"device": "cpu", "quant": "fp32", "context": 384, "batch": 48}
pytestmark = pytest.mark.usefixtures("always_draft")


@pytest.fixture
def first_guesses(monkeypatch):
    """By the length of the text, the logits behind the first token of each draft."""
    found, lengths, guess, logits = {}, [], OwnLayer.guess, Predictor.logits

    def note_length(self, tokens, *rest):
        lengths.append(len(tokens))
        return guess(self, tokens, *rest)

    def note_logits(self, state):
        found.setdefault(lengths[-1], row := logits(self, state))
        return row

    monkeypatch.setattr(OwnLayer, "guess", note_length)
    monkeypatch.setattr(Predictor, "logits", note_logits)
    return found


@pytest.mark.parametrize(
    "executor", [TWO_SHARDS, pytest.param(TORCH, marks=pytest.mark.slow)], ids=["native", "torch"]
)
@pytest.mark.parametrize("name", PREDICTING)
def test_guesses_match_transformers_and_leave_the_reply_unchanged(name, executor, first_guesses):
    model, oracle = with_prediction(name)
    with numadeck.load(model.path, **EXACT | executor) as plain:
        expected, _ = reply(plain, PROMPT, max_tokens=14, seed=1)
    with numadeck.load(model.path, draft="MTP", **EXACT | executor) as drafted:
        tokens, stats = reply(drafted, PROMPT, max_tokens=14, seed=1)
    assert tokens == expected
    assert stats.drafted_tokens > len(first_guesses) > 3
    rows = oracle(PROMPT + tokens)
    for length, found in first_guesses.items():
        assert np.abs(found - rows[length - 2]).max() < 1e-3


def test_it_drafts_on_behind_a_prefix_that_the_target_reuses():
    model, _ = with_prediction("glm4_moe")
    prompts = PROMPT, PROMPT[:135] + tiny_tokens(9, seed=1), PROMPT
    with numadeck.load(model.path, **EXACT) as plain:
        expected = [reply(plain, each, max_tokens=9, seed=1)[0] for each in prompts]
    with numadeck.load(model.path, draft="mtp", **EXACT) as drafted:
        replies = [reply(drafted, each, max_tokens=9, seed=1) for each in prompts]
    assert [tokens for tokens, _ in replies] == expected
    assert [stats.cached_tokens for _, stats in replies[:2]] == [0, 135]
    assert all(stats.drafted_tokens for _, stats in replies)


@pytest.mark.parametrize("name", ["llama", "glm4_moe"])
def test_a_model_without_the_layer_says_so(name):
    with pytest.raises(numadeck.SettingsError, match="no MTP layer"):
        numadeck.load(tiny_model(name).path, draft="mtp")
