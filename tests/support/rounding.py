"""How far rounding alone moves a tiny model's logits, as transformers computes them."""

import copy
import functools
from dataclasses import replace

import gguf
import numpy as np
import torch

from tests.support.tiny_models import tiny_model

# Normed heads of a dozen values, and indexers that choose, amplify any rounding. So these are held
# to a multiple of what rounding the weights does to their oracle, which leaves room for inputs.
AMPLIFYING = (
    "qwen3_next", "qwen3_5", "qwen3_5_moe", "minimax_m3", "glm5", "glm5_next", "qwen4_exp",
    "deepseek_v4",
)  # fmt: skip
_TYPES = {"fp16": "F16", "bf16": "BF16", "q8_0": "Q8_0", "q8align": "Q8_0", "q4_0": "Q4_0"}


def median_error(logits, expected):
    """Relative to the logits' spread. The median row's, since rounding may flip some experts."""
    return np.median((logits - expected).std(axis=1)) / expected.std()


def bound_for(name, quant, usual, tokens):
    if name not in AMPLIFYING or quant not in _TYPES:
        return usual
    return max(usual, 2 * _oracle_error(name, _TYPES[quant], tuple(tokens)))


@functools.cache
@torch.no_grad()
def _oracle_error(name, kind, tokens):
    model, kind = tiny_model(name), gguf.GGMLQuantizationType[kind]
    rounded = copy.deepcopy(model.reference)
    for key, weight in rounded.named_parameters():
        if weight.ndim > 1 and "conv" not in key:
            rows = weight.reshape(-1, weight.shape[-1]).numpy()
            padded = np.pad(rows, ((0, 0), (0, -rows.shape[1] % 32)))
            values = gguf.dequantize(gguf.quantize(padded, kind), kind)[:, : rows.shape[1]]
            weight.copy_(torch.from_numpy(values).reshape(weight.shape))
    return median_error(replace(model, reference=rounded).logits(tokens), model.logits(tokens))
