"""Tiny models with their experts in MXFP4, as gpt-oss and DeepSeek V4 are published."""

import copy
import re
from dataclasses import replace

import torch

from tests.support.tiny_models import tiny_model

_LEVELS = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_LEVELS = torch.cat((_LEVELS, -_LEVELS))


def _random_blocks(shape, generator):
    """For [..., outputs, inputs]: codes two to a byte, the scales' exponents, and the values."""
    codes = torch.randint(0, 16, shape, generator=generator)
    exponents = torch.randint(121, 124, (*shape[:-1], shape[-1] // 32), generator=generator)
    values = _LEVELS[codes] * torch.exp2(exponents - 127.0).repeat_interleave(32, -1)
    return (codes[..., ::2] | codes[..., 1::2] << 4).byte(), exponents.byte(), values


@torch.no_grad()
def gpt_oss_in_mxfp4(**changes):
    model = tiny_model("gpt_oss", hidden_size=96, intermediate_size=64, **changes)
    reference, tensors = copy.deepcopy(model.reference), model.tensors
    generator = torch.Generator().manual_seed(1)
    for name in [name for name in tensors if re.search(r"experts\.\w+_proj$", name)]:
        codes, exponents, values = _random_blocks(tensors.pop(name).mT.shape, generator)
        tensors[f"{name}_blocks"] = codes.unflatten(-1, (-1, 16))
        tensors[f"{name}_scales"] = exponents
        reference.get_parameter(name).copy_(values.mT)
    config = model.config | {"quantization_config": {"quant_method": "mxfp4"}}
    return replace(model.variant(config, tensors), reference=reference)


@torch.no_grad()
def deepseek_v4_in_mxfp4(with_fp8=True, **changes):
    """The shared experts' last matrices are in fp8, with a power of two for each block."""
    model = tiny_model("deepseek_v4", hidden_size=96, moe_intermediate_size=64, **changes)
    reference, generator = copy.deepcopy(model.reference), torch.Generator().manual_seed(1)
    tensors = {
        name.removeprefix("model.").replace("attn.norm.", "attn.kv_norm."): tensor
        for name, tensor in model.tensors.items()
    }
    renamed = {"embed_tokens.weight": "embed.weight"}
    renamed |= {f"hc_head.hc_{part}": f"hc_head_{part}" for part in ("fn", "base", "scale")}
    tensors = {renamed.get(name, name): tensor for name, tensor in tensors.items()}
    for name in list(tensors):
        stem = name.removesuffix(".weight")
        if found := re.fullmatch(r"layers\.(\d+)\.ffn\.experts\.(\d+)\.w(\d)", stem):
            layer, expert, part = map(int, found.groups())
            codes, exponents, values = _random_blocks(tensors[name].shape, generator)
            tensors[name] = codes.view(torch.int8)
            tensors[f"{stem}.scale"] = exponents.view(torch.float8_e8m0fnu)
            experts = reference.model.layers[layer].mlp.experts
            halves = experts.gate_up_proj[expert].chunk(2)
            {1: halves[0], 3: halves[1], 2: experts.down_proj[expert]}[part].copy_(values)
        elif with_fp8 and (found := re.fullmatch(r"layers\.(\d+)\.ffn\.shared_experts\.w2", stem)):
            tensors[name] = (tensors[name] * 4).to(torch.float8_e4m3fn)
            tensors[f"{stem}.scale"] = torch.full((1, 1), 0.25).to(torch.float8_e8m0fnu)
            shared = reference.model.layers[int(found[1])].mlp.shared_experts
            shared.down_proj.weight.copy_(tensors[name].float() / 4)
    quantization = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    config = model.config | {"quantization_config": quantization, "expert_dtype": "fp4"}
    return replace(model.variant(config, tensors), reference=reference)
