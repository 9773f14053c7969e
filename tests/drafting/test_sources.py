"""What each source guesses. A wrong drafter would still leave the reply unchanged."""

from contextlib import closing, contextmanager

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import numadeck
from numadeck.errors import CheckpointError, SettingsError, UnsupportedModelError
from numadeck.loading.draft import open_draft
from numadeck.monitor import Monitor
from numadeck.runtime.drafting.loading import load_drafter
from numadeck.runtime.drafting.lookup import Lookup
from tests.drafting import draft_heads
from tests.support.running import EXECUTORS, ONE_SHARD, load_backend, load_program
from tests.support.tiny_models import tiny_model, tiny_tokens


@contextmanager
def source_for(target, draft, **choices):
    def load(checkpoint, program):
        return load_program(checkpoint, program, **choices)

    with load_backend(target.path, **choices) as backend:
        opened = open_draft(str(draft), backend.program, Monitor())
        drafter = load_drafter(opened, backend, None, load)
        with closing(drafter):
            yield drafter.source


def assert_predicts_like(reference, folder, executor):
    target, tokens = tiny_model(), tiny_tokens(6)
    hidden = target.hidden(tokens[:-1])[-1]
    guesses, logits = zip(*reference(hidden, tokens[-1]), strict=True)
    with source_for(target, folder, **EXECUTORS[executor]) as source:
        ours = [row for _, row in source.predictions(hidden, tokens[-1])]
        assert np.abs(np.array(ours) - logits).max() < 1e-4
        assert source.guess(tokens, hidden, 2, Monitor()) == list(guesses[:2])
        assert source.longest == draft_heads.HEADS


@pytest.mark.parametrize("executor", ["native-split", "torch"])
@pytest.mark.parametrize("layout", draft_heads.MEDUSA_LAYOUTS)
def test_medusa_logits_match_float64(layout, executor):
    folder, reference = draft_heads.medusa(layout, tiny_model().tensors["lm_head.weight"])
    assert_predicts_like(reference, folder, executor)


@pytest.mark.parametrize("executor", ["native-split", "torch"])
@pytest.mark.parametrize("options", draft_heads.SPECULATOR_OPTIONS)
def test_speculator_logits_match_float64(options, executor):
    folder, reference = draft_heads.speculator(**draft_heads.SPECULATOR_OPTIONS[options])
    assert_predicts_like(reference, folder, executor)


def test_a_small_model_guesses_its_greedy_continuation_in_any_conversation():
    small, tokens = tiny_model("qwen2"), tiny_tokens(20)
    with source_for(tiny_model(), small.path, **ONE_SHARD) as source:
        for prompt in (tokens[:12], tokens, tokens[:7], tiny_tokens(9, seed=1)):
            draft = source.guess(prompt, None, 4, Monitor())
            assert draft == small.logits(prompt + draft[:-1])[-4:].argmax(axis=1).tolist()


def test_a_small_model_stops_at_the_end_of_its_context():
    with source_for(tiny_model(), tiny_model("gpt2").path, context=16, **ONE_SHARD) as source:
        assert len(source.guess(tiny_tokens(15), None, 5, Monitor())) == 2
        assert source.level(tiny_tokens(17)) is None


@given(st.lists(st.lists(st.sampled_from([0, 1, 0xD800]), min_size=1, max_size=25), max_size=3))
def test_lookup_continues_the_latest_of_the_longest_matches(conversations):
    lookup = Lookup()
    for tokens in (each[:end] for each in conversations for end in range(1, len(each) + 1)):
        matches = [
            (length, end)
            for end in range(1, len(tokens))
            for length in range(1, end + 1)
            if tokens[end - length : end] == tokens[-length:]
        ]
        level = lookup.level(tokens)
        if not matches:
            assert level is None
            continue
        length, end = max(matches)
        assert level == length - 1
        assert lookup.guess(tokens, None, 4, Monitor()) == (tokens[end:] * 4)[:4]


def test_a_draft_head_cannot_run_alone():
    with pytest.raises(UnsupportedModelError, match="only drafts tokens"):
        numadeck.load(draft_heads.speculator()[0])


def test_heads_for_another_model_are_refused():
    narrow = tiny_model(hidden_size=48).path
    with pytest.raises(CheckpointError, match="width 72 with 267 tokens, not 48"):
        numadeck.load(narrow, draft=str(draft_heads.speculator()[0]))
    with pytest.raises(CheckpointError, match=r"is \[72, 72\], not \[48, 48\]"):
        numadeck.load(narrow, draft=str(draft_heads.medusa("original", None)[0]))


def test_a_model_with_another_tokenizer_is_refused_before_any_weight_loads(monkeypatch):
    monkeypatch.delattr("numadeck.runtime.starting.create_backend")
    target = tiny_model(tokenizer=True)
    other = target.variant()
    file = other.path / "tokenizer.json"
    file.write_text(
        file.read_text()
        .replace('"a":', '"was a":')
        .replace('"b":', '"a":')
        .replace('"was a":', '"b":')
    )
    with pytest.raises(SettingsError, match="tokenizers differ"):
        numadeck.load(target.path, draft=str(other.path))
