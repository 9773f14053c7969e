"""Tiny models with an MTP layer, stored as their families publish it.

The layer is a copy of some of the model's own, so transformers can run it.
"""

import copy
import functools
import json
import re
from typing import NamedTuple

import torch
from transformers.modeling_layers import MtpLayer, MtpLayerHC

from tests.support.tiny_models import tiny_model


class Layout(NamedTuple):
    copied: tuple[int, ...]
    stem: str  # Of the copies, by their {place} or the model's {count} of layers.
    parts: dict[str, str]  # The oracle's modules, with their stored names.
    changes: dict = {}  # noqa: RUF012


def _under(stem, *names, parts=("eh_proj", "enorm", "hnorm", "post_norm")):
    return {part: stem + name for part, name in zip(parts, names, strict=True)}


_AFTER, _APART = "model.layers.{count}.", "mtp.layers.{place}."
_TRAILING = _under(_AFTER, "eh_proj", "enorm", "hnorm", "shared_head.norm")
_QWEN_NORMS = ("pre_fc_norm_embedding", "pre_fc_norm_hidden")
_STREAMS = ("enorm", "hnorm", "e_proj", "h_proj")
PREDICTING = {
    "deepseek_v3": Layout((1,), _AFTER, _TRAILING),
    "glm4_moe": Layout((1,), _AFTER, _TRAILING),
    "qwen3_next": Layout((1,), _APART, _under("mtp.", "fc", *_QWEN_NORMS, "norm")),
    "qwen3_5_moe": Layout((1,), _APART, _under("mtp.", "fc", *_QWEN_NORMS, "norm")),
    "nemotron_h": Layout(
        (2, 3),
        _APART,
        _under("mtp.layers.", "0.eh_proj", "0.enorm", "0.hnorm", "1.final_layernorm"),
        {"hybrid_override_pattern": "ME*E"},
    ),
    "qwen4_exp": Layout(
        (1,), _APART, _under("mtp.", *_QWEN_NORMS, "fc_embedding", "fc_hidden", parts=_STREAMS)
    ),
    "deepseek_v4": Layout(
        (0,), "mtp.0.", _under("mtp.0.", *_STREAMS, parts=_STREAMS), {"num_hash_layers": 0}
    ),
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


class _DeepseekV4Layer(torch.nn.Module):
    """transformers has none, so this follows llama.cpp's description."""

    def __init__(self, decoder, block):
        super().__init__()
        width, self.rest = decoder.config.hidden_size, (block, decoder.hc_head, decoder.norm)
        self.enorm, self.hnorm = copy.deepcopy(decoder.norm), copy.deepcopy(decoder.norm)
        self.e_proj, self.h_proj = (torch.nn.Linear(width, width, bias=False) for _ in "eh")

    def forward(self, embedded, streams, *ignored):
        streams = self.h_proj(self.hnorm(streams)) + self.e_proj(self.enorm(embedded))[:, :, None]
        return torch.nn.Sequential(*self.rest)(streams)


def _oracle(decoder, block):
    """The layer, and the module whose input it reads if that is not the final state."""
    if hasattr(decoder, "hc_head"):
        return _DeepseekV4Layer(decoder, block), decoder.hc_head
    config = copy.copy(decoder.config)
    if mixer := getattr(decoder, "hyper_connection_mixer", None):
        layer = MtpLayerHC(config, lambda *_: block, type(mixer.hc_norm), lambda *_, **__: mixer, 0)
        return layer, mixer
    norm = getattr(decoder, "norm", None) or decoder.norm_f
    config.rms_norm_eps = getattr(norm, "eps", None) or norm.variance_epsilon
    return MtpLayer(config, lambda *_: block, type(norm), 0), None


@functools.cache
@torch.no_grad()
def with_prediction(name, changes="{}"):
    """The model, and a function for the logits of each token after the next."""
    layout = PREDICTING[name]
    model = tiny_model(name, tokenizer=True, **json.loads(changes) | layout.changes)
    reference, tensors, config = copy.deepcopy(model.reference), model.tensors, model.config
    decoder, generator = reference.get_decoder(), torch.Generator()
    count = len(decoder.layers)
    for key, values in model.tensors.items():
        found = re.search(r"\.layers\.(\d+)\.(.*)", key)
        if found and int(found[1]) in layout.copied and ".ple." not in key:
            place = layout.copied.index(int(found[1]))
            tensors[layout.stem.format(place=place, count=count) + found[2]] = values
        elif found := re.search(r"hyper_connection_mixer\..*", key):
            tensors[f"mtp.{found[0]}"] = values
        elif hasattr(decoder, "hc_head") and re.match(r"model\.(hc_head|norm)", key):
            tensors[key.replace("model.", "mtp.0.")] = values
    layer, mixer = _oracle(decoder, _Block([decoder.layers[at] for at in layout.copied]))
    for part, stored in layout.parts.items():
        weight = getattr(layer, part).weight
        weight.copy_(torch.randn(weight.shape, generator=generator) * 0.1 + (weight.ndim == 1))
        tensors[f"{stored.format(count=count)}.weight"] = weight.data
    config.get("text_config", config).update(num_nextn_predict_layers=1, mtp_num_hidden_layers=1)
    streams = []
    if mixer:
        mixer.register_forward_pre_hook(lambda module, inputs: streams.append(inputs[0]))

    @torch.no_grad()
    def logits(tokens):
        ids = torch.tensor([tokens])
        states = decoder(ids[:, :-1], use_cache=False).last_hidden_state
        embedded = decoder.get_input_embeddings()(ids[:, 1:])
        result = layer(embedded, streams[-1] if mixer else states, None, None, None, None)
        return reference.lm_head(result)[0].numpy()

    return model.variant(config, tensors), logits
