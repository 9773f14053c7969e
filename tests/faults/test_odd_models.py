"""Checkpoints and neighbours that tend to give wrong results without any error."""

import os
import sys

import numpy as np
import pytest
import torch

import numadeck
from numadeck.backends.solo import SoloSequence
from tests.support.running import EXECUTORS, TWO_SHARDS, load_backend, run_logits
from tests.support.tiny_cases import VOCABULARY
from tests.support.tiny_models import tiny_model, tiny_tokens


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "qwen2_moe", "qwen3_moe"])
def test_a_window_that_is_switched_off_is_not_applied(family):
    model, tokens = tiny_model(family), tiny_tokens(20)
    window = {"sliding_window": 4, "max_window_layers": 0, "use_sliding_window": False}
    config = {key: value for key, value in model.config.items() if key != "layer_types"}
    found = run_logits(model.variant(config | window).path, tokens)
    np.testing.assert_allclose(found, model.logits(tokens), atol=1e-3)


def test_scales_without_a_quantization_config_are_refused_by_name():
    model, name = tiny_model(), "model.layers.0.mlp.up_proj.weight_scale"
    with pytest.raises(numadeck.CheckpointError, match=name):
        numadeck.load(model.variant(tensors=model.tensors | {name: torch.ones(1)}).path)


@pytest.mark.parametrize("executor", ["native", "torch"])
@pytest.mark.parametrize("quant", ["q8_0", "q8align", "q4_0"])
def test_blocks_of_zero_weights_and_inputs_add_nothing(quant, executor):
    model, tokens = tiny_model(), tiny_tokens(8)

    def logits_without(part):
        tensors = {name: each * (part not in name) for name, each in model.tensors.items()}
        return run_logits(model.variant(tensors=tensors).path, tokens, 5, **choices)

    choices = {"quant": quant, **EXECUTORS[executor]}
    zero_inputs = logits_without("up_proj")
    assert np.isfinite(zero_inputs).all()
    np.testing.assert_array_equal(zero_inputs, logits_without("down_proj"))


@pytest.mark.parametrize("temperature", [0, 5])
def test_embedding_rows_without_a_token_are_never_chosen(temperature):
    model = tiny_model(tokenizer=True)
    tensors, spare = model.tensors, slice(259, VOCABULARY)
    tensors["lm_head.weight"][spare] *= 100
    with numadeck.load(model.variant(tensors=tensors).path, device="cpu") as loaded:
        assert loaded.logits(loaded.tokenize("Hi"))[-1].argmax() >= spare.start
        pieces = loaded.generate("Hi", max_tokens=40, temperature=temperature, seed=1)
        assert max(token for piece in pieces for token in piece.tokens) < spare.start


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's affinity calls")
def test_another_librarys_pool_and_affinity_leave_the_workers_alone():
    allowed, tokens = os.sched_getaffinity(0), tiny_tokens(20)
    with load_backend(tiny_model().path, **TWO_SHARDS) as backend:
        expected = SoloSequence(backend).forward(tokens).logits
        workers = backend.prove_placement().workers
        try:
            os.sched_setaffinity(0, [max(allowed)])
            torch.ones(512, 512) @ torch.ones(512, 512)
            found = SoloSequence(backend).forward(tokens).logits
            assert backend.prove_placement().workers == workers
            assert os.sched_getaffinity(0) == {max(allowed)}
        finally:
            os.sched_setaffinity(0, allowed)
    assert all(worker.pinned for worker in workers)
    np.testing.assert_array_equal(found, expected)
