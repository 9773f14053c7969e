"""The public API on tiny models, against transformers."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer

import numadeck
from tests.support.tiny_models import tiny_model, tiny_tokens

TOKENIZER_SIZE = 259
PROMPT = "Once upon a time"


@pytest.fixture(scope="module")
def tiny():
    return tiny_model(tokenizer=True)


@pytest.fixture(scope="module")
def model(tiny):
    with numadeck.load(tiny.path, device="cpu", quant="fp32", threads=1, context=96) as loaded:
        yield loaded


def tokens_of(pieces):
    return [token for piece in pieces for token in piece.tokens]


def text_of(pieces):
    return "".join(piece.text for piece in pieces)


def greedy(model, prompt=PROMPT, **options):
    return model.generate(prompt, **{"temperature": 0, "max_tokens": 24, **options})


def test_greedy_tokens_and_logprobs_match_transformers(tiny, model):
    prompt, pieces = model.tokenize(PROMPT), list(greedy(model, logprobs=3))
    tokens = tokens_of(pieces)
    logits = tiny.logits(prompt + tokens)[len(prompt) - 1 : -1, :TOKENIZER_SIZE]
    assert tokens == logits.argmax(axis=1).tolist()
    best = torch.from_numpy(logits).log_softmax(-1).topk(3)
    logprobs = [each for piece in pieces for each in piece.logprobs]
    assert [[a.token for a in each.alternatives] for each in logprobs] == best.indices.tolist()
    assert np.allclose([each.logprob for each in logprobs], best.values[:, 0], atol=1e-3)


def test_streamed_text_equals_the_whole_decode(tiny, model):
    pieces = list(model.generate(PROMPT, temperature=5, seed=3, max_tokens=70))
    assert max(tokens_of(pieces)) < TOKENIZER_SIZE  # The model has more rows than that.
    reference = Tokenizer.from_file(str(tiny.path / "tokenizer.json"))
    assert text_of(pieces) == reference.decode(tokens_of(pieces))


@pytest.mark.parametrize(("max_tokens", "generated"), [(0, 0), (1, 1), (5, 5), (None, 6), (99, 6)])
def test_a_reply_ends_at_its_limit_or_at_the_context(model, max_tokens, generated):
    *earlier, last = greedy(model, "x" * 90, max_tokens=max_tokens)
    assert all(piece.stats is None for piece in earlier)
    assert len(tokens_of([*earlier, last])) == last.stats.generated_tokens == generated
    assert (last.stats.finish_reason, last.stats.prompt_tokens) == ("length", 90)


def test_a_stop_string_ends_the_reply_unseen(model):
    options = {"temperature": 5, "seed": 1, "max_tokens": 60}
    whole = text_of(model.generate(PROMPT, **options))
    stop = next(whole[at : at + 2] for at in range(5, 50) if whole[at : at + 2].isascii())
    pieces = list(model.generate(PROMPT, stop=stop, **options))
    assert text_of(pieces) == whole.partition(stop)[0]
    assert pieces[-1].stats.finish_reason == "stop"


def test_the_generation_config_sets_stop_tokens_and_defaults(tiny, model):
    expected = tokens_of(greedy(model))
    ending = next(token for token in expected if token != expected[0])
    variant = tiny.variant()
    config = f'{{"eos_token_id": [{ending}], "do_sample": true, "top_k": 1}}'
    (variant.path / "generation_config.json").write_text(config)
    with numadeck.load(variant.path, quant="fp32", threads=1) as other:
        pieces = list(other.generate(PROMPT, temperature=9))
    assert tokens_of(pieces) == expected[: expected.index(ending) + 1]
    assert pieces[-1].stats.finish_reason == "stop"


@pytest.mark.parametrize("prompt", ["x" * 96, "x" * 500])
def test_a_prompt_that_fills_the_context_is_refused_at_the_call(model, prompt):
    with pytest.raises(numadeck.PromptError, match=f"{len(prompt)} tokens.*context of 96"):
        model.generate(prompt)


@pytest.mark.parametrize("prompt", ["", [], [-1], [10**6], [1.5], [[1]], None])
def test_bad_prompts_are_refused_and_harm_nothing(model, prompt):
    expected = tokens_of(greedy(model))
    with pytest.raises(numadeck.PromptError):
        list(model.generate(prompt))
    with pytest.raises(numadeck.PromptError):
        model.logits(prompt)
    assert tokens_of(greedy(model)) == expected


def test_only_the_shared_prefix_is_reused(model):
    prompts = ["abcdefgh", "abcdefgh", "abcdXYZ", "Q"]
    model.logits([0])
    stats = [list(greedy(model, prompt))[-1].stats for prompt in prompts]
    assert [each.cached_tokens for each in stats] == [0, 7, 4, 0]
    assert all(min(s.first_token_s, s.prefill_tps, s.decode_tps) > 0 for s in stats)


def test_interleaved_and_abandoned_replies_keep_their_own_text(tiny, model):
    prompts = ["one", "another", "a third"]
    expected = [tokens_of(greedy(model, prompt)) for prompt in prompts]
    abandoned = greedy(model, "left behind")
    next(abandoned)
    found = [[] for _ in prompts]
    for pieces in itertools.zip_longest(*(greedy(model, prompt) for prompt in prompts)):
        assert np.allclose(model.logits([5, 6]), tiny.logits([5, 6]), atol=1e-3)
        for tokens, piece in zip(found, pieces, strict=True):
            tokens += piece.tokens if piece else ()
    assert found == expected


def test_threads_get_their_own_replies_despite_an_abandoned_one(model):
    def reply(seed):
        return tokens_of(model.generate(f"thread {seed}", seed=seed, max_tokens=30))

    expected = list(map(reply, range(8)))
    abandoned = greedy(model)
    next(abandoned)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(reply, range(8), timeout=120)) == expected


def test_a_closed_model_says_so(tiny):
    with numadeck.load(tiny.path, threads=1) as closed:
        unfinished = greedy(closed)
        next(unfinished)
    closed.close()
    for call in (lambda: next(unfinished), lambda: closed.logits([1]), lambda: greedy(closed)):
        with pytest.raises(numadeck.EngineError, match="closed"):
            call()


def test_decoding_past_the_original_context_rereads_with_the_long_rope():
    factors = {"short_factor": [1.0] * 8, "long_factor": [1.0 + at for at in range(8)]}
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 16, **factors}
    rope |= {"rope_theta": 10000.0, "factor": 32.0}
    tiny = tiny_model(tokenizer=True, head_dim=16, rope_parameters=rope)
    prompt = list(range(12))
    with numadeck.load(tiny.path, quant="fp32", threads=1) as model:
        pieces = list(greedy(model, prompt, max_tokens=8, logprobs=0))
    tokens = tokens_of(pieces)
    for count, piece in enumerate(pieces):
        logits = tiny.logits(prompt + tokens[:count])[-1, :TOKENIZER_SIZE]
        expected = torch.from_numpy(logits).log_softmax(-1).max().item()
        assert piece.logprobs[0].logprob == pytest.approx(expected, abs=1e-3)


def test_without_a_tokenizer_logits_still_work():
    tiny, tokens = tiny_model(), tiny_tokens(9)
    with numadeck.load(tiny.path, quant="fp32", threads=1) as model:
        logits = model.logits(np.array(tokens))
        assert logits.dtype == np.float32
        assert np.allclose(logits, tiny.logits(tokens), atol=1e-3)
        with pytest.raises(numadeck.PromptError, match="tokenizer"):
            model.generate("Hello")


@pytest.mark.parametrize("pooling", ["last", "mean"])
def test_embeddings_match_transformers(pooling):
    tiny, texts = tiny_model(tokenizer=True, task="embed"), ["A cat.", "Something longer."]
    with numadeck.load(tiny.path, quant="fp32", pooling=pooling, threads=1, batch=4) as model:
        states = [tiny.hidden(model.tokenize(text)) for text in texts]
        pooled = np.array([each[-1] if pooling == "last" else each.mean(0) for each in states])
        expected = pooled / np.linalg.norm(pooled, axis=1, keepdims=True)
        assert np.allclose(model.embed(texts), expected, atol=1e-4)
        assert np.array_equal(model.embed(texts[0]), model.embed(texts)[0])
        with pytest.raises(numadeck.PromptError, match="task embed"):
            model.generate("Hello")


def test_classification_matches_transformers():
    labels = {"0": "bad", "1": "fine", "2": "good"}
    tiny, tokens = tiny_model(task="classify", id2label=labels, pad_token_id=7), [3, 9, 4, 7, 7]
    with numadeck.load(tiny.path, quant="fp32", threads=1) as model:
        scores = model.classify(tokens)
    expected = tiny.reference(torch.tensor([tokens])).logits[0].detach()
    assert [score.label for score in scores] == list(labels.values())
    assert np.allclose([score.logit for score in scores], expected, atol=1e-3)
    assert np.allclose([score.probability for score in scores], expected.softmax(-1), atol=1e-3)


@pytest.mark.parametrize("labels", [1, 2])
def test_rewards_match_transformers(labels):
    tiny = tiny_model(tokenizer=True, task="reward", num_labels=labels)
    with numadeck.load(tiny.path, quant="fp32", threads=1) as model:
        reward = model.reward("Good?")
        outputs = tiny.reference(torch.tensor([model.tokenize("Good?")])).logits[0].detach()
    expected = (outputs if labels == 1 else outputs.softmax(-1))[:, -1]
    assert reward.tokens == tuple("Good?")
    assert np.allclose(reward.outputs, outputs, atol=1e-3)
    assert np.allclose([*reward.scores, reward.score], [*expected, expected[-1]], atol=1e-3)


def test_lookup_drafts_leave_a_seeded_reply_unchanged(tiny, model):
    options = {"temperature": 0.05, "seed": 5, "max_tokens": 60, "logprobs": 1}
    with numadeck.load(tiny.path, quant="fp32", threads=1, draft="lookup") as drafting:
        prompt = [*model.tokenize(PROMPT), *tokens_of(greedy(model, max_tokens=12))]
        pieces = list(drafting.generate(prompt, **options))
    expected = list(model.generate(prompt, **options))
    assert pieces[-1].stats.drafted_tokens > 0
    assert (tokens_of(pieces), text_of(pieces)) == (tokens_of(expected), text_of(expected))
