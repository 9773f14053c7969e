"""Real executors under the scheduler: a reply is the same alone or among others."""

from collections import Counter

import numpy as np
import pytest

from numadeck.planning.plan import PAGE
from tests.runtime.crowd import Crowd, alone, check_random_crowd, random_replies
from tests.support.running import TORCH, TWO_SHARDS, load_backend
from tests.support.tiny_models import tiny_model

ROOM = {"context": 400, "cache_tokens": 4 * PAGE, "batch": 48}


@pytest.mark.parametrize(
    ("family", "kv", "drafts"),
    [
        ("llama", "fp16", True),
        ("gemma3", "q8_0", True),
        ("deepseek_v3", "fp16", False),
        ("qwen2_moe-mixed", "fp32", False),
    ],
)
def test_tokens_and_logits_keep_every_bit_through_set_backs_evictions_and_cancels(
    family, kv, drafts
):
    happened = Counter()
    with load_backend(
        tiny_model(family).path, quant="q8_0", kv=kv, **ROOM, **TWO_SHARDS
    ) as backend:
        for seed in range(2):
            happened += check_random_crowd(backend, seed, 14, drafts=drafts)
    assert happened.keys() >= {"set_back", "_evict", "_copy_page", "cancel", "together", "reused"}


@pytest.mark.parametrize("family", ["llama", "gemma3", "bloom", "deepseek_v3"])
def test_replies_that_share_torch_steps_match_transformers(family):
    model = tiny_model(family)
    with load_backend(model.path, kv="fp32", **ROOM, **TORCH) as backend:
        crowd = Crowd(backend)
        replies = random_replies(np.random.default_rng(1), 5, 220)
        crowd.add(*replies)
        crowd.finish()
        assert crowd.seating.reused_tokens
        assert replies[0].tokens == alone(backend, replies[0]).tokens
    for reply in replies:
        expected = model.logits(reply.tokens[:-1])[reply.prompt_length - 1 :]
        np.testing.assert_allclose(reply.logits, expected[:, : len(reply.logits[0])], atol=2e-3)
