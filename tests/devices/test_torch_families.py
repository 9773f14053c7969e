import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose

from numadeck.backends.batch import Span
from numadeck.backends.solo import SoloSequence
from numadeck.backends.torch.experts import RouteExperts
from numadeck.errors import CancelledError, EngineError
from numadeck.settings import WeightLayout
from tests.devices.running import PROMPT, TOKENS, Recorder, load, logits_of, relative_error
from tests.support.tiny_cases import CASES, sampled
from tests.support.tiny_models import tiny_model

SWITCHES = WeightLayout.__struct_fields__
EVERY_LAYOUT = [WeightLayout(*on) for on in itertools.product((False, True), repeat=5)]
# The family's own, none, all, and each switch alone.
MAIN_LAYOUTS = [WeightLayout()] + [
    layout for layout in EVERY_LAYOUT if sum(getattr(layout, s) for s in SWITCHES) in (0, 1, 5)
]


@pytest.mark.parametrize(
    "layouts", [MAIN_LAYOUTS, pytest.param(EVERY_LAYOUT, marks=pytest.mark.slow)], ids=len
)
@pytest.mark.parametrize("case", sampled(CASES))
def test_logits_match_the_oracle_under_each_layout(case, layouts):
    model = tiny_model(case)
    expected = model.logits(TOKENS, PROMPT)
    for layout in layouts:
        logits = logits_of(load(model, layout=layout, batch=10))
        assert_allclose(logits, expected, atol=1e-3, rtol=0, err_msg=str(layout))


@pytest.mark.parametrize(("dtype", "bound"), [("fp16", 0.01), ("bf16", 0.05)])
@pytest.mark.parametrize("case", ["llama", "bloom", "gpt2", "gemma3", "qwen2_moe", "deepseek_v3"])
def test_half_dtypes_stay_close(case, dtype, bound):
    model = tiny_model(case)
    pairs = zip(logits_of(load(model, dtype=dtype)), model.logits(TOKENS, PROMPT), strict=True)
    # The median, as rounding may send a token to another expert.
    assert np.median([relative_error(*pair) for pair in pairs]) < bound


def test_router_logits_are_not_rounded_to_the_dtype(monkeypatch):
    seen, route = [], RouteExperts._route
    monkeypatch.setattr(RouteExperts, "_route", lambda *args: seen.append(args[1]) or route(*args))
    backend = load(tiny_model("deepseek_v3"), dtype="bf16")
    SoloSequence(backend).forward(TOKENS)
    assert (seen[0] != seen[0].bfloat16()).any()


@pytest.mark.parametrize("task", ["classify", "reward"])
def test_score_heads(task):
    model = tiny_model("llama", task=task)
    expected = np.atleast_2d(model.logits(TOKENS))
    logits = logits_of(load(model, task=task), prompt=len(TOKENS))
    assert_allclose(logits[-len(expected) :], expected, atol=1e-3)


def test_hidden_states_without_a_head():
    model = tiny_model("llama", task="embed")
    backend = load(model, task="embed")
    hidden = SoloSequence(backend).forward(TOKENS, hidden=True).hidden
    assert_allclose(hidden, model.hidden(TOKENS), atol=1e-3)


def test_sections_chain_into_the_whole_model():
    model, values = tiny_model("llama", num_hidden_layers=3), TOKENS
    for layer in range(3):
        backend = load(model, section=(layer, layer + 1))
        output = SoloSequence(backend).forward(values, hidden=True)
        values = output.hidden
    assert_allclose(output.logits[0], model.logits(TOKENS)[-1], atol=1e-3)


@pytest.mark.parametrize("kv", ["fp32", "fp16", "q8_0"])
@pytest.mark.parametrize("case", ["llama", "mistral", "deepseek_v3"])
def test_rollback_and_other_sequences_leave_no_trace(case, kv):
    model = tiny_model(case)
    backend = load(model, kv=kv, cache_tokens=256)
    sequence = SoloSequence(backend)
    sequence.forward(TOKENS[:10] + [5] * 30)
    backend.run([Span([9] * 20, 0, [[1]], [], 20, 20)])
    sequence.rollback(10)
    logits = sequence.forward(TOKENS[10:]).logits[0]
    bound = {"fp32": 1e-5, "fp16": 2e-3, "q8_0": 0.03}[kv]
    assert relative_error(logits, model.logits(TOKENS)[-1]) < bound


def test_the_fp16_cache_holds_values_beyond_its_range():
    model = tiny_model("llama")
    factors = {"v_proj": 1e6, "o_proj": 1e-6}
    tensors = {n: t * factors.get(n.split(".")[-2], 1) for n, t in model.tensors.items()}
    logits = logits_of(load(model.variant(tensors=tensors), kv="fp16"))
    assert relative_error(logits, model.logits(TOKENS)) < 2e-3


def test_only_chosen_experts_run(monkeypatch):
    from numadeck.backends.torch.operations import Perceptron

    model, calls, run = tiny_model("mixtral"), [], Perceptron.__call__
    backend = load(model)
    monkeypatch.setattr(Perceptron, "__call__", lambda *args: calls.append(1) or run(*args))
    SoloSequence(backend).forward([3])
    assert len(calls) == model.config["num_experts_per_tok"] * model.config["num_hidden_layers"]


@pytest.mark.parametrize("case", ["qwen2_moe", "deepseek_v3", "gpt2"])
def test_progress_names_each_weight_once_and_ends_full(case):
    monitor = Recorder()
    backend = load(tiny_model(case), monitor)
    assert sorted(monitor.loaded) == sorted(weight.name for weight in backend.plan.weights)
    done = [done for _, done, _ in monitor.progressed]
    assert done == sorted(done)
    assert done[-1] == sum(weight.shard_bytes[0] for weight in backend.plan.weights)


def test_cancel_stops_a_load_and_a_step_between_layers():
    class Impatient(Recorder):
        checks = 0

        def check(self):
            self.checks += 1
            if self.checks == 4:
                raise CancelledError

    model = tiny_model("llama")
    with pytest.raises(CancelledError):
        load(model, Impatient())
    backend = load(model)
    sequence = SoloSequence(backend)
    with pytest.raises(CancelledError):
        sequence.forward(TOKENS, monitor=Impatient())
    assert sequence.length == 0
    assert_allclose(sequence.forward(TOKENS).logits[0], model.logits(TOKENS)[-1], atol=1e-3)


def test_a_closed_backend_says_so():
    backend = load(tiny_model("llama"))
    sequence = SoloSequence(backend)
    backend.close()
    backend.close()
    with pytest.raises(EngineError, match="unloaded"):
        sequence.forward(TOKENS)
