"""Random matrices in each pre-quantized layout, packed one value at a time."""

import numpy as np
import torch

AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)


def pack(values, bits):
    """Each row as one long little-endian number, cut into int32 words."""
    size = -(-values.shape[1] * bits // 32) * 4
    numbers = (sum(int(v) << bits * place for place, v in enumerate(row)) for row in values)
    data = b"".join(number.to_bytes(size, "little") for number in numbers)
    return np.frombuffer(data, np.int32).reshape(len(values), -1)


def _grid(shape, bits, group_size, symmetric, shuffled):
    """Codes, zeros, scales, each input's group, and the matrix that they stand for."""
    random = np.random.default_rng(shape)
    groups = np.arange(shape[1]) // (group_size if group_size > 0 else shape[1])
    groups = random.permutation(groups) if shuffled else groups
    codes = random.integers(0, 2**bits, shape)
    zeros = random.integers(0, 2**bits, (shape[0], groups.max() + 1))
    zeros = np.full_like(zeros, 2 ** (bits - 1)) if symmetric else zeros
    scales = (random.uniform(0.1, 0.3, zeros.shape) / 2**bits).astype(np.float16)
    values = (codes - zeros[:, groups]) * scales[:, groups].astype(np.float64)
    return codes, zeros, scales, groups.astype(np.int32), values


def awq(shape, group_size=32):
    codes, zeros, scales, _, values = _grid(shape, 4, group_size, False, False)
    order = np.arange(shape[0]).reshape(-1, 8)[:, AWQ_ORDER].ravel()
    tensors = {
        "qweight": pack(codes[order].T, 4),
        "qzeros": pack(zeros[order].T, 4),
        "scales": scales.T,
    }
    return (
        {"quant_method": "awq", "bits": 4, "group_size": group_size, "version": "GEMM"},
        tensors,
        values,
    )


def gptq(shape, bits=4, group_size=32, sym=False, desc_act=False, checkpoint_format="gptq"):
    codes, zeros, scales, groups, values = _grid(shape, bits, group_size, sym, desc_act)
    zeros = (zeros - (checkpoint_format == "gptq")) % 2**bits
    tensors = {"qweight": pack(codes, bits).T, "qzeros": pack(zeros.T, bits), "scales": scales.T}
    tensors |= {"g_idx": groups, "bias": np.zeros(shape[0], np.float16)}
    options = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": sym}
    return options | {"desc_act": desc_act, "checkpoint_format": checkpoint_format}, tensors, values


def _compressed(layout, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}


def packed(shape, bits=4, group_size=32, symmetric=True, actorder=False):
    codes, zeros, scales, groups, values = _grid(shape, bits, group_size, symmetric, actorder)
    tensors = {
        "weight_packed": pack(codes, bits),
        "weight_scale": scales,
        "weight_shape": np.array(shape),
    }
    if not symmetric:
        tensors["weight_zero_point"] = pack(zeros.T, bits).T
    if actorder:
        tensors["weight_g_idx"] = groups
    return _compressed("pack-quantized", num_bits=bits, group_size=group_size), tensors, values


def int8(shape, symmetric=True):
    codes, zeros, scales, _, values = _grid(shape, 8, -1, symmetric, False)
    tensors = {
        "weight": (codes - 128).astype(np.int8),
        "weight_scale": scales,
        "input_scale": np.ones(1),
    }
    if not symmetric:
        tensors["weight_zero_point"] = (zeros - 128).astype(np.int8)
    return _compressed("int-quantized", num_bits=8, group_size=None), tensors, values


def fp8(shape, block=None, compressed=False):
    random = np.random.default_rng(shape)
    weight = torch.tensor(random.normal(0, 50, shape)).to(torch.float8_e4m3fn)
    height, width = block or shape
    scales = random.uniform(1e-3, 3e-3, (-(-shape[0] // height), -(-shape[1] // width))).astype(
        "f4"
    )
    values = (
        weight.float().numpy()
        * np.kron(scales, np.ones((height, width), "f4"))[: shape[0], : shape[1]]
    )
    if compressed:
        options = _compressed("float-quantized", num_bits=8, type="float", block_structure=block)
        return options, {"weight": weight, "weight_scale": scales if block else scales[0]}, values
    scale = {"weight_scale_inv": scales} if block else {"weight_scale": scales[0, 0]}
    return {"quant_method": "fp8", "weight_block_size": block}, {"weight": weight, **scale}, values


def as_tensors(prefix, parts):
    return {
        f"{prefix}.{name}": part
        if torch.is_tensor(part)
        else torch.tensor(np.array(part, order="C"))
        for name, part in parts.items()
    }
