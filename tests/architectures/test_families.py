"""Every family and variant against its oracle."""

import functools
import math
from typing import get_args

import numpy as np
import pytest

import numadeck
from numadeck.architectures.mapping import implied_tensors
from numadeck.architectures.registry import FAMILIES
from numadeck.settings import Quant
from tests.architectures.helpers import Warnings, mapped
from tests.support.running import EXECUTORS, ONE_SHARD, TWO_SHARDS, run_logits
from tests.support.tiny_cases import CASES, FAMILY_CASES, LENGTH_DEPENDENT, TRAINED_LENGTH
from tests.support.tiny_models import tiny_model, tiny_tokens

TOKENS, PROMPT = tiny_tokens(41), 37
# The median row's error, relative to the logits' spread: rounding may flip a token's experts.
FORMAT_BOUNDS = {"fp16": 0.003, "bf16": 0.02, "q8_0": 0.05, "q8align": 0.05, "q4_0": 0.5}


@functools.cache
def expected(name):
    return tiny_model(name).logits(TOKENS, PROMPT)


def test_every_family_has_a_case():
    covered = {mapped(tiny_model(name)).summary.family for name in FAMILY_CASES}
    assert covered == {family.name for family in FAMILIES}


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("name", CASES)
def test_prefill_and_decode_match_the_oracle(name, executor):
    logits = run_logits(tiny_model(name).path, TOKENS, PROMPT, batch=16, **EXECUTORS[executor])
    assert np.abs(logits - expected(name)).max() < 1e-3


@pytest.mark.parametrize("executor", ["native-split", "torch"])
@pytest.mark.parametrize("name", ["falcon-alibi", "bloom", "gemma3", "deepseek_v3"])
def test_past_several_cache_tiles_and_the_last_exact_bf16_position(name, executor):
    model, tokens = tiny_model(name), tiny_tokens(300)
    logits = run_logits(model.path, tokens, 297, context=300, **EXECUTORS[executor])
    assert np.abs(logits - model.logits(tokens)).max() < 1e-3


@pytest.mark.parametrize("name", LENGTH_DEPENDENT)
def test_decoding_across_the_trained_length(name):
    model, prompt = tiny_model(name), TRAINED_LENGTH - 3
    logits = run_logits(model.path, TOKENS[:22], prompt, **ONE_SHARD)
    assert np.abs(logits - model.logits(TOKENS[:22], prompt)).max() < 1e-3


def test_a_reply_that_outgrows_longrope_is_read_again():
    model = tiny_model("phi3-longrope", tokenizer=True)
    with numadeck.load(model.path, device="cpu", quant="fp32", threads=1) as loaded:
        tokens = loaded.tokenize("twelve bytes")
        reply = loaded.generate("twelve bytes", max_tokens=12, temperature=0)
        for token in (token for piece in reply for token in piece.tokens):
            assert token == model.logits(tokens)[-1, :259].argmax()
            tokens.append(token)
    assert len(tokens) > TRAINED_LENGTH + 4


@pytest.mark.parametrize("quant", get_args(Quant))
@pytest.mark.parametrize("name", FAMILY_CASES)
def test_every_format_is_close_and_splits_exactly(name, quant):
    path = tiny_model(name).path
    whole = run_logits(path, TOKENS, PROMPT, quant=quant, **ONE_SHARD)
    split = run_logits(path, TOKENS, PROMPT - 3, quant=quant, **TWO_SHARDS)
    assert np.array_equal(whole, split)
    errors = (whole - expected(name)).std(axis=1) / expected(name).std()
    assert np.median(errors) < FORMAT_BOUNDS.get(quant, 1e-4)


@pytest.mark.parametrize("name", CASES)
def test_a_config_implies_the_stored_tensors(name):
    model, warnings = tiny_model(name), Warnings()
    stored = {
        key: tuple(value.shape) for key, value in model.tensors.items() if "inv_freq" not in key
    }
    assert implied_tensors(model.config) == stored
    assert mapped(model, monitor=warnings).summary.parameters == sum(
        map(math.prod, stored.values())
    )
    assert warnings.messages == []
