"""Every family and variant against its oracle."""

import functools
import math
import re
from typing import get_args

import numpy as np
import pytest

import numadeck
from numadeck.architectures.mapping import implied_tensors
from numadeck.architectures.registry import FAMILIES
from numadeck.checkpoints.stored.layout import OTHER_SENSES
from numadeck.formats import FORMATS, Quant
from tests.architectures.helpers import Warnings, mapped
from tests.support.blocks import WIDE
from tests.support.rounding import bound_for, median_error
from tests.support.running import EXECUTORS, ONE_SHARD, TWO_SHARDS, run_logits
from tests.support.tiny_cases import (
    CASES,
    ENCODER_CASES,
    FAMILY_CASES,
    LENGTH_DEPENDENT,
    TRAINED_LENGTH,
    sampled,
)
from tests.support.tiny_models import tiny_model, tiny_tokens

TOKENS, PROMPT = tiny_tokens(41), 37
FORMAT_BOUNDS = {"fp16": 0.003, "bf16": 0.02, "q8_0": 0.05, "q8align": 0.05, "q4_0": 0.5}
USUAL_FORMATS = ("fp32", *FORMAT_BOUNDS)

HASHING = "multipliers|vocab_sizes|offsets"
SEQUENTIAL = ("qwen3_5_moe", "gpt_oss", "nemotron_h", "glm5_next", "qwen4_exp", "deepseek_v4")


@functools.cache
def expected(name):
    return tiny_model(name).logits(TOKENS, PROMPT)


def test_every_family_has_a_case():
    covered = {mapped(tiny_model(name)).summary.family for name in FAMILY_CASES}
    covered |= {mapped(tiny_model(name, task="embed")).summary.family for name in ENCODER_CASES}
    assert covered == {family.name for family in FAMILIES}


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("name", CASES)
def test_prefill_and_decode_match_the_oracle(name, executor):
    logits = run_logits(tiny_model(name).path, TOKENS, PROMPT, batch=16, **EXECUTORS[executor])
    assert np.abs(logits - expected(name)).max() < 1e-3


@pytest.mark.parametrize("executor", ["native-split", "torch"])
@pytest.mark.parametrize("name", ["falcon-alibi", "bloom", "gemma3", "deepseek_v3", *SEQUENTIAL])
def test_past_several_cache_tiles_and_the_last_exact_bf16_position(name, executor):
    model, tokens = tiny_model(name), tiny_tokens(300)
    logits = run_logits(model.path, tokens, 297, context=300, **EXECUTORS[executor])
    assert np.abs(logits - model.logits(tokens)).max() < 1e-3


@pytest.mark.parametrize("name", FAMILY_CASES)
def test_natively_no_division_of_the_work_changes_a_bit(name):
    """Past a page, and so past every window and indexer's budget."""
    model, tokens = tiny_model(name), tiny_tokens(140)
    whole = run_logits(model.path, tokens, context=140, **ONE_SHARD)
    assert np.abs(whole - model.logits(tokens)).max() < 1e-3
    for prompt, choices in ((1, ONE_SHARD), (131, TWO_SHARDS | {"batch": 23})):
        assert np.array_equal(run_logits(model.path, tokens, prompt, context=140, **choices), whole)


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


@pytest.mark.parametrize("quant", [each for each in get_args(Quant) if each not in USUAL_FORMATS])
@pytest.mark.parametrize("name", ["llama", "mixtral", "gpt2"])
def test_every_other_format_is_as_close_as_its_error_says_and_splits_exactly(name, quant):
    sizes = {"n_embd": 256, "n_head": 8} if name == "gpt2" else WIDE
    model = tiny_model(name, **sizes)
    whole = run_logits(model.path, TOKENS, PROMPT, quant=quant, **ONE_SHARD)
    split = run_logits(model.path, TOKENS, PROMPT - 3, quant=quant, **TWO_SHARDS)
    assert np.array_equal(whole, split)
    share = (FORMATS[quant].error / FORMATS["q4_0"].error) ** 0.5
    assert median_error(whole, model.logits(TOKENS, PROMPT)) < share * FORMAT_BOUNDS["q4_0"]


@pytest.mark.parametrize("quant", USUAL_FORMATS)
@pytest.mark.parametrize("name", sampled(FAMILY_CASES))
def test_every_usual_format_is_close_and_splits_exactly(name, quant):
    path = tiny_model(name).path
    whole = run_logits(path, TOKENS, PROMPT, quant=quant, **ONE_SHARD)
    split = run_logits(path, TOKENS, PROMPT - 3, quant=quant, **TWO_SHARDS)
    assert np.array_equal(whole, split)
    bound = bound_for(name, quant, FORMAT_BOUNDS.get(quant, 1e-4), TOKENS)
    assert median_error(whole, expected(name)) < bound


@pytest.mark.parametrize("name", CASES)
def test_a_config_implies_the_stored_tensors(name):
    model, warnings = tiny_model(name), Warnings()
    stored = {
        key: tuple(value.shape)
        for key, value in model.tensors.items()
        if "inv_freq" not in key and not OTHER_SENSES.match(key)
    }
    implied = implied_tensors(model.config)
    # transformers saves these in another spelling or division than they are published in.
    if name not in ("kimi_k25", "glm5_next", "qwen4_exp", "deepseek_v4"):
        assert unnested(implied) == unnested(stored)
    assert sum(map(math.prod, implied.values())) == sum(map(math.prod, stored.values()))
    learned = (shape for key, shape in stored.items() if not re.search(HASHING, key))
    assert mapped(model, monitor=warnings).summary.parameters == sum(map(math.prod, learned))
    assert warnings.messages == []


def unnested(tensors):
    nesting = re.compile(r"^((model|language_model|text_model)\.)+")
    return {nesting.sub("", key): shape for key, shape in tensors.items()}
