"""Reuse, batching and drafting on the families whose state is more than plain pages."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import numadeck
from tests.drafting.conftest import always_draft  # noqa: F401 (a fixture)
from tests.support.running import TORCH, TWO_SHARDS
from tests.support.tiny_models import tiny_model, tiny_tokens

STATEFUL = ("qwen3_5_moe", "lfm2", "nemotron_h", "gemma4", "glm5", "minimax_m3")
STREAMS = ("glm5_next", "qwen4_exp", "deepseek_v4")
SETTINGS = {"device": "cpu", "quant": "fp32", "context": 512, "cache_tokens": 1024, "batch": 64}
# As Qwen3.5's: it opens a reply's reasoning itself, and leaves all of that out of later turns.
FORGETFUL = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{{ message.content.split('</think>')[-1] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
)


def finished(pieces):
    pieces = list(pieces)
    return [token for piece in pieces for token in piece.tokens], pieces[-1].stats


@pytest.mark.usefixtures("always_draft")
@pytest.mark.parametrize("executor", [TWO_SHARDS, TORCH], ids=["native", "torch"])
@pytest.mark.parametrize("name", STATEFUL + STREAMS)
def test_replies_that_share_steps_prefixes_and_drafts_are_the_oracles(name, executor):
    tiny, start = tiny_model(name, tokenizer=True), tiny_tokens(130)
    prompts = [start, start + tiny_tokens(7, seed=1), tiny_tokens(5, seed=2) * 3]
    draft = str(tiny_model(tokenizer=True).path)
    with numadeck.load(tiny.path, draft=draft, **SETTINGS | executor) as model:

        def answer(prompt):
            return finished(model.generate(prompt, max_tokens=7, temperature=0))

        answer(start)
        with ThreadPoolExecutor(3) as pool:
            replies = list(pool.map(answer, prompts))
    for prompt, (tokens, _) in zip(prompts, replies, strict=True):
        assert (
            tiny.logits(prompt + tokens[:-1])[len(prompt) - 1 :, :259].argmax(1).tolist() == tokens
        )
    assert all(stats.cached_tokens >= 129 for _, stats in replies[:2])
    assert any(stats.drafted_tokens for _, stats in replies)


@pytest.mark.parametrize("name", ["qwen3_5", "nemotron_h", "lfm2"])
def test_a_second_turn_reads_only_what_the_template_adds_or_changes(name):
    tiny = tiny_model(name, tokenizer=True).variant()
    options = {"eos_token": "<|im_end|>", "chat_template": FORGETFUL}
    (tiny.path / "tokenizer_config.json").write_text(json.dumps(options))
    first = [{"role": "user", "content": "Tell me about tides. " * 8}]
    second = [
        *first,
        {"role": "assistant", "content": "The Moon, I think.</think>The Moon."},
        {"role": "user", "content": "Only the Moon?"},
    ]
    with numadeck.load(tiny.path, **SETTINGS) as model:
        expected, _ = finished(model.chat(second, max_tokens=6, seed=0))
    with numadeck.load(tiny.path, **SETTINGS) as model:
        _, opening = finished(model.chat(first, max_tokens=6, seed=0))
        tokens, stats = finished(model.chat(second, max_tokens=6, seed=0))
    assert tokens == expected
    assert stats.cached_tokens == opening.prompt_tokens - len("<think>\n")


def test_a_recurrent_reply_that_comes_back_unchanged_is_not_read_again():
    with numadeck.load(tiny_model("qwen3_5", tokenizer=True).path, **SETTINGS) as model:
        prompt = tiny_tokens(20)
        tokens, _ = finished(model.generate(prompt, max_tokens=9, seed=0))
        _, stats = finished(model.generate([*prompt, *tokens, 1, 2], max_tokens=1))
    assert stats.cached_tokens == len(prompt) + len(tokens) - 1
