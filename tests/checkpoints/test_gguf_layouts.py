"""One small case of each way in which GGUF rearranges a checkpoint, with the gguf package's names.

benchmarks/gguf_families.py does the same for every family with llama.cpp's own converter.
"""

import re

import gguf
import numpy as np
import pytest

from tests.checkpoints.gguf_files import renamed_tensors, write_renamed
from tests.support.mxfp4 import deepseek_v4_in_mxfp4, gpt_oss_in_mxfp4
from tests.support.rounding import bound_for, median_error
from tests.support.running import EXECUTORS, load_backend, run_logits
from tests.support.tiny_models import tiny_model, tiny_tokens

TOKENS = tiny_tokens(24)


def arrays(model):
    return {
        re.sub(r"^model\.language_model\.", "model.", name): values.numpy()
        for name, values in model.tensors.items()
        if ".visual." not in name
    }


def check(path, model, architecture, tensors, keys=(), config=None, packed=()):
    config = config or model.config.get("text_config", model.config)
    renamed = renamed_tensors(config, tensors, architecture) | dict(packed)
    write_renamed(path / "a.gguf", architecture, config, renamed, dict(keys))
    assert np.abs(run_logits(path / "a.gguf", TOKENS) - model.logits(TOKENS)).max() < 1e-3


def with_ones_added(tensors, but="none"):
    return {k: v + (k.endswith("norm.weight") and but not in k) for k, v in tensors.items()}


def test_value_heads_are_tiled_and_rates_exponentiated(tmp_path):
    model, keys, heads, width = tiny_model("qwen3_5"), 2 * 3 * 10, 6, 14
    tensors = with_ones_added(arrays(model), but="linear_attn")
    by_head = np.arange(heads).reshape(3, 2).T.ravel()
    by_value = (by_head[:, None] * width + np.arange(width)).ravel()
    after_keys = np.concatenate([np.arange(keys), keys + by_value])
    orders = {"qkv": after_keys, "conv1d": after_keys, "_z": by_value, "_a": by_head, "_b": by_head}
    for name in [name for name in tensors if "linear_attn" in name]:
        values, module = tensors.pop(name), name.removesuffix(".weight")
        if name.endswith("A_log"):
            values = -np.exp(values[by_head])
        elif name.endswith("dt_bias"):
            name, values = name.replace("dt_bias", "dt_proj.bias"), values[by_head]
        elif module.endswith("out_proj"):
            values = values[:, by_value]
        elif order := [order for end, order in orders.items() if module.endswith(end)]:
            values = values[order[0]].squeeze()
        tensors[name] = values
    sizes = {"conv_kernel": 4, "state_size": 10, "group_count": 3, "time_step_rank": heads}
    stated = {f"ssm.{key}": size for key, size in (sizes | {"inner_size": heads * width}).items()}
    check(tmp_path, model, "qwen35", tensors, stated | {"rope.dimension_count": 8})


def test_the_latents_expansion_is_split_and_its_keys_transposed(tmp_path):
    model = tiny_model("deepseek_v3-plain", rope_interleave=True)
    tensors = {k.replace("correction_bias", "correction.bias"): v for k, v in arrays(model).items()}
    for name in [name for name in tensors if "kv_b_proj" in name]:
        keys, values = np.split(tensors.pop(name).reshape(6, 10 + 14, 26), [10], axis=1)
        tensors[name.replace("kv_b", "k_b")] = keys.transpose(0, 2, 1)
        tensors[name.replace("kv_b", "v_b")] = values
    keys = {"kv_lora_rank": 26, "key_length_mla": 18, "value_length_mla": 14}
    keys = {f"attention.{key}": size for key, size in keys.items()} | {"rope.dimension_count": 8}
    keys |= {"expert_count": 12, "expert_weights_scale": 2.5}
    check(tmp_path, model, "deepseek2", tensors, keys)


def test_mxfp4_pairs_other_values_and_gate_rows_no_longer_alternate(tmp_path):
    model = gpt_oss_in_mxfp4(swiglu_limit=7.0)
    tensors = {k + ".weight" * k.endswith("sinks"): v for k, v in arrays(model).items()}
    packed = {}
    for at, layer in enumerate(model.reference.model.layers):
        own = {
            name: values.detach().numpy() for name, values in layer.mlp.experts.named_parameters()
        }
        parts = {"gate": ("gate_up", slice(0, None, 2)), "up": ("gate_up", slice(1, None, 2))}
        for part, (source, rows) in (parts | {"down": ("down", slice(None))}).items():
            values = np.ascontiguousarray(own[f"{source}_proj"].transpose(0, 2, 1)[:, rows])
            stem = f"blk.{at}.ffn_{part}_exps"
            packed[f"{stem}.weight"] = gguf.quantize(values, gguf.GGMLQuantizationType.MXFP4)
            packed[f"{stem}.bias"] = own[f"{source}_proj_bias"][:, rows]
    tensors = {name: values for name, values in tensors.items() if ".experts." not in name}
    check(tmp_path, model, "gpt-oss", tensors, {"rope.scaling.yarn_truncate": False}, packed=packed)


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("build", [gpt_oss_in_mxfp4, deepseek_v4_in_mxfp4])
def test_mxfp4_safetensors_run_as_they_are_stored(build, executor):
    model, choices = build(), EXECUTORS[executor]
    expected = model.logits(TOKENS)
    assert np.abs(run_logits(model.path, TOKENS, **choices) - expected).max() < 1e-3
    with load_backend(model.path, quant="auto", **choices) as backend:
        assert {each.format for each in backend.plan.weights if ".experts.up" in each.name} >= {
            "mxfp4"
        }
    kept = run_logits(model.path, TOKENS, quant="auto", **choices)
    assert median_error(kept, expected) < bound_for(
        model.config["model_type"], "q8_0", 0.05, TOKENS
    )


@pytest.mark.parametrize(
    ("case", "changes", "shares"),
    [("bloom", {}, (6, 1)), ("falcon-grouped", {"ffn_hidden_size": 288}, (2, 3))],
)
def test_heads_are_no_longer_grouped(tmp_path, case, changes, shares):
    model, (groups, queries) = tiny_model(case, **changes), shares
    tensors = arrays(model)
    for name in [name for name in tensors if "query_key_value" in name]:
        values = tensors[name]
        parts = np.split(values.reshape(groups, queries + 2, -1), [queries, queries + 1], axis=1)
        tensors[name] = np.concatenate([part.ravel() for part in parts]).reshape(values.shape)
    if case == "bloom":
        tensors = {name.removeprefix("transformer."): values for name, values in tensors.items()}
    config = {"hidden_size": 72, "intermediate_size": 288, "num_hidden_layers": 2}
    config |= {"num_attention_heads": 6, "num_key_value_heads": groups}
    config |= {"max_position_embeddings": 512}
    check(
        tmp_path,
        model,
        case.partition("-")[0],
        tensors,
        {"attention.layer_norm_epsilon": 1e-5},
        config,
    )


def test_a_packed_baichuan_is_divided_and_permuted(tmp_path):
    model = tiny_model("baichuan-alibi")
    tensors = arrays(model)
    for name in [name for name in tensors if "W_pack" in name]:
        for part, values in zip("qkv", np.split(tensors.pop(name), 3), strict=True):
            tensors[name.replace("W_pack", f"{part}_proj")] = values
    check(tmp_path, model, "baichuan", tensors, config=model.reference.config.to_dict())
