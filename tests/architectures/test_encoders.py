"""Embedders and rerankers against transformers and sentence-transformers."""

import json

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

import numadeck
from numadeck.backends.solo import SoloSequence
from numadeck.cli.main import main
from tests.support.running import EXECUTORS, ONE_SHARD, TWO_SHARDS, load_backend
from tests.support.tiny_cases import ENCODER_CASES
from tests.support.tiny_models import tiny_model, tiny_tokens

EXACT = {"device": "cpu", "quant": "fp32"}
TOKENS = [max(token, 2) for token in tiny_tokens(270)]  # XLM-RoBERTa's 1 is padding.
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How do tides come about?"
TEXTS = [
    "The Moon's gravity pulls the sea into two bulges.",
    "Crème brûlée is a custard under BURNT sugar. 潮",
    "",
    "The tide rises and falls twice a day. " * 40,  # More than the embedder's 256 tokens.
]


def states(model, tokens, **choices):
    with load_backend(model.path, context=300, **choices) as backend:
        return SoloSequence(backend).forward(tokens, hidden=True).hidden


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("name", ENCODER_CASES)
def test_a_text_longer_than_a_batch_is_read_both_ways(name, executor):
    model = tiny_model(name, task="embed")
    assert np.abs(states(model, TOKENS, **EXECUTORS[executor]) - model.hidden(TOKENS)).max() < 1e-3


@pytest.mark.parametrize("name", ENCODER_CASES)
def test_neither_shards_nor_company_change_a_bit(name):
    path, texts = tiny_model(name, task="embed").path, [TOKENS[:9], TOKENS, TOKENS[5:140]]
    with numadeck.load(path, **EXACT | ONE_SHARD) as model:
        alone = np.vstack([model.embed([text]) for text in texts])
    with numadeck.load(path, **EXACT | TWO_SHARDS) as model:
        assert np.array_equal(model.embed(texts), alone)


@pytest.mark.parametrize("name", ["bert", "xlm-roberta"])
def test_a_classifier_reads_the_first_token_through_its_pooler(name):
    model = tiny_model(name, task="classify", num_labels=3)
    with numadeck.load(model.path, **EXACT) as loaded:
        found = [score.logit for score in loaded.classify(TOKENS[:30])]
        with pytest.raises(numadeck.PromptError, match="no reranker"):
            loaded.rerank("a", ["b"])
    np.testing.assert_allclose(found, model.logits(TOKENS[:30]), atol=1e-3)


def test_an_encoder_cannot_generate():
    with pytest.raises(numadeck.UnsupportedModelError, match="cannot generate"):
        numadeck.load(tiny_model("bert", task="embed").path, task="generate")


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_real_embedder_matches_sentence_transformers(backend, caplog):
    with numadeck.load(EMBEDDER, backend=backend, **EXACT) as model:
        vectors = model.embed(TEXTS)
    assert "max_seq_length cuts it" in caplog.text
    np.testing.assert_allclose(vectors, SentenceTransformer(EMBEDDER).encode(TEXTS), atol=1e-5)


def test_a_real_reranker_matches_sentence_transformers(capsys, monkeypatch):
    documents = [text for text in TEXTS if text]
    expected = CrossEncoder(RERANKER).predict([(QUERY, text) for text in documents])
    with numadeck.load(RERANKER, **EXACT) as model:
        np.testing.assert_allclose(model.rerank(QUERY, documents), expected, atol=1e-3)
        with pytest.raises(numadeck.PromptError, match="context of 512"):
            model.rerank(QUERY, [TEXTS[-1] * 2])
        with pytest.raises(numadeck.PromptError, match="list of documents"):
            model.rerank(QUERY, "one text")
    flags = [part for text in documents for part in ("--document", text)]
    command = ["numadeck", "run", RERANKER, "-p", QUERY, "--quant", "fp32", "--json", *flags]
    monkeypatch.setattr("sys.argv", command)
    with pytest.raises(SystemExit):
        main()
    np.testing.assert_allclose(
        json.loads(capsys.readouterr().out)["relevance"], expected, atol=1e-3
    )


def test_a_saved_rerankers_activation_applies(tmp_path):
    reference = CrossEncoder(RERANKER, activation_fn=torch.nn.Tanh())
    reference.save_pretrained(str(tmp_path))
    expected = CrossEncoder(str(tmp_path)).predict([(QUERY, TEXTS[0])])
    with numadeck.load(tmp_path, **EXACT) as model:
        np.testing.assert_allclose(model.rerank(QUERY, TEXTS[:1]), expected, atol=1e-4)
