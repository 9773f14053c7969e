"""Whole models on the Triton kernels: on a GPU if there is one, else interpreted."""

import dataclasses
import os
from functools import partial

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from numpy.testing import assert_allclose

import numadeck
from numadeck.architectures.recurrent import Average
from numadeck.architectures.sparse import AttendSparse, Choose, Remember
from numadeck.backends.batch import Span, SpanError
from numadeck.backends.solo import SoloSequence
from numadeck.backends.torch import graphs, kernel_check, transfers, walk
from numadeck.backends.torch.kernels import (
    attention,
    indexing,
    memories,
    operations,
    pooling,
    recurrence,
    routing,
    sparse,
)
from numadeck.runtime.sampling import Sampler
from numadeck.settings.sampling import Sampling
from tests.devices.kernels import DEVICE, IS_INTERPRETED, kernels_on, unchecked  # noqa: F401
from tests.devices.running import (
    TOKENS,
    Recorder,
    interleaved_logits,
    load,
    logits_of,
    relative_error,
)
from tests.devices.test_torch_storage import RandomBlocks
from tests.drafting.test_replies import reply
from tests.support.tiny_cases import CASES
from tests.support.tiny_models import tiny_model, tiny_tokens

ON_KERNELS = {"on_kernels": True, "device": DEVICE, "dtype": "fp32"}
# The interpreter takes seconds for each. A GPU, or ALL_KERNEL_CASES=1, runs them all.
IS_THOROUGH = not IS_INTERPRETED or os.environ.get("ALL_KERNEL_CASES")
QUICK = ("qwen3", "qwen3_5_moe")
SLOW = (
    "falcon-alibi",
    "gemma4",
    "deepseek_v3",
    "gpt_oss",
    "nemotron_h",
    "glm5_next",
    "deepseek_v4",
)
FAMILIES = [
    pytest.param(name, marks=() if name in QUICK else pytest.mark.slow)
    for name in (CASES if IS_THOROUGH else QUICK + SLOW)
]
NARROW = {"num_hidden_layers": 1, "num_attention_heads": 3, "num_key_value_heads": 1}
_INDEXED = {"num_hidden_layers": 1, "layer_types": ["indexed_attention"]}
# One layer, which leaves out entries from the twelfth position on at the latest.
SPARSE = {
    "deepseek_v4": _INDEXED | {"layer_types": ["compressed_sparse_attention"], "index_topk": 2},
    "minimax_m3": _INDEXED | {"mlp_layer_types": ["dense"], "index_topk_blocks": 2},
    "qwen4_exp": _INDEXED | {"ple_layer_ids": [], "indexer_budget": 8},
}
SPARSE_KERNELS = "Triton sparse attention"


@pytest.mark.usefixtures("kernels_on")
@pytest.mark.parametrize("case", FAMILIES)
def test_families_match_their_oracles(case):
    model = tiny_model(case)
    backend = load(model, batch=9, **ON_KERNELS)
    assert_allclose(logits_of(backend, TOKENS[:11], 9), model.logits(TOKENS[:11], 9), atol=1e-3)
    assert "Triton products" in backend.fast_paths
    assert "CUDA graphs" in backend.fast_paths


@pytest.mark.slow
@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("case", SPARSE if IS_THOROUGH else ["minimax_m3", "qwen4_exp"])
def test_one_graph_serves_sparse_attention_before_and_after_it_must_choose(case, kernels_on):  # noqa: F811
    model, texts = tiny_model(case, **SPARSE[case]), [TOKENS[:14], tiny_tokens(1, seed=1)]
    backend = load(model, cache_tokens=256, **ON_KERNELS)
    for text, found in zip(texts, interleaved_logits(backend, texts, [1, 1]), strict=True):
        assert_allclose(found, model.logits(text), atol=1e-3)
    assert {SPARSE_KERNELS, "CUDA graphs"} <= set(backend.fast_paths)
    assert not IS_INTERPRETED or len(kernels_on) == 2  # Of two rows, and of one.


if IS_THOROUGH:

    @pytest.mark.slow
    @pytest.mark.usefixtures("kernels_on", "unchecked")
    @pytest.mark.parametrize("case", [*SPARSE, "glm5", "glm5_next"])
    def test_choices_and_pools_outlast_the_crossings_of_a_divided_model(case):
        model, texts = tiny_model(case), [tiny_tokens(27), tiny_tokens(6, seed=1)]
        backend = load(model, cache_tokens=256, cpu_experts="all", **ON_KERNELS)
        for text, found in zip(texts, interleaved_logits(backend, texts, [3, 1]), strict=True):
            assert_allclose(found, model.logits(text), atol=1e-3)
        assert {SPARSE_KERNELS, "CUDA graphs"} <= set(backend.fast_paths)


@pytest.mark.slow
@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize(
    ("case", "changes", "choices", "bound"),
    [
        ("llama", NARROW, {"kv": "fp32"}, 1e-5),
        ("llama", NARROW | {"head_dim": 136}, {"kv": "q8_0"}, 0.02),
        ("mistral", NARROW | {"sliding_window": 40}, {"kv": "fp16"}, 2e-3),
        ("llama", NARROW, {"dtype": "fp16"}, 0.01),
    ],
)
def test_attention_follows_each_sequences_pages(case, changes, choices, bound):
    model, texts = tiny_model(case, **changes), [tiny_tokens(133), tiny_tokens(70, seed=1)]
    backend = load(model, context=256, cache_tokens=384, batch=200, **ON_KERNELS | choices)
    with torch.inference_mode():
        for plane in backend.model.planes(0):
            plane.fill_(torch.nan if plane.is_floating_point() else 127)
    for text, found in zip(texts, interleaved_logits(backend, texts, [131, 67]), strict=True):
        assert relative_error(found, model.logits(text)) < bound
    with pytest.raises(SpanError, match="lacks pages"):
        backend.run([Span([1], 130, [[0, 99]], [0], 131, 131)])
    assert "Triton attention" in backend.fast_paths


@pytest.mark.slow
@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize(("case", "length"), [("bert", 7), ("gemma3-both-ways", 66)])
def test_an_encoder_attends_both_ways(case, length):
    model, tokens = tiny_model(case, task="embed"), tiny_tokens(length)
    backend = load(model, task="embed", context=length, **ON_KERNELS)
    found = SoloSequence(backend).forward(tokens, hidden=True, tokens=tokens).hidden
    assert_allclose(found, model.hidden(tokens), atol=1e-3)
    assert "Triton attention" in backend.fast_paths


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize(
    ("case", "choices", "legs"),
    [
        ("qwen3_5_moe", {}, 1),
        # The first device takes the hidden states from the host, and returns them in their place.
        ("llama", {"device_layers": 2, "rooms": (1 << 30, 1 << 30)}, 2),
        pytest.param("qwen2_moe", {"cpu_experts": "all"}, 5, marks=pytest.mark.slow),
    ],
)
def test_one_graph_for_each_batch_size_serves_every_depth(case, choices, legs, kernels_on):  # noqa: F811
    model = tiny_model(case, **{"num_hidden_layers": 3} if "rooms" in choices else {})
    texts = [TOKENS[:5], tiny_tokens(3, seed=1)]
    backend = load(model, cache_tokens=256, **ON_KERNELS | choices)
    for text, found in zip(texts, interleaved_logits(backend, texts, [1, 1]), strict=True):
        assert_allclose(found, model.logits(text), atol=1e-3)
    assert "CUDA graphs" in backend.fast_paths
    assert not IS_INTERPRETED or len(kernels_on) == 2 * legs
    held = [name for values in kernels_on for name in values if not name.startswith("@")]
    assert not IS_INTERPRETED or held == ["hidden"] * 2  # Only what the head reads.


@pytest.mark.slow
@pytest.mark.usefixtures("unchecked")
def test_streamed_experts_run_on_the_kernels():
    model = tiny_model("gpt_oss")
    backend = load(model, cpu_experts="all", batch=320, context=384, **ON_KERNELS)
    backend.streaming.least_rows = 2
    assert_allclose(logits_of(backend, TOKENS[:11], 10), model.logits(TOKENS[:11]), atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("is_shuffled", [False, True], ids=["in order", "act-order"])
def test_a_quantized_source_keeps_its_blocks_on_the_kernels_and_when_streamed(is_shuffled):
    checkpoint, tokens = RandomBlocks("mixtral", "q4_1", is_shuffled), TOKENS[:3]
    expected = logits_of(load(checkpoint, quant="fp32"), tokens, 2)
    whole = load(checkpoint, kv="fp32", batch=2, **ON_KERNELS)
    assert_allclose(logits_of(whole, tokens, 2), expected, atol=1e-4)
    assert "Triton experts" in whole.fast_paths
    choices = {"cpu_experts": "all", "batch": 320, "context": 384}
    streamed = load(checkpoint, kv="fp32", formats={"embedding": "fp32"}, **choices)
    streamed.streaming.least_rows = 2
    assert_allclose(logits_of(streamed, tokens, 3), expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.usefixtures("kernels_on", "unchecked")
@pytest.mark.parametrize("is_streamed", [False, True], ids=["replayed", "streamed"])
def test_act_order_experts_whose_gates_share_the_order_of_up(is_streamed):
    """As quantizers leave them. One expert happens to have the natural order."""
    checkpoint = RandomBlocks("mixtral", "q4_1", True, **NARROW)
    prompt = 2 if is_streamed else 9  # From nine on, tokens are grouped by expert.
    tokens = TOKENS[: prompt + 1]
    for name, order in checkpoint.orders.items():
        checkpoint.orders[name] = checkpoint.orders.get(name.replace(".w3.", ".w1."), order)
        if ".experts.1." in name:
            checkpoint.orders[name] = np.arange(len(order), dtype=np.int32)
    expected = logits_of(load(checkpoint, quant="fp32"), tokens, prompt)
    natural = {name for name in checkpoint.orders if ".experts.1." in name}
    checkpoint.input_order = lambda name: None if name in natural else checkpoint.orders.get(name)
    choices = {"cpu_experts": "all", "batch": 320, "context": 384} if is_streamed else {}
    backend = load(checkpoint, kv="fp32", formats={"embedding": "fp32"}, **ON_KERNELS | choices)
    if is_streamed:
        backend.streaming.least_rows = 1
    else:
        [experts] = [
            each.fused for each in backend.model.loaded if each.op in backend.program.routings
        ]
        assert experts.variant == (True, True)  # Gates and `up` are one stack.
    sequence = SoloSequence(backend)
    found = [sequence.forward(own).logits[0] for own in (tokens[:prompt], tokens[prompt:])]
    assert_allclose(found, expected[-2:], atol=1e-4)
    assert "CUDA graphs" in backend.fast_paths


@pytest.mark.parametrize(
    ("case", "owner", "function", "name", "fault"),
    [
        ("llama", attention, "attend", "Triton attention", "disagree"),
        ("llama", operations, "multiply", "Triton products", "failed (ptxas"),
        pytest.param(
            "mixtral", routing, "join", "Triton experts", "disagree", marks=pytest.mark.slow
        ),
        pytest.param(
            "qwen3_5_moe",
            recurrence,
            "recur",
            "Triton recurrences",
            "disagree",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_faulty_kernel_is_dropped_at_load(case, owner, function, name, fault, monkeypatch):
    model, monitor, sound = tiny_model(case), Recorder(), getattr(owner, function)

    def faulty(*arguments):
        if fault != "disagree":
            raise OSError("ptxas is missing")
        return sound(*arguments).roll(1, 1)

    monkeypatch.setattr(owner, function, faulty)
    backend = load(model, monitor, batch=2, **ON_KERNELS)
    assert [f"{name} {fault}" in each for each in monitor.warnings] == [True]
    assert name not in backend.fast_paths
    assert "Triton norms" in backend.fast_paths
    assert_allclose(logits_of(backend, TOKENS[:3], 2), model.logits(TOKENS[:3]), atol=1e-3)


def _first_entries(op, queries, weights, memory, rows):
    """Right until there is more to choose from than a list holds."""
    items = torch.arange(op.count, device=DEVICE)
    return items.where(items < (rows[:, :1] + 1) // memory.form.stride, -1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "owner", "function", "faulty"),
    [
        (Average, pooling, "average", lambda sound, *each: sound(*each).roll(1, 1)),
        (Remember, memories, "remember", lambda sound, *each: sound(*each[:-1], None)),
        (Choose, indexing, "choose", lambda sound, *each: _first_entries(*each)),
        (
            AttendSparse,
            sparse,
            "attend",
            lambda sound, op, *each: sound(dataclasses.replace(op, scale=1.0), *each),
        ),
    ],
    ids=lambda each: getattr(each, "__name__", "").rpartition(".")[2],
)
def test_a_faulty_sparse_kernel_is_dropped_at_load(kind, owner, function, faulty, monkeypatch):
    changes = SPARSE["deepseek_v4"] | {"index_topk": 12}
    model, monitor = tiny_model("deepseek_v4", **changes), Recorder()
    monkeypatch.setattr(kernel_check, "TRIAL_ROWS", ())
    backend = load(model, batch=2, context=128, **ON_KERNELS)
    monkeypatch.setattr(kernel_check, "TRIAL_ROWS", (2,))
    operations = [each for each in backend.model.loaded if isinstance(each.op, kind)]
    with torch.inference_mode():
        kernel_check.drop_faulty_kernels(backend.model, backend.plan, operations, monitor)
        assert not monitor.warnings
        monkeypatch.setattr(owner, function, partial(faulty, getattr(owner, function)))
        kernel_check.drop_faulty_kernels(backend.model, backend.plan, operations, monitor)
    assert [f"{SPARSE_KERNELS} disagree" in each for each in monitor.warnings] == [True]
    assert SPARSE_KERNELS not in backend.fast_paths


@pytest.mark.slow
@pytest.mark.usefixtures("kernels_on", "unchecked")
def test_plain_sparse_attention_carries_on_where_its_kernels_left_off():
    model, tokens = tiny_model("deepseek_v4", **SPARSE["deepseek_v4"]), TOKENS[:12]
    backend = load(model, **ON_KERNELS)
    sequence = SoloSequence(backend)
    sequence.forward(tokens[:6])
    backend.model.drop(backend.model.kernels)
    found = sequence.forward(tokens[6:], logits_at=range(6)).logits
    assert_allclose(found, model.logits(tokens)[6:], atol=1e-3)


@pytest.mark.usefixtures("kernels_on", "unchecked")
@pytest.mark.parametrize("choices", [{}, {"device_layers": 1}])
def test_graphs_and_then_kernels_that_fail_later_are_given_up(choices, monkeypatch):
    def fail(*_):
        raise RuntimeError("operation not permitted when stream is capturing")

    model, monitor = tiny_model("llama"), Recorder()
    backend = load(model, **ON_KERNELS | choices)
    sequence, expected = SoloSequence(backend), model.logits(TOKENS[:2])
    for at, (owner, name) in enumerate(((graphs.Recorder, "record"), (attention, "attend"))):
        monkeypatch.setattr(owner, name, fail)
        found = sequence.forward([TOKENS[at]], monitor=monitor).logits[0]
        assert_allclose(found, expected[at], atol=1e-3)
    assert [each.split(" failed")[0] for each in monitor.warnings] == [
        "CUDA graphs",
        "A Triton kernel",
    ]
    assert not any("Triton" in name or "graphs" in name for name in backend.fast_paths)


@pytest.mark.parametrize(
    "options",
    [{"temperature": 0}, {"top_k": 40, "top_p": 0.9}, {"top_k": 5, "min_p": 0.2}, {"top_k": 200}],
)
def test_a_shortlist_gives_the_tokens_of_the_whole_row(options):
    sampling, random = (
        replace(Sampling(), seed=3, **{"temperature": 1.3} | options),
        np.random.default_rng(0),
    )
    whole, short = (Sampler(sampling, [], suppressed=[5, 9]) for _ in range(2))
    for _ in range(200):
        logits = torch.from_numpy(random.standard_normal(5000, np.float32)).bfloat16().float()
        logits[5] = 9
        tokens = logits.topk(short.shortlist).indices.sort().values
        assert short.sample_among(tokens.numpy(), logits[tokens].numpy()) == whole.sample(
            logits.numpy()
        )


@pytest.mark.usefixtures("kernels_on", "unchecked")
def test_only_a_shortlist_comes_to_the_host_unless_a_reply_needs_more(monkeypatch):
    path, widths = tiny_model("llama", tokenizer=True, **NARROW).path, []
    monkeypatch.setattr(
        walk, "to_host", lambda *each: widths.append(each[-1].shape[1]) or transfers.to_host(*each)
    )
    asked = [{"temperature": 0}, {"top_k": 4, "seed": 1}, {"temperature": 0, "logprobs": 1}]
    with numadeck.load(path, device="cpu", quant="fp32", threads=1) as native:
        expected = [reply(native, "one", max_tokens=3, **each)[0] for each in asked]
    with numadeck.load(path, device=DEVICE, backend="torch", dtype="fp32", threads=1) as model:
        for options, tokens, width in zip(asked, expected, (17, 20, 267), strict=True):
            widths.clear()
            assert reply(model, "one", max_tokens=3, **options)[0] == tokens
            assert set(widths) == {width}
