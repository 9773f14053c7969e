"""Tiny models with an MTP layer, stored as their families publish it."""

import copy
import functools
import json
import re

import torch
from transformers.modeling_layers import MtpLayer

from tests.support.tiny_models import tiny_model

_PARTS = ("eh_proj", "enorm", "hnorm", "post_norm")
_TRAILING = [f"model.layers.{{}}.{part}" for part in (*_PARTS[:3], "shared_head.norm")]
_QWEN = ["mtp.fc", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"]
_NEMOTRON = [*(f"mtp.layers.0.{part}" for part in _PARTS[:3]), "mtp.layers.1.final_layernorm"]
PREDICTING = {
    "deepseek_v3": _TRAILING,
    "glm4_moe": _TRAILING,
    "qwen3_next": _QWEN,
    "qwen3_5_moe": _QWEN,
    "nemotron_h": _NEMOTRON,
}


class _Block(torch.nn.ModuleList):
    """Layers of the model itself, called as the model last called them."""

    def __init__(self, layers):
        super().__init__(layers)
        self.calls = {}
        for layer in layers:
            layer.register_forward_pre_hook(self._note, with_kwargs=True)

    def _note(self, layer, arguments, keywords):
        self.calls[layer] = arguments[1:], keywords

    def forward(self, states, **ignored):
        for layer in self:
            states = layer(states, *self.calls[layer][0], **self.calls[layer][1])
        return states


@functools.cache
@torch.no_grad()
def with_prediction(name, changes="{}"):
    """The model, and a function for the logits of each token after the next."""
    changes = json.loads(changes)
    if name == "nemotron_h":
        changes["hybrid_override_pattern"] = "ME*E"
    model = tiny_model(name, tokenizer=True, **changes)
    reference, tensors, config = copy.deepcopy(model.reference), model.tensors, model.config
    decoder, names = reference.get_decoder(), PREDICTING[name]
    count = len(decoder.layers)
    attending = max(
        at for at, layer in enumerate(decoder.layers) if hasattr(layer, "self_attn") or at < 1
    )
    copied = [2, 3] if names is _NEMOTRON else [attending]
    for key, values in model.tensors.items():
        if (found := re.search(r"(?<!visual)\.layers\.(\d+)\.(.*)", key)) and int(
            found[1]
        ) in copied:
            place = copied.index(int(found[1]))
            stem = f"model.layers.{count}" if names is _TRAILING else f"mtp.layers.{place}"
            tensors[f"{stem}.{found[2]}"] = values

    settings = copy.copy(decoder.config)
    norm = getattr(decoder, "norm", None) or decoder.norm_f
    settings.rms_norm_eps = getattr(norm, "eps", None) or norm.variance_epsilon
    block = _Block([decoder.layers[at] for at in copied])
    layer, generator = MtpLayer(settings, lambda *_: block, type(norm), 0), torch.Generator()
    for part, stored in zip(_PARTS, names, strict=True):
        weight = getattr(layer, part).weight
        weight.copy_(torch.randn(weight.shape, generator=generator) * 0.1 + (weight.ndim == 1))
        tensors[f"{stored.format(count)}.weight"] = weight.data
    config.get("text_config", config).update(num_nextn_predict_layers=1, mtp_num_hidden_layers=1)

    @torch.no_grad()
    def logits(tokens):
        ids = torch.tensor([tokens])
        states = decoder(ids[:, :-1], use_cache=False).last_hidden_state
        embedded = decoder.get_input_embeddings()(ids[:, 1:])
        return reference.lm_head(layer(embedded, states, None, None, None, None))[0].numpy()

    return model.variant(config, tensors), logits
