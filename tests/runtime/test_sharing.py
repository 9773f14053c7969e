"""One loaded model, used by several threads through the public API."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

import numadeck
from numadeck.errors import CancelledError, EngineError
from numadeck.monitor import Monitor
from numadeck.runtime.models import Models
from numadeck.runtime.starting import load_runner
from numadeck.settings import Settings
from numadeck.settings.sampling import Sampling
from tests.serving.clients import eventually
from tests.support.tiny_models import tiny_model, tiny_tokens

CONTEXT = 1 << 16
CHOICES = {"device": "cpu", "threads": 1, "quant": "q8_0", "context": CONTEXT}


def path_of(family="llama"):
    return str(tiny_model(family, tokenizer=True, max_position_embeddings=CONTEXT).path)


def tokens_of(pieces):
    return [token for piece in pieces for token in piece.tokens]


def test_replies_read_in_turn_by_one_thread_equal_those_made_alone():
    with numadeck.load(path_of(), **CHOICES, parallel=2) as model:
        prompts = [tiny_tokens(9, seed) for seed in range(5)]
        expected = [tokens_of(model.generate(each, max_tokens=80, seed=1)) for each in prompts]
        replies = [model.generate(each, max_tokens=80, seed=1) for each in prompts]
        found = [[] for _ in replies]
        for _ in range(81):
            for tokens, reply in zip(found, replies, strict=True):
                tokens += next(reply, numadeck.Piece("")).tokens
    assert found == expected


def test_texts_embedded_together_equal_those_embedded_apart():
    texts = [tiny_tokens(count, seed=count) for count in range(1, 200, 7)]
    with numadeck.load(path_of(), **CHOICES) as model:
        apart = [model.embed([each])[0] for each in texts]
        np.testing.assert_array_equal(model.embed(texts), apart)


@pytest.mark.parametrize("ending", ["close", "cancel"])
def test_running_and_waiting_replies_end_with_most_of_their_work_undone(ending):
    runner, monitor = load_runner(Settings(path_of(), **CHOICES, parallel=2), Monitor()), Monitor()

    def reply(seed):
        return list(runner.generate(tiny_tokens(CONTEXT // 2 - 9, seed), Sampling(), monitor))

    with closing(runner), ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(reply, seed) for seed in range(4)]
        eventually(lambda: len(runner.running) == 2 and runner.meter.totals.prefill_tokens)
        runner.close() if ending == "close" else monitor.cancel()
        expected = EngineError if ending == "close" else CancelledError
        assert [type(each.exception()) for each in futures] == [expected] * 4
        eventually(lambda: not runner.running)
        assert runner.meter.totals.prefill_tokens < CONTEXT // 2


def test_closing_while_a_prompt_is_read_is_not_taken_for_a_missing_tokenizer():
    runner = load_runner(Settings(path_of(), **CHOICES), Monitor())

    class ClosingTokens(list):
        def __iter__(self):
            runner.close()
            return super().__iter__()

    with pytest.raises(EngineError, match="has been closed"):
        runner.generate(ClosingTokens(tiny_tokens(9, 0)), Sampling(), Monitor())


def test_models_are_found_by_name_and_share_one_thread():
    def schedulers():
        return [each for each in threading.enumerate() if each.name == "numadeck-scheduler"]

    models, paths = Models(), [path_of("llama"), path_of("qwen2")]
    for path in paths:
        models.add(load_runner(Settings(path, **CHOICES), Monitor()))
    first, second = models.runners
    sampling = Sampling(max_tokens=40, seed=0)
    with ThreadPoolExecutor(2) as pool:
        replies = [each.generate("Hi", sampling, Monitor()) for each in (first, second) * 2]
        together, again = list(pool.map(tokens_of, replies[:2])), list(map(tokens_of, replies[2:]))
    assert together == again
    assert together[0] != together[1]
    assert (models.require(), models.require(second.name)) == (first, second)
    assert len(schedulers()) == 1
    with pytest.raises(EngineError, match="No model called"):
        models.require("other")
    for runner in models.runners:
        models.unload(runner)
    assert models.find() is None
