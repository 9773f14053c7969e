"""The tasks that read an input once: logits, embed, classify, rerank and reward."""

from collections.abc import Sequence
from contextlib import closing

import numpy as np

from numadeck.arrays import Floats
from numadeck.backends.batch import Output
from numadeck.backends.solo import require_room, require_tokens
from numadeck.checkpoints.embedding import Transform
from numadeck.checkpoints.stored.sentence_modules import ACTIVATIONS, sigmoid
from numadeck.errors import PromptError, SettingsError, UnsupportedModelError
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


def embed(
    runner: Runner, prompts: Sequence[Prompt], monitor: Monitor, dimensions: int | None = None
) -> Floats:
    """One unit vector for each prompt. Every task has the hidden states that this needs."""
    return embed_inputs(runner, embedding_inputs(runner, prompts, monitor), monitor, dimensions)


def embedding_inputs(
    runner: Runner, prompts: Sequence[Prompt], monitor: Monitor
) -> list[EmbeddingInput]:
    inputs = [runner.embedder.encode(prompt, runner.encode, monitor) for prompt in prompts]
    for each in inputs:
        _require_readable(runner, each.tokens)
    return inputs


def embed_inputs(
    runner: Runner,
    inputs: Sequence[EmbeddingInput],
    monitor: Monitor,
    dimensions: int | None = None,
) -> Floats:
    """`dimensions` keeps the first values, as Matryoshka models are trained for."""
    embedder, width = runner.embedder, runner.preview.summary.hidden_size
    kept = embedder.width if dimensions is None else dimensions
    if not isinstance(kept, int) or not 0 < kept <= embedder.width:
        cause = f"This model's vectors have {embedder.width} dimensions."
        raise SettingsError(cause, f"Give 1 to {embedder.width}.", setting="dimensions")
    vectors = np.empty((len(inputs), kept), np.float32)
    readings = (Reading(each.tokens, (), hidden=True) for each in inputs)
    with closing(runner.run(readings, monitor)) as outputs:
        for at, output in outputs:
            assert output.hidden is not None
            vectors[at] = embedder.vector(output.hidden[:, :width], inputs[at].first_pooled, kept)
    return vectors


def classify(runner: Runner, prompt: Prompt, monitor: Monitor) -> tuple[LabelScore, ...]:
    """Every label, in the model's order."""
    runner.require_task("classify")
    tokens, config = runner.encode(prompt), runner.inspection.mapped.config
    # As in transformers, the head is read at the last token that is not padding.
    padding = config.get("pad_token_id")
    last = max((at for at, token in enumerate(tokens) if token != padding), default=0)
    place = 0 if runner.inspection.mapped.spec.has_pooler else last
    [outputs] = _read(runner, tokens, (place,), monitor).logits
    if len(outputs) == 1 or config.get("problem_type") == "multi_label_classification":
        chances = sigmoid(outputs)
    else:
        chances = np.exp(log_softmax(outputs))
    labels = runner.preview.summary.labels
    return tuple(map(LabelScore, labels, outputs.tolist(), chances.tolist()))


def rerank(runner: Runner, query: str, documents: Sequence[str], monitor: Monitor) -> Floats:
    """A score for each document, as sentence-transformers' CrossEncoder gives it."""
    logits = rerank_logits(runner, query, documents, monitor)
    return _score_activation(runner)(logits)


def rerank_logits(runner: Runner, query: str, documents: Sequence[str], monitor: Monitor) -> Floats:
    runner.require_task("classify")
    if not runner.preview.summary.can_rerank:
        raise PromptError(
            f"{runner.preview.name} is no reranker.", "Load an encoder that has a single label."
        )
    if isinstance(documents, str) or not all(isinstance(t, str) for t in (query, *documents)):
        raise PromptError("Reranking takes a query and a list of documents.", "Give all as text.")
    if not documents:
        raise PromptError("There is nothing to rank.", "Give at least one document with the query.")
    tokenizer, readings = runner.text.require_tokenizer(), []
    for document in documents:
        monitor.check()
        tokenizer.check_room(query + document, runner.context)
        tokens, second = tokenizer.encode_pair(query, document)
        _require_readable(runner, runner.encode(tokens))
        readings.append(Reading(tokens, (0,), hidden=False))
        readings[-1].second_text = second
    logits = np.empty(len(readings), np.float32)
    with closing(runner.run(readings, monitor)) as outputs:
        for at, output in outputs:
            logits[at] = output.logits[0, 0]
    return logits


def _score_activation(runner: Runner) -> Transform:
    config = runner.inspection.mapped.config
    own = config.get("sentence_transformers")
    stated = str(
        runner.inspection.checkpoint.embedding.score_activation
        or (isinstance(own, dict) and own.get("activation_fn"))
        or config.get("sbert_ce_default_activation_function")
        or "Sigmoid"
    )
    if (activation := ACTIVATIONS.get(stated.rpartition(".")[2])) is None:
        raise UnsupportedModelError(
            f"{runner.preview.name} scores with {stated:.80}, which numadeck does not implement.",
            "Remove the activation from its config.",
        )
    return activation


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
