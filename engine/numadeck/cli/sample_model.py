"""A model small enough to build on the spot, whose reply is known. It needs no download."""

import json
import tempfile
from itertools import pairwise
from pathlib import Path

import numpy as np

import numadeck
from numadeck.architectures.mapping import implied_tensors
from numadeck.arrays import Floats
from numadeck.errors import InstallationError

_QUESTION, _REPLY = "Hi?", "works"
_TOKENS = [*dict.fromkeys(_QUESTION + _REPLY), "<reply>", "<end>"]
_WIDTH = 32
_CONFIG = {
    "model_type": "llama",
    "vocab_size": len(_TOKENS),
    "hidden_size": _WIDTH,
    "intermediate_size": _WIDTH,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "max_position_embeddings": 32,
    "eos_token_id": len(_TOKENS) - 1,
}


def chat_with_sample(backend: str) -> None:
    """Takes the way of any model: files, template, tokenizer, quantized weights and sampler."""
    with tempfile.TemporaryDirectory(prefix="numadeck-doctor-") as folder:
        _write_model(Path(folder))
        with numadeck.load(folder, device="cpu", backend=backend, quant="q8_0", threads=1) as model:
            pieces = model.chat([{"role": "user", "content": _QUESTION}], temperature=0)
            reply = "".join(piece.text for piece in pieces)
    if reply != _REPLY:
        raise InstallationError(
            f"On the {backend} backend, a built-in model says {reply!r} instead of {_REPLY!r}.",
            "Install numadeck again. If that does not help, report it with this output.",
        )


def _write_model(folder: Path) -> None:
    ids = {token: place for place, token in enumerate(_TOKENS)}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    marks = [{"id": ids[mark], "content": mark, "special": True, **flags} for mark in _TOKENS[-2:]]
    files = {
        "config.json": _CONFIG,
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": marks,
            "model": {"type": "BPE", "vocab": ids, "merges": []},
            "decoder": {"type": "Fuse"},
        },
        "tokenizer_config.json": {"chat_template": "{{ messages[0].content }}<reply>"},
    }
    for name, values in files.items():
        (folder / name).write_text(json.dumps(values))
    _write_tensors(folder / "model.safetensors", _tensors(ids))


def _tensors(ids: dict[str, int]) -> dict[str, Floats]:
    """A token's embedding passes the layer nearly unchanged, and the head names its successor."""
    noise = np.random.default_rng(0)
    tensors = {
        name: np.ones(shape) if len(shape) == 1 else noise.normal(0, 0.01, shape)
        for name, shape in implied_tensors(_CONFIG).items()
    }
    tensors["model.embed_tokens.weight"] += np.eye(len(ids), _WIDTH)
    for token, successor in pairwise(["<reply>", *_REPLY, "<end>"]):
        tensors["lm_head.weight"][ids[successor], ids[token]] = 1
    return {name: values.astype(np.float32) for name, values in tensors.items()}


def _write_tensors(path: Path, tensors: dict[str, Floats]) -> None:
    header, data = {}, b""
    for name, values in tensors.items():
        offsets = len(data), len(data) + values.nbytes
        header[name] = {"dtype": "F32", "shape": values.shape, "data_offsets": offsets}
        data += values.tobytes()
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
