"""SmolLM2-135M: what quantization costs, and that splitting costs nothing."""

from functools import cache

import gguf
import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from numadeck.backends.solo import SoloSequence
from numadeck.bundled import resource
from numadeck.settings import DEFAULT_MODEL
from tests.native.matrices import ISAS, gguf_type
from tests.support.running import load_backend, run_logits


@cache
def prose():
    text = resource("texts", "evaluation.txt").read_text(encoding="utf-8")
    return AutoTokenizer.from_pretrained(DEFAULT_MODEL).encode(text)[:512]


@pytest.fixture(scope="module")
def oracle():
    """Logits by transformers: in fp32, and with q4_0 layers and a q8_0 head rounded by gguf."""
    model = AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)
    with torch.no_grad():
        exact = model(torch.tensor([prose()])).logits[0]
        for name, weight in model.named_parameters():
            if weight.ndim == 2:
                kind = gguf_type("q8_0" if "embed" in name else "q4_0")
                rounded = gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind)
                weight.copy_(torch.from_numpy(rounded))
        return exact, model(torch.tensor([prose()])).logits[0]


def mean_kl(exact, logits):
    p, q = exact.log_softmax(-1), torch.as_tensor(logits).log_softmax(-1)
    return float((p.exp() * (p - q)).sum(-1).mean())


@pytest.mark.parametrize(("quant", "kv"), [("q8_0", "fp16"), ("q8align", "fp16"), ("q8_0", "q8_0")])
def test_eight_bits_lose_almost_nothing(oracle, quant, kv):
    logits = run_logits(DEFAULT_MODEL, prose(), quant=quant, kv=kv, context=512)
    assert mean_kl(oracle[0], logits) <= 0.01


def test_four_bits_lose_no_more_than_their_rounding(oracle):
    exact, rounded = oracle
    logits = run_logits(DEFAULT_MODEL, prose(), quant="q4_0", context=512)
    assert mean_kl(exact, logits) <= 1.1 * mean_kl(exact, rounded)


LAST = 14  # Positions compared; they straddle the first cache tile's end.


def final_logits(chunk=135, **choices):
    tokens = prose()[:135]
    with load_backend(DEFAULT_MODEL, context=256, **choices) as backend:
        sequence, logits = SoloSequence(backend), []
        sequence.forward(tokens[::-1][:20])  # Stale entries must not matter.
        sequence.rollback(0)
        for start in range(0, len(tokens), chunk):
            piece = tokens[start : start + chunk]
            wanted = range(max(0, len(tokens) - LAST - start), len(piece))
            logits.append(sequence.forward(piece, logits_at=wanted).logits)
    return np.concatenate(logits).tobytes()


@pytest.mark.parametrize(
    ("quant", "kv", "isa"),
    [
        ("q4_0", "fp16", "auto"),
        ("q8align", "q8_0", "auto"),
        pytest.param("fp32", "fp32", "auto", marks=pytest.mark.slow),
        *[pytest.param("q8_0", "fp16", isa, marks=pytest.mark.slow) for isa in ISAS[:-1]],
    ],
)
def test_logits_are_bit_identical_however_the_work_is_divided(quant, kv, isa):
    model = {"quant": quant, "kv": kv, "isa": isa}
    expected = final_logits(nodes=(0,), threads=1, **model)
    for way in [
        {"nodes": (0,), "threads": 2},
        {"nodes": (0, 0), "placement": "split"},
        {"nodes": (0, 0), "placement": "mirror", "chunk": 37},
        {"nodes": (0, 0), "placement": "first", "chunk": 5},
        {"nodes": (0, 0), "chunk": 1},
        {"nodes": (0, 0, 0), "threads": 5, "batch": 50},
    ]:
        assert final_logits(**way, **model) == expected, way
