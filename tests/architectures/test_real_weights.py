"""Published checkpoints against transformers, in fp32."""

import gc

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

import numadeck
from numadeck.checkpoints.opening import open_checkpoint
from numadeck.monitor import Monitor
from numadeck.settings import DEFAULT_MODEL
from tests.support.running import TORCH, TWO_SHARDS, run_logits

PROMPT = "The harbour was quiet that morning, and the old fisherman said that"


def reference(name, kind=AutoModelForCausalLM):
    open_checkpoint(name, Monitor()).fetch(Monitor())
    model = kind.from_pretrained(name, dtype=torch.float32)
    return model, AutoTokenizer.from_pretrained(name)


@torch.no_grad()
def test_smollm_logits_in_prefill_and_decode():
    model, tokenizer = reference(DEFAULT_MODEL)
    tokens = tokenizer.encode(PROMPT)
    expected = model(torch.tensor([tokens])).logits[0].numpy()
    for executor in (TWO_SHARDS, TORCH):
        logits = run_logits(DEFAULT_MODEL, tokens, len(tokens) - 5, **executor)
        assert np.abs(logits - expected).max() < 2e-3


@pytest.mark.parametrize(
    "name",
    [
        "distilbert/distilgpt2",
        pytest.param("ibm-granite/granite-3.1-1b-a400m-instruct", marks=pytest.mark.slow),
    ],
)
def test_greedy_text(name):
    model, tokenizer = reference(name)
    prompt = tokenizer(PROMPT, return_tensors="pt")
    output = model.generate(**prompt, max_new_tokens=16, do_sample=False)
    expected = tokenizer.decode(output[0, prompt.input_ids.shape[1] :], skip_special_tokens=True)
    del model, output
    with numadeck.load(name, device="cpu", quant="fp32", context=64) as ours:
        pieces = ours.generate(PROMPT, max_tokens=16, temperature=0)
        assert "".join(piece.text for piece in pieces) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "HuggingFaceTB/SmolVLM-256M-Instruct",
        "ibm-granite/granite-3.3-2b-instruct",
        "HuggingFaceTB/SmolLM3-3B",
    ],
)
@torch.no_grad()
def test_a_chat_has_the_prompt_and_logits_of_transformers(name):
    sees = "VLM" in name
    model, tokenizer = reference(
        name, AutoModelForImageTextToText if sees else AutoModelForCausalLM
    )
    content = [{"type": "text", "text": PROMPT}] if sees else PROMPT
    tokens = tokenizer.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True, return_dict=False
    )
    expected = model(torch.tensor([tokens])).logits[0].numpy()
    del model
    gc.collect()
    text = open_checkpoint(name, Monitor()).load_text(Monitor())
    assert text.encode_chat([{"role": "user", "content": PROMPT}]) == tokens
    logits = run_logits(name, tokens, len(tokens) - 3, context=512, **TWO_SHARDS)
    assert np.abs(logits - expected).max() < 2e-3
