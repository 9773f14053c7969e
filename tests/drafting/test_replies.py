"""Drafting through the public interface: replies are those of the target alone."""

import functools
from collections import Counter

import numpy as np
import pytest

import numadeck
from tests.drafting import draft_heads
from tests.support.tiny_models import tiny_model

PROMPT = "one two one two one two one"
SETTINGS = {
    "native": {"quant": "q4_0", "nodes": "0,0", "threads": 2},
    "torch": {"backend": "torch"},
}
DRAFTS = {
    "lookup": lambda: "Lookup",
    "itself": lambda: tiny_model(tokenizer=True).path,
    "another model": lambda: tiny_model("qwen2", tokenizer=True).path,
    "medusa": lambda: draft_heads.medusa("original", None)[0],
    "speculator": lambda: draft_heads.speculator()[0],
}
pytestmark = pytest.mark.usefixtures("always_draft")


def load(name="llama", draft=None, **settings):
    path = tiny_model(name, tokenizer=True).path
    settings = {"device": "cpu", "threads": 1, "context": 128, "quant": "fp32", **settings}
    return numadeck.load(path, draft=draft and str(draft), **settings)


def reply(model, prompt=PROMPT, **sampling):
    pieces = list(model.generate(prompt, **sampling))
    return [token for piece in pieces for token in piece.tokens], pieces[-1].stats


@functools.cache
def plain_replies(backend):
    with load(**SETTINGS[backend]) as model:
        prompts = (PROMPT, "abcabcabc")
        return {each: reply(model, each, max_tokens=40, temperature=0)[0] for each in prompts}


@pytest.mark.parametrize("backend", SETTINGS)
@pytest.mark.parametrize("draft", DRAFTS)
def test_greedy_output_is_unchanged(draft, backend):
    with load(draft=DRAFTS[draft](), **SETTINGS[backend]) as drafted:
        for prompt, expected in plain_replies(backend).items():
            tokens, stats = reply(drafted, prompt, max_tokens=40, temperature=0)
            assert tokens == expected
            assert stats.drafted_tokens > 0
            assert draft != "itself" or stats.accepted_tokens >= stats.drafted_tokens - 3


@pytest.mark.parametrize("name", ["llama-dynamic", "phi3-longrope"])
def test_greedy_output_is_unchanged_where_rope_depends_on_the_length(name):
    with load(name) as plain, load(name, DRAFTS["another model"]()) as drafted:
        replies = [reply(model, "abc", max_tokens=40, temperature=0) for model in (plain, drafted)]
    assert replies[0][0] == replies[1][0]
    assert replies[1][1].drafted_tokens > 0


def test_sampling_keeps_the_distribution_of_the_target():
    """The target drafts for itself, so favouring drafts would pile onto its likeliest tokens."""
    target, runs, top_k = tiny_model(tokenizer=True), 900, 3

    def chances(tokens):
        logits = target.logits(tokens)[-1, :259].astype(np.float64)
        best = logits.argsort()[-top_k:]
        return zip(best.tolist(), np.exp(logits[best]) / np.exp(logits[best]).sum(), strict=True)

    with load(draft=target.path) as model:
        prompt = model.tokenize("ab")
        replies = [
            reply(model, "ab", max_tokens=3, temperature=1, top_k=top_k, seed=seed)
            for seed in range(runs)
        ]
    expected = {
        (first, second): runs * first_chance * second_chance
        for first, first_chance in chances(prompt)
        for second, second_chance in chances([*prompt, first])
    }
    seen = Counter(tuple(tokens[:2]) for tokens, _ in replies)
    assert seen.keys() <= expected.keys()
    chi_square = sum((seen[pair] - count) ** 2 / count for pair, count in expected.items())
    assert chi_square < 26.1  # Exceeded once in a thousand, with eight degrees of freedom.
    assert 0.2 < np.mean([stats.accepted_tokens for _, stats in replies]) < 0.8
