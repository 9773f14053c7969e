"""The native backend's own duties: memory as planned, stopping, and checks at its boundary."""

import os
import shutil
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import torch

from numadeck import _native
from numadeck.architectures.mapping import map_checkpoint
from numadeck.backends.solo import SoloSequence
from numadeck.checkpoints.opening import open_checkpoint
from numadeck.errors import (
    CancelledError,
    CheckpointError,
    DeviceError,
    NumericError,
    PromptError,
)
from numadeck.monitor import Monitor
from numadeck.settings import DEFAULT_MODEL
from tests.native.matrices import ISAS, LoneMatrix, one_thread
from tests.support.running import TWO_SHARDS, load_backend, load_program, run_logits
from tests.support.tiny_models import tiny_model, tiny_tokens


@pytest.mark.parametrize("family", ["llama", "mixtral", "deepseek_v3"])
@pytest.mark.parametrize("placement", ["split", "mirror", "first"])
@pytest.mark.parametrize(("quant", "kv"), [("q4_0", "q8_0"), ("q8align", "fp16")])
def test_memory_is_what_the_plan_said(family, placement, quant, kv):
    choices = {**TWO_SHARDS, "placement": placement, "quant": quant, "kv": kv, "context": 300}
    with load_backend(tiny_model(family).path, **choices) as backend:
        taken, plan = Counter(), backend.plan
        for region in backend.regions():
            taken[region.kind, region.name, region.shard] += region.size
    for shard in range(2):
        for weight in plan.weights:
            assert taken["weights", weight.name, shard] == weight.shard_bytes[shard]
        assert taken["cache", "", shard] == plan.cache.shard_bytes[shard]
        assert taken["scratch", "", shard] == pytest.approx(plan.scratch_bytes[shard], rel=0.1)


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
@pytest.mark.parametrize(("kv", "bound"), [("fp16", 0.002), ("q8_0", 0.03)])
def test_narrow_caches_stay_close_across_tiles(family, kv, bound):
    model, tokens = tiny_model(family), tiny_tokens(270)
    expected = model.logits(tokens)
    errors = abs(run_logits(model.path, tokens, 250, kv=kv, context=300, **TWO_SHARDS) - expected)
    assert 0 < errors.mean() < bound * expected.std()


@pytest.mark.parametrize("kv", ["fp32", "fp16", "q8_0"])
def test_keys_and_values_beyond_fp16_do_not_overflow(kv):
    model, tokens = tiny_model("llama"), tiny_tokens(20)
    factors = {"q_proj": 2.0**-24, "k_proj": 2.0**24, "v_proj": 2.0**24, "o_proj": 2.0**-24}
    tensors = {
        name: tensor * factors.get(name.split(".")[-2], 1) for name, tensor in model.tensors.items()
    }
    scaled = run_logits(model.variant(tensors=tensors).path, tokens, 15, kv=kv)
    np.testing.assert_allclose(scaled, run_logits(model.path, tokens, 15, kv=kv), atol=1e-3)


@pytest.mark.parametrize(
    ("tensor", "value", "quant"),
    [
        ("model.layers.1.mlp.up_proj.weight", torch.nan, "q4_0"),
        ("model.layers.0.input_layernorm.weight", torch.inf, "q8_0"),
        ("model.layers.1.self_attn.o_proj.weight", 1e5, "fp16"),
    ],
)
def test_unusable_weights_stop_the_load_with_their_name(tensor, value, quant):
    model = tiny_model("llama")
    tensors = {**model.tensors, tensor: torch.full_like(model.tensors[tensor], value)}
    with pytest.raises(NumericError, match=tensor):
        load_backend(model.variant(tensors=tensors).path, quant=quant)


@pytest.mark.parametrize("quant", ["fp32", "q8align"])
def test_overflow_during_a_step_is_reported(quant):
    model = tiny_model("llama")
    tensors = {name: t * 1e30 if "mlp" in name else t for name, t in model.tensors.items()}
    with pytest.raises(NumericError, match="not finite"):
        run_logits(model.variant(tensors=tensors).path, [1, 2, 3], quant=quant)


def test_a_file_cut_short_during_the_load_is_named(tmp_path):
    folder = shutil.copytree(tiny_model("llama").path, tmp_path / "model")
    checkpoint = open_checkpoint(str(folder), Monitor())
    program = map_checkpoint(checkpoint).program
    os.truncate(folder / "model.safetensors", 9000)
    with pytest.raises(CheckpointError, match=r"model\.safetensors"):
        load_program(checkpoint, program)


def test_replanning_keeps_the_weights_and_equals_a_fresh_load():
    path, tokens = tiny_model("llama").path, tiny_tokens(20)
    changes = {"threads": 2, "batch": 7, "kv": "q8_0"}
    with (
        load_backend(path, threads=1) as backend,
        load_backend(path, **changes) as fresh,
        load_backend(path, quant="q4_0") as other,
    ):
        weights = [region for region in backend.regions() if region.kind == "weights"]
        assert not backend.replan(other.plan)
        assert backend.replan(fresh.plan)
        assert weights == [region for region in backend.regions() if region.kind == "weights"]
        assert backend.worker_affinities() == fresh.worker_affinities()
        logits = [SoloSequence(each).forward(tokens).logits for each in (backend, fresh)]
    np.testing.assert_array_equal(*logits)


def test_rows_read_back_in_pieces():
    with load_backend(tiny_model("llama").path, quant="q8_0", **TWO_SHARDS) as backend:
        whole = backend.read_blocks("head")
        np.testing.assert_array_equal(backend.read_blocks("head", 0, 32, 201), whole[32:201])
        with pytest.raises(ValueError, match="within the matrix"):
            backend.read_blocks("head", 0, 32, len(whole) + 1)


def test_sections_chain_to_the_whole_model():
    model, tokens = tiny_model("llama"), tiny_tokens(9)
    checkpoint = open_checkpoint(str(model.path), Monitor())
    program, inputs = map_checkpoint(checkpoint).program, tokens
    for layer in range(len(program.layers)):
        backend = load_program(checkpoint, program.section(layer, layer + 1), **TWO_SHARDS)
        output = SoloSequence(backend).forward(inputs, logits_at=range(9), hidden=True)
        inputs = output.hidden
    np.testing.assert_array_equal(output.logits, run_logits(model.path, tokens))


def test_observed_inputs_match_transformers():
    model, tokens, seen = tiny_model("llama"), tiny_tokens(30), []
    down = model.reference.model.layers[1].mlp.down_proj
    with down.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0])):
        model.logits(tokens)
    with load_backend(model.path, **TWO_SHARDS) as backend:
        backend.observe("layers.1.down")
        SoloSequence(backend).forward(tokens)
        rows = backend.take_observed("layers.1.down")
    np.testing.assert_allclose(rows, seen[0], atol=1e-3)


def test_a_cancel_stops_inside_a_batch_and_leaves_the_model_usable():
    class CancelInside(Monitor):
        def check(self):
            super().check()
            self.cancel()

    with load_backend(DEFAULT_MODEL, quant="q8_0", context=4096, batch=4096) as backend:
        sequence = SoloSequence(backend)
        before = sequence.forward([5, 6]).logits
        sequence.rollback(1)
        with pytest.raises(CancelledError):
            sequence.forward([7] * 4000, monitor=CancelInside())
        assert sequence.length == 1
        np.testing.assert_array_equal(sequence.forward([6]).logits, before)


@pytest.mark.parametrize("kv", ["fp16", "q8_0"])
def test_short_batches_deep_in_a_context_round_alike_on_many_threads(kv):
    # Twelve tokens are too few blocks of queries for these threads, so they share out tiles.
    path, tokens = tiny_model("llama").path, [token % 200 for token in range(300)]
    choices = {"context": 300, "kv": kv}
    np.testing.assert_array_equal(
        run_logits(path, tokens, nodes=(0, 0), threads=12, batch=12, **choices),
        run_logits(path, tokens, threads=1, **choices),
    )


def test_a_forked_child_loads_its_own_model_and_is_refused_the_inherited_one():
    script = """
import os, signal, sys, time, numadeck
load = lambda: numadeck.load(sys.argv[1], device="cpu", nodes="0,0", threads=2)
inherited = load()
expected = inherited.logits([1, 2, 3])
time.sleep(0.05)  # The workers fall asleep.
if os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
signal.alarm(60)
try:
    inherited.logits([1])
except numadeck.NumadeckError as error:
    print(error)
print((load().logits([1, 2, 3]) == expected).all())
inherited.close()
"""
    command = sys.executable, "-c", script, tiny_model("llama").path
    output = subprocess.check_output(command, text=True)
    assert "forked" in output
    assert output.endswith("True\n")


def test_the_caller_gets_its_affinity_back():
    before = os.sched_getaffinity(0)
    assert one_thread().affinities() == [[[min(before)]]]
    assert os.sched_getaffinity(0) == before


def test_an_adopted_thread_stays_pinned_through_steps_and_a_new_plan():
    path, before = tiny_model("llama").path, os.sched_getaffinity(0)
    with load_backend(path, threads=1) as backend, load_backend(path, threads=2) as other:
        with backend.adopt_thread():
            SoloSequence(backend).forward([1])
            assert os.sched_getaffinity(0) == {backend.plan.shards[0].cpus[0]}
            assert backend.replan(other.plan)
            assert os.sched_getaffinity(0) == {backend.plan.shards[0].cpus[0]}
        assert os.sched_getaffinity(0) == before


def test_an_absent_instruction_set_is_refused():
    with pytest.raises(DeviceError, match=ISAS[0]):
        load_backend(tiny_model("llama").path, isa="mmx")


@pytest.mark.parametrize("tokens", [[], [-1], [10**6], [1.5], [[1]], [1] * 129])
def test_bad_tokens_are_refused(tokens):
    with load_backend(tiny_model("llama").path) as backend, pytest.raises(PromptError):
        SoloSequence(backend).forward(tokens)


@pytest.mark.parametrize(
    "change",
    [
        {"spans": []},
        {"spans": [(2, -1, [[0]], -1, -1)]},
        {"spans": [(2, 127, [[0]], -1, -1)]},
        {"spans": [(3, 0, [[0]], -1, -1)]},
        {"stop": np.zeros(0, np.int32)},
        {"token_ids": np.array([0, 10**6], np.int32)},
        {"token_ids": np.array([0, -1], np.int32)},
        {"token_ids": None},
        {"rope_angles": []},
        {"rope_angles": [np.zeros(3, np.float32)]},
        {"logit_rows": np.array([2], np.int32)},
        {"logits": np.empty(3, np.float32)},
        {"hidden_outputs": np.empty(3, np.float32)},
    ],
    ids=str,
)
def test_the_module_itself_checks_a_step(change):
    with load_backend(tiny_model("llama").path) as backend:
        arguments = {
            "spans": [(2, 0, [[0]], -1, -1)],
            "token_ids": np.array([0, 1], np.int32),
            "hidden_inputs": None,
            "rope_angles": [backend.program.ropes[0].angles(0, 2, 2, 2)],
            "logit_rows": np.array([1], np.int32),
            "logits": np.empty(backend.program.vocabulary, np.float32),
            "hidden_outputs": None,
            "stop": np.zeros(1, np.int32),
            "check": None,
        }
        backend._loaded.decoder.step(**arguments)
        with pytest.raises(ValueError, match=r"match|outside|empty|needs"):
            backend._loaded.decoder.step(**arguments | change)


def test_the_module_itself_checks_a_load():
    matrix, other = LoneMatrix("q8_0", 32, 32), LoneMatrix("q8_0", 32, 32)
    for shape, complaint in [((48, 32), "too many"), ((32, 33), "match"), ((7, 32), "whole tile")]:
        with pytest.raises(ValueError, match=complaint):
            matrix.load(np.zeros(shape, np.float32))
    with pytest.raises(ValueError, match="no such matrix"):
        matrix.weights.read_blocks(other.matrix, 0)
    with pytest.raises(ValueError, match="too little memory"):
        matrix.weights.add_vector(np.zeros(4, np.float32))
    with pytest.raises(ValueError, match="needs a CPU"):
        _native.Pool([(0, [])])
