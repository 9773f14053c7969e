"""GGUF files made from transformers checkpoints, with the gguf package's names and writer."""

import json
import re

import gguf
import numpy as np
import tokenizers

from tests.checkpoints.samples import TEXTS

F32 = gguf.GGMLQuantizationType.F32
_ARCHITECTURES = {
    "mistral": "llama",
    "mixtral": "llama",
    "qwen2_moe": "qwen2moe",
    "qwen3_moe": "qwen3moe",
}


def write_gguf(
    path, config, tensors, *, kind=lambda name: F32, extra=None, fused=False, **writer_options
):
    """`kind` gives each matrix's type from its GGUF name; `extra` adds to the writer."""
    architecture = _ARCHITECTURES.get(config["model_type"], config["model_type"])
    writer = gguf.GGUFWriter(path, architecture, **writer_options)
    _add_config(writer, config)
    renamed = renamed_tensors(config, tensors)
    for name, values in (_fuse(renamed) if fused else renamed).items():
        chosen = kind(name) if values.ndim > 1 else F32
        writer.add_tensor(
            name, gguf.quantize(np.ascontiguousarray(values), chosen), raw_dtype=chosen
        )
    if extra:
        extra(writer)
    return _finish(writer, path)


def write_renamed(path, architecture, config, tensors, keys, format="mxfp4"):
    """Tensors of bytes are blocks of `format`, and `keys` follow the architecture's name."""
    writer = gguf.GGUFWriter(path, architecture)
    _add_config(writer, config)
    for key, value in keys.items():
        add = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32}
        add[type(value)](f"{architecture}.{key}", value)
    for name, values in tensors.items():
        kind = gguf.GGMLQuantizationType[format.upper()] if values.dtype == np.uint8 else None
        writer.add_tensor(name, np.ascontiguousarray(values), raw_dtype=kind)
    return _finish(writer, path)


def _finish(writer, path):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def small_gguf(path, **options):
    """One attention projection and an embedding: enough to open, not to run."""
    config = {"model_type": "llama", "hidden_size": 32, "num_hidden_layers": 1}
    config |= {"num_attention_heads": 2, "max_position_embeddings": 8, "rms_norm_eps": 1e-5}
    names = ("model.embed_tokens.weight", "model.layers.0.self_attn.q_proj.weight")
    path.parent.mkdir(parents=True, exist_ok=True)
    return write_gguf(path, config, {name: np.eye(32, dtype="f4") for name in names}, **options)


def add_byte_level(writer, pre="smollm", chat=True):
    """Returns the source tokenizer."""
    source = tokenizers.ByteLevelBPETokenizer()
    source.train_from_iterator(TEXTS * 3, 330, show_progress=False)
    source.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(
        [tokenizers.pre_tokenizers.Digits(individual_digits=True), source.pre_tokenizer]
    )
    source.add_special_tokens(["<s>", "<|im_end|>"])
    source.add_tokens(["<thé ink>"])
    size = source.get_vocab_size()
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list([*map(source.id_to_token, range(size)), "[PAD]"])
    writer.add_token_types([1] * (size - 3) + [3, 3, 4, 5])
    writer.add_token_merges(list(map(" ".join, json.loads(source.to_str())["model"]["merges"])))
    writer.add_bos_token_id(size - 3)
    writer.add_add_bos_token(True)
    if chat:
        writer.add_chat_template("{{ bos_token }}{{ messages[0].content }}<|im_end|>")
    writer.add_sampling_temp(0.7)
    return source


def _add_config(writer, config):
    rope = config.get("rope_parameters", {})
    for key, add in {
        "hidden_size": writer.add_embedding_length,
        "intermediate_size": writer.add_feed_forward_length,
        "num_hidden_layers": writer.add_block_count,
        "num_attention_heads": writer.add_head_count,
        "num_key_value_heads": writer.add_head_count_kv,
        "head_dim": writer.add_key_length,
        "max_position_embeddings": writer.add_context_length,
        "rms_norm_eps": writer.add_layer_norm_rms_eps,
        "sliding_window": writer.add_sliding_window,
        "num_experts": writer.add_expert_count,
        "num_local_experts": writer.add_expert_count,
        "num_experts_per_tok": writer.add_expert_used_count,
        "attention_multiplier": writer.add_attention_scale,
        "embedding_multiplier": writer.add_embedding_scale,
        "residual_multiplier": writer.add_residual_scale,
        "logits_scaling": writer.add_logit_scale,
        "rope_theta": writer.add_rope_freq_base,
        "beta_fast": writer.add_rope_scaling_yarn_beta_fast,
        "beta_slow": writer.add_rope_scaling_yarn_beta_slow,
        "original_max_position_embeddings": writer.add_rope_scaling_orig_ctx_len,
    }.items():
        if value := (config | rope).get(key):
            add(value)
    if rope.get("rope_type") in {"linear", "yarn"}:
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])


def renamed_tensors(config, tensors, architecture=None):
    architecture = architecture or _ARCHITECTURES.get(config["model_type"], config["model_type"])
    [known] = [key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture]
    names = gguf.get_tensor_name_map(known, config["num_hidden_layers"])
    renamed, experts = {}, {}
    for name, tensor in tensors.items():
        values = np.asarray(tensor)
        if found := re.fullmatch(r"(.*experts)\.(\d+)(\..*)", name):
            experts.setdefault(found[1] + found[3], {})[int(found[2])] = values
        elif "input_linear" in name:
            for part, half in zip(("gate", "up"), np.split(values, 2, axis=1), strict=True):
                renamed[f"blk.{name.split('.')[2]}.ffn_{part}_exps.weight"] = half
        else:
            if re.search("[qk]_proj", name) and architecture in ("llama", "granitemoe", "baichuan"):
                size = (
                    config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
                )
                pairs = np.arange(len(values)).reshape(-1, 2, size // 2).transpose(0, 2, 1)
                values = values[pairs.ravel()]
            values = values[0] if "shared_expert_gate" in name else values
            renamed[names.get_name(name, (".weight", ".bias"))] = values
    for name, stack in experts.items():
        renamed[names.get_name(name, (".weight",))] = np.stack([stack[n] for n in sorted(stack)])
    return renamed


def _fuse(tensors):
    for whole, parts, axis in (
        ("attn_qkv", ("attn_q", "attn_k", "attn_v"), 0),
        ("ffn_gate_up_exps", ("ffn_gate_exps", "ffn_up_exps"), 1),
    ):
        for name in [name for name in tensors if f".{parts[0]}." in name]:
            pieces = [tensors.pop(name.replace(parts[0], part)) for part in parts]
            tensors[name.replace(parts[0], whole)] = np.concatenate(pieces, axis)
    return tensors
