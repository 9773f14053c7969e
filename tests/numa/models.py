"""Checkpoints for the guest, sized so that every node gets pages of every kind."""

import json
from math import prod

import numpy as np
from safetensors.numpy import save_file

from numadeck.architectures.mapping import implied_tensors

# Three KV heads divide among neither two nodes nor four, and one is fewer than either.
_DENSE = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 192,
    "intermediate_size": 344,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "vocab_size": 1001,
    "max_position_embeddings": 512,
    "tie_word_embeddings": False,
}
_EXPERTS = _DENSE | {
    "architectures": ["MixtralForCausalLM"],
    "model_type": "mixtral",
    "intermediate_size": 136,
    "num_key_value_heads": 1,
    "num_local_experts": 6,
    "num_experts_per_tok": 2,
}
_OVERSIZED = _DENSE | {"intermediate_size": 4096, "num_hidden_layers": 48}  # 450 MiB in fp32.


def write_models(root):
    random = np.random.default_rng(0)
    for name, config in {"dense": _DENSE, "experts": _EXPERTS}.items():
        tensors = {
            tensor: random.normal(len(shape) == 1, shape[-1] ** -0.5, shape).astype(np.float16)
            for tensor, shape in implied_tensors(config).items()
        }
        save_file(tensors, _write_config(root / name, config))
    _write_sparse(_write_config(root / "oversized", _OVERSIZED), implied_tensors(_OVERSIZED))
    return root


def _write_config(folder, config):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    return folder / "model.safetensors"


def _write_sparse(path, shapes):
    """A valid file of zeros that takes no room on disk."""
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * prod(shape)
        header[name] = {"dtype": "F16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)
