"""GGUF files with random weights, for families whose real ones are too large to time here.

They have a real model's widths, with its layers and its vocabulary cut by the same share.
"""

from collections.abc import Callable
from functools import cache
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

Shapes = dict[str, tuple[int, ...]]
Keys = dict[str, int | float | list[int]]
_PERIOD = 31_253  # Blocks. A prime, so that rows differ.


def _experts(count: int, inner: int, width: int) -> Shapes:
    widening = {f"ffn_{part}_exps.weight": (count, inner, width) for part in ("gate", "up")}
    router = {"ffn_gate_inp.weight": (count, width)}
    return widening | router | {"ffn_down_exps.weight": (count, width, inner)}


def _delta_net() -> tuple[str, Keys, list[Shapes], Callable[[str], Type]]:
    """A fifth of Qwen3.5 35B-A3B, in q4_0."""
    keys: Keys = {"embedding_length": 2048, "vocab_size": 248_320 // 5}
    keys |= {"attention.head_count": 16, "attention.head_count_kv": 2}
    keys |= {"attention.key_length": 256, "attention.value_length": 256}
    keys |= {"rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0]}
    keys |= {"expert_count": 256, "expert_used_count": 8, "full_attention_interval": 4}
    keys |= {"expert_feed_forward_length": 512, "expert_shared_feed_forward_length": 512}
    keys |= {"ssm.conv_kernel": 4, "ssm.state_size": 128, "ssm.group_count": 16}
    keys |= {"ssm.time_step_rank": 32, "ssm.inner_size": 4096}
    attending: Shapes = {"attn_q": (8192, 2048), "attn_k": (512, 2048), "attn_v": (512, 2048)}
    attending |= {"attn_output": (2048, 4096), "attn_q_norm": (256,), "attn_k_norm": (256,)}
    recurring: Shapes = {"attn_qkv": (8192, 2048), "attn_gate": (4096, 2048), "ssm_norm": (128,)}
    recurring |= {"ssm_alpha": (32, 2048), "ssm_beta": (32, 2048), "ssm_out": (2048, 4096)}
    recurring |= {"ssm_conv1d": (8192, 4)}
    shared: Shapes = {"ffn_gate_shexp": (512, 2048), "ffn_up_shexp": (512, 2048)}
    shared |= {"ffn_down_shexp": (2048, 512), "ffn_gate_inp_shexp": (2048,)}
    layers = [
        {f"{name}.weight": size for name, size in (own | shared).items()}
        | _experts(256, 512, 2048)
        | ({"ssm_a": (32,), "ssm_dt.bias": (32,)} if own is recurring else {})
        for own in [recurring, recurring, recurring, attending] * 2
    ]
    return "qwen35moe", keys, layers, lambda name: Type.Q4_0 if "blk" in name else Type.Q8_0


def _gpt_oss() -> tuple[str, Keys, list[Shapes], Callable[[str], Type]]:
    """A quarter of gpt-oss-20b, in the types that it is published in."""
    keys: Keys = {"embedding_length": 2880, "vocab_size": 201_088 // 4, "feed_forward_length": 2880}
    keys |= {"attention.head_count": 64, "attention.head_count_kv": 8}
    keys |= {"attention.key_length": 64, "attention.value_length": 64}
    keys |= {"expert_count": 32, "expert_used_count": 4, "expert_feed_forward_length": 2880}
    keys |= {"attention.sliding_window": 128}
    layer: Shapes = {"attn_q.weight": (4096, 2880), "attn_output.weight": (2880, 4096)}
    layer |= {"attn_k.weight": (512, 2880), "attn_v.weight": (512, 2880)}
    layer |= _experts(32, 2880, 2880)
    layer |= {name.replace("weight", "bias"): size[:-1] for name, size in layer.items()}
    layer["attn_sinks.weight"] = (64,)
    return "gpt-oss", keys, [layer] * 6, lambda name: Type.MXFP4 if "exps" in name else Type.Q8_0


RANDOM_MODELS = {"delta-net": _delta_net, "gpt-oss": _gpt_oss}


@cache
def _blocks(kind: Type) -> NDArray[np.uint8]:
    values = np.random.default_rng(0).normal(0, 0.02, (_PERIOD, 32)).astype(np.float32)
    return gguf.quantize(values, kind)


def write_random(model: str, path: Path) -> None:
    architecture, keys, layers, type_of = RANDOM_MODELS[model]()
    width, words = keys["embedding_length"], keys["vocab_size"]
    assert isinstance(width, int)
    assert isinstance(words, int)
    tensors: Shapes = {"token_embd.weight": (words, width), "output.weight": (words, width)}
    tensors["output_norm.weight"] = (width,)
    norms = {"attn_norm.weight": (width,), "post_attention_norm.weight": (width,)}
    for at, layer in enumerate(layers):
        tensors |= {f"blk.{at}.{name}": size for name, size in (layer | norms).items()}

    writer, random = gguf.GGUFWriter(path, architecture), np.random.default_rng(1)
    keys |= {"block_count": len(layers), "context_length": 32_768, "rope.freq_base": 1e6}
    for key, value in (keys | {"attention.layer_norm_rms_epsilon": 1e-5}).items():
        add = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}
        add[type(value)](f"{architecture}.{key}", value)  # type: ignore[operator]
    writer.add_tokenizer_model("none")
    for name, size in tensors.items():
        if name.endswith("norm.weight"):
            writer.add_tensor(name, np.ones(size, np.float32))
        elif name.endswith("ssm_a"):
            writer.add_tensor(name, random.uniform(-1, -0.05, size).astype(np.float32))
        elif len(size) == 1 or name.endswith(("bias", "gate_inp.weight", "conv1d.weight")):
            spread = 0.5 if "conv1d" in name else 0.02
            writer.add_tensor(name, random.normal(0, spread, size).astype(np.float32))
        else:
            cycle = np.roll(_blocks(kind := type_of(name)), random.integers(_PERIOD), axis=0)
            data = np.resize(cycle, (*size[:-1], size[-1] // 32 * cycle.shape[1]))
            writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
