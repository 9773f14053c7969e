"""Random draft heads in their published layouts, and float64 references for their logits."""

import math

import torch
from torch.nn import functional

from tests.support.tiny_cases import VOCABULARY
from tests.support.tiny_models import new_folder, write_checkpoint

HIDDEN, HEADS, BLOCKS = 72, 3, 2
MEDUSA_LAYOUTS = ("original", "pickle", "legacy", "vllm", "vllm-shared", "vllm-truncated")
SPECULATOR_OPTIONS = {
    "plain": {},
    "wide": {"inner_dim": 90},
    "tied": {"inner_dim": 90, "tie_weights": True, "scale_input": True},
}


def _random(*shape):
    return torch.randn(shape) * (shape[-1] ** -0.5 if len(shape) > 1 else 0.3)


def medusa(layout, target_head):
    """The folder, and `(hidden, token) -> [(guess, logits)]`."""
    torch.manual_seed(1)
    is_vllm, has_bias = layout.startswith("vllm"), layout != "vllm"
    tokens = torch.randperm(VOCABULARY)[:50] if "truncated" in layout else torch.arange(VOCABULARY)
    outputs = [_random(len(tokens), HIDDEN) for _ in range(HEADS)]
    outputs = {"legacy": [target_head] * HEADS, "vllm-shared": outputs[:1] * HEADS}.get(
        layout, outputs
    )
    blocks = [
        [(_random(HIDDEN, HIDDEN), _random(HIDDEN) * has_bias) for _ in range(BLOCKS)]
        for _ in range(HEADS)
    ]
    tensors = {"token_map": tokens} if "truncated" in layout else {}
    for head in range(HEADS):
        for index, (weight, bias) in enumerate(blocks[head]):
            module = f"blocks.{head}.layers.{index}" if is_vllm else f"{head}.{index}.linear"
            tensors[f"{module}.weight"] = weight
            tensors |= {f"{module}.bias": bias} if has_bias else {}
        if layout == "vllm-shared":
            tensors["lm_head.weight"] = outputs[0]
        elif layout != "legacy":
            tensors[f"lm_heads.{head}.weight" if is_vllm else f"{head}.{BLOCKS}.weight"] = outputs[
                head
            ]

    config = {"medusa_num_heads": 2, "medusa_num_layers": BLOCKS}  # As published: too few heads.
    if is_vllm:
        config = {
            "architectures": ["MedusaModel"],
            "hidden_size": HIDDEN,
            "vocab_size": VOCABULARY,
            "num_heads": HEADS,
            "num_hidden_layers": BLOCKS,
            "medusa_fc_bias": has_bias,
            "original_lm_head": layout == "vllm-shared",
            "truncated_vocab_size": len(tokens),
        }
    prefix = {"original": "medusa_head.", "vllm": "medusa_heads."}.get(layout, "")
    folder = new_folder()
    if layout == "pickle":
        torch.save(tensors, folder / "medusa_lm_head.pt")
    else:
        write_checkpoint(folder, config, {prefix + name: value for name, value in tensors.items()})

    def reference(hidden, token):
        for own_blocks, output in zip(blocks, outputs, strict=True):
            state = torch.from_numpy(hidden).double()
            for weight, bias in own_blocks:
                state = state + functional.silu(weight.double() @ state + bias)
            logits = output.double() @ state
            yield int(tokens[logits.argmax()]), logits.numpy()

    return folder, reference


def speculator(inner_dim=0, tie_weights=False, scale_input=False):
    torch.manual_seed(2)
    width, tensors = inner_dim or HIDDEN, {}
    for index in range(1 if tie_weights else HEADS):
        tensors[f"emb.{index}.weight"] = _random(VOCABULARY, width)
        tensors[f"head.{index}.weight"] = _random(VOCABULARY, width)
        tensors[f"ln.{index}.weight"] = 1 + _random(width)
        tensors[f"ln.{index}.bias"] = _random(width)
    for index in range(2 if tie_weights else HEADS):
        tensors[f"proj.{index}.weight"] = _random(width, width if index else HIDDEN)
    config = {
        "architectures": ["MLPSpeculatorPreTrainedModel"],
        "emb_dim": HIDDEN,
        "inner_dim": inner_dim,
        "vocab_size": VOCABULARY,
        "n_predict": HEADS,
        "tie_weights": tie_weights,
        "scale_input": scale_input,
    }
    folder = new_folder()
    write_checkpoint(
        folder, config, {f"speculator.{name}": value for name, value in tensors.items()}
    )

    def reference(hidden, token):
        exact = {name: value.double() for name, value in tensors.items()}
        a = 0.5 ** (0.5 / HEADS)
        b = math.sqrt((1 - a * a) * width / 2)
        state = torch.from_numpy(hidden).double()
        if scale_input:
            state = functional.rms_norm(state, state.shape, eps=1e-6) / math.sqrt(2)
        for stage in range(HEADS):
            own, projection = (0, min(stage, 1)) if tie_weights else (stage, stage)
            state = exact[f"proj.{projection}.weight"] @ state
            state = state + b / a * exact[f"emb.{own}.weight"][token]
            state = functional.rms_norm(state, state.shape, exact[f"ln.{own}.weight"], 1e-6)
            state = functional.gelu(state + exact[f"ln.{own}.bias"])
            logits = exact[f"head.{own}.weight"] @ state
            token = int(logits.argmax())
            yield token, logits.numpy()

    return folder, reference
