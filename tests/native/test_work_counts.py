"""The barriers and tasks that the planner counts, against those that the threads go through."""

import numpy as np
import pytest

from numadeck.backends.solo import SoloSequence
from numadeck.planning.phases import Phases
from numadeck.planning.traffic import count_traffic
from tests.support.running import load_backend, run_logits
from tests.support.tiny_models import tiny_model, tiny_tokens

# Heads and hidden layers in whole blocks, as real models have them, so that shortcuts apply.
WIDE = {"hidden_size": 256, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 32}
MODELS = {
    "dense": lambda: tiny_model("llama", **WIDE, intermediate_size=320),
    "experts": lambda: tiny_model("qwen3_moe", **WIDE, moe_intermediate_size=64),
    "latent": lambda: tiny_model("deepseek_v3"),
    "one KV head": lambda: tiny_model("falcon"),
    "windows": lambda: tiny_model("gemma3"),
}
LAYOUTS = [((0,), 1), ((0, 0), 2), ((0, 0), 12), ((0, 0, 0), 5)]


@pytest.mark.parametrize("quant", ["q8_0", "fp32"])
@pytest.mark.parametrize(("nodes", "threads"), LAYOUTS, ids=str)
@pytest.mark.parametrize("model", MODELS)
def test_a_decoded_token_takes_the_counted_barriers_and_tasks(model, nodes, threads, quant):
    choices = {"nodes": nodes, "threads": threads, "quant": quant, "context": 400}
    with load_backend(MODELS[model]().path, backend="native", **choices) as backend:
        plan, pool, sequence = backend.plan, backend._loaded.pool, SoloSequence(backend)
        for depth in (3, 300):
            sequence.forward(tiny_tokens(depth - sequence.length))
            before = [pool.counts(shard) for shard in range(len(nodes))]
            sequence.forward([1])
            counts = np.array([pool.counts(shard) for shard in range(len(nodes))]) - before
            traffic = count_traffic(plan, backend.program, depth)
            tasks = np.sum([each.tasks for each in Phases(plan, backend.program, depth + 1)], 0)
            assert set(counts[:, 0]) == {traffic.barriers}
            assert counts[:, 1].max() == traffic.shard_barriers
            assert counts[:, 2].tolist() == tasks.tolist()


@pytest.mark.parametrize("model", ["dense", "experts"])
def test_no_way_of_sharing_out_the_work_changes_a_bit(model):
    tiny, tokens = MODELS[model](), tiny_tokens(150)
    choices = {"backend": "native", "quant": "q8_0", "context": 150}
    expected = run_logits(tiny.path, tokens, **choices, nodes=(0,), threads=1)
    reference = tiny.logits(tokens)
    assert np.median(abs(expected - reference)) < 0.03 * reference.std()
    for (nodes, threads), batch in zip(LAYOUTS, (2, 3, 40, 2), strict=True):
        layout = {"nodes": nodes, "threads": threads, "batch": batch}
        found = run_logits(tiny.path, tokens, 140, **choices, **layout)
        np.testing.assert_array_equal(found, expected)


def test_four_threads_share_the_staging_of_two_rows():
    choices = {"backend": "native", "nodes": (0,), "threads": 4, "quant": "q8_0"}
    with load_backend(MODELS["dense"]().path, **choices) as backend:
        pool, tasks = backend._loaded.pool, []
        for tokens in (1, 2):
            before = pool.counts(0)[2]
            backend.multiply("layers.0.query", np.ones((tokens, 256), np.float32))
            tasks.append(pool.counts(0)[2] - before)
    assert tasks[1] - tasks[0] == 4
