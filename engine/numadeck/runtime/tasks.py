"""The tasks that read an input once: logits, embed, classify and reward."""

import time
from collections.abc import Sequence

import numpy as np

from numadeck.arrays import Floats
from numadeck.backends.backend import Output
from numadeck.loading.embedding import EmbeddingInput
from numadeck.monitor import Monitor
from numadeck.protocol.results import LabelScore, Reward
from numadeck.runtime.runner import Prompt, Runner
from numadeck.runtime.sampling import log_softmax


def logits(runner: Runner, prompt: Prompt, monitor: Monitor) -> Floats:
    runner.require_task("generate", "classify", "reward")
    tokens = runner.encode(prompt)
    return _read(runner, tokens, range(len(tokens)), monitor).logits


def embed(runner: Runner, prompts: Sequence[Prompt], monitor: Monitor) -> Floats:
    """One unit vector for each prompt. Every task has the hidden states that this needs."""
    return embed_inputs(runner, embedding_inputs(runner, prompts, monitor), monitor)


def embedding_inputs(
    runner: Runner, prompts: Sequence[Prompt], monitor: Monitor
) -> list[EmbeddingInput]:
    return [runner.embedder.encode(prompt, runner.encode, monitor) for prompt in prompts]


def embed_inputs(runner: Runner, inputs: Sequence[EmbeddingInput], monitor: Monitor) -> Floats:
    embedder = runner.embedder
    vectors = np.empty((len(inputs), embedder.width), np.float32)
    for vector, each in zip(vectors, inputs, strict=True):
        states = _read(runner, each.tokens, (), monitor, hidden=True).hidden
        assert states is not None
        vector[:] = embedder.vector(states, each.first_pooled)
    return vectors


def classify(runner: Runner, prompt: Prompt, monitor: Monitor) -> tuple[LabelScore, ...]:
    """Every label, in the model's order."""
    runner.require_task("classify")
    tokens, config = runner.encode(prompt), runner.inspection.checkpoint.config
    # As in transformers, the head is read at the last token that is not padding.
    padding = config.get("pad_token_id")
    last = max((at for at, token in enumerate(tokens) if token != padding), default=0)
    [outputs] = _read(runner, tokens, (last,), monitor).logits
    if len(outputs) == 1 or config.get("problem_type") == "multi_label_classification":
        chances = np.exp(-np.logaddexp(0, -outputs))
    else:
        chances = np.exp(log_softmax(outputs))
    labels = runner.preview.summary.labels
    return tuple(map(LabelScore, labels, outputs.tolist(), chances.tolist()))


def reward(runner: Runner, prompt: Prompt, monitor: Monitor) -> Reward:
    runner.require_task("reward")
    tokens, tokenizer = runner.encode(prompt), runner.text.tokenizer
    outputs = logits(runner, tokens, monitor)
    scores = (outputs if outputs.shape[1] == 1 else np.exp(log_softmax(outputs)))[:, -1].tolist()
    texts = tuple(tokenizer.spelling(token) if tokenizer else str(token) for token in tokens)
    return Reward(texts, tuple(scores), scores[-1], tuple(map(tuple, outputs.tolist())))


def _read(
    runner: Runner,
    tokens: list[int],
    logits_at: Sequence[int],
    monitor: Monitor,
    hidden: bool = False,
) -> Output:
    with runner.exclusive() as cache:
        started = time.perf_counter()
        cache.rollback(0)
        output = cache.extend(tokens, monitor, logits_at=logits_at, hidden=hidden)
        runner.meter.prefilled(len(tokens), time.perf_counter() - started)
    return output
