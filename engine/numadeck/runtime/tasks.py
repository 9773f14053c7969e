"""The tasks that read an input once: logits, embed, classify and reward."""

from collections.abc import Sequence
from contextlib import closing

import numpy as np

from numadeck.arrays import Floats
from numadeck.backends.batch import Output
from numadeck.backends.solo import require_room, require_tokens
from numadeck.loading.embedding import EmbeddingInput
from numadeck.monitor import Monitor
from numadeck.protocol.results import LabelScore, Reward
from numadeck.runtime.reading import Reading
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
    inputs = [runner.embedder.encode(prompt, runner.encode, monitor) for prompt in prompts]
    for each in inputs:
        _require_readable(runner, each.tokens)
    return inputs


def embed_inputs(runner: Runner, inputs: Sequence[EmbeddingInput], monitor: Monitor) -> Floats:
    embedder = runner.embedder
    vectors = np.empty((len(inputs), embedder.width), np.float32)
    readings = (Reading(each.tokens, (), hidden=True) for each in inputs)
    with closing(runner.run(readings, monitor)) as outputs:
        for at, output in outputs:
            assert output.hidden is not None
            vectors[at] = embedder.vector(output.hidden, inputs[at].first_pooled)
    return vectors


def classify(runner: Runner, prompt: Prompt, monitor: Monitor) -> tuple[LabelScore, ...]:
    """Every label, in the model's order."""
    runner.require_task("classify")
    tokens, config = runner.encode(prompt), runner.inspection.mapped.config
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


def _read(runner: Runner, tokens: list[int], logits_at: Sequence[int], monitor: Monitor) -> Output:
    _require_readable(runner, tokens)
    [(_, output)] = runner.run([Reading(tokens, logits_at, hidden=False)], monitor)
    return output


def _require_readable(runner: Runner, tokens: Sequence[int]) -> None:
    require_tokens(len(tokens))
    require_room(runner.preview.review.plan, len(tokens))
