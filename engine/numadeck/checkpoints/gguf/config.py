"""The transformers config that a GGUF file's metadata stands for."""

import math
from collections.abc import Mapping
from typing import Any

from numadeck import limits
from numadeck.checkpoints.gguf.header import GgufTensor
from numadeck.checkpoints.gguf.metadata import Metadata
from numadeck.errors import CheckpointError, UnsupportedModelError

# Mistral and Mixtral files call themselves "llama".
_MODEL_TYPES = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen2moe": "qwen2_moe",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "granitemoe": "granitemoe",
}
_CLASSES = {
    "llama": "Llama",
    "mistral": "Mistral",
    "mixtral": "Mixtral",
    "qwen2": "Qwen2",
    "qwen2_moe": "Qwen2Moe",
    "qwen3": "Qwen3",
    "qwen3_moe": "Qwen3Moe",
    "granitemoe": "GraniteMoe",
}
GRANITE_SCALES = {
    "attention_multiplier": ".attention.scale",
    "embedding_multiplier": ".embedding_scale",
    "residual_multiplier": ".residual_scale",
    "logits_scaling": ".logit_scale",
}
YARN_OPTIONS = {
    "attention_factor": ".rope.scaling.yarn_attn_factor",
    "beta_fast": ".rope.scaling.yarn_beta_fast",
    "beta_slow": ".rope.scaling.yarn_beta_slow",
}


def build_config(metadata: Metadata, tensors: Mapping[str, GgufTensor]) -> dict[str, Any]:
    if metadata.get("general.type", str) == "adapter":
        raise UnsupportedModelError(
            f"{metadata.label} is a LoRA adapter, not a whole model.",
            "Merge it into its base model with llama-export-lora, and open the result.",
        )
    model_type = _model_type(metadata)
    if "token_embd.weight" not in tensors:
        raise CheckpointError(f"{metadata.label} lacks token_embd.weight.", limits.DAMAGED)
    width = metadata.require(".embedding_length", int)
    heads = metadata.require(".attention.head_count", int)
    head_size = metadata.get(".attention.key_length", int) or width // heads
    if metadata.get(".rope.dimension_count", int) not in {None, head_size}:
        raise UnsupportedModelError(
            f"{metadata.label} rotates only part of each head, which its family does not do.",
            "Use the model's safetensors release.",
        )
    head = "ForCausalLM" if not metadata.get(".pooling_type", int) else "Model"
    config: dict[str, Any] = {
        "architectures": [_CLASSES[model_type] + head],
        "model_type": model_type,
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "hidden_size": width,
        "intermediate_size": metadata.get(".feed_forward_length", int),
        "num_hidden_layers": metadata.require(".block_count", int),
        "num_attention_heads": heads,
        "num_key_value_heads": metadata.get(".attention.head_count_kv", int) or heads,
        "head_dim": head_size,
        "max_position_embeddings": metadata.require(".context_length", int),
        "rms_norm_eps": metadata.require(".attention.layer_norm_rms_epsilon", float),
        "hidden_act": metadata.get(".hidden_activation", str),
        "rope_parameters": _rope(metadata),
        "tie_word_embeddings": "output.weight" not in tensors,
        "bos_token_id": metadata.get("tokenizer.ggml.bos_token_id", int),
        "eos_token_id": metadata.get("tokenizer.ggml.eos_token_id", int),
    }
    if window := metadata.get(".attention.sliding_window", int):
        layer_types = ["sliding_attention"] * min(config["num_hidden_layers"], limits.SHARDS)
        config |= {"sliding_window": window, "use_sliding_window": True, "layer_types": layer_types}
    if "blk.0.attn_output.bias" in tensors:
        config["attention_bias"] = True
    if "blk.0.ffn_down.bias" in tensors:
        config["mlp_bias"] = True
    if model_type == "granitemoe":
        config |= {key: metadata.get(name, float) for key, name in GRANITE_SCALES.items()}
    if metadata.get(".expert_count", int):
        config |= _experts(metadata, model_type, tensors)
    return {key: value for key, value in config.items() if value is not None}


def renormalizes(architecture: str) -> bool:
    """Whether the chosen experts' weights sum to 1. No file says; a family's releases agree."""
    return architecture != "qwen2moe"


def _model_type(metadata: Metadata) -> str:
    if metadata.architecture not in _MODEL_TYPES:
        raise UnsupportedModelError(
            f"{metadata.label} is a GGUF of the {metadata.architecture:.80} architecture.",
            f"numadeck reads GGUF for {', '.join(_MODEL_TYPES)}; try the safetensors release.",
        )
    if metadata.architecture != "llama":
        return _MODEL_TYPES[metadata.architecture]
    if metadata.get(".expert_count", int):
        return "mixtral"
    return "mistral" if metadata.get(".attention.sliding_window", int) else "llama"


def _rope(metadata: Metadata) -> dict[str, Any]:
    factor = metadata.get(".rope.scaling.factor", float) or metadata.get(
        ".rope.scale_linear", float
    )
    kind = metadata.get(".rope.scaling.type", str) or ("linear" if factor else "none")
    rope: dict[str, Any] = {
        "rope_type": "default" if kind == "none" else kind,
        "rope_theta": metadata.get(".rope.freq_base", float) or 10_000.0,
        "factor": None if kind == "none" else factor,
    }
    if kind == "yarn":
        original = metadata.get(".rope.scaling.original_context_length", int)
        rope["original_max_position_embeddings"] = original
        rope |= {key: metadata.get(name, float) for key, name in YARN_OPTIONS.items()}
        if ratio := metadata.get(".rope.scaling.attn_factor", float):  # The one llama.cpp reads.
            rope["attention_factor"] = ratio * (1 + 0.1 * math.log(max(factor or 1, 1)))
    return {key: value for key, value in rope.items() if value is not None}


def _experts(
    metadata: Metadata, model_type: str, tensors: Mapping[str, GgufTensor]
) -> dict[str, Any]:
    count = metadata.require(".expert_count", int)
    used = {"num_experts_per_tok": metadata.require(".expert_used_count", int)}
    if not model_type.startswith("qwen"):
        return used | {"num_local_experts": count}

    def width(ending: str) -> int | None:
        """Taken from a down projection, since older files do not state it."""
        return next((tensors[name].shape[-1] for name in tensors if name.endswith(ending)), None)

    layers = [name.split(".")[1] for name in tensors if name.endswith(".ffn_down.weight")]
    return used | {
        "num_experts": count,
        "moe_intermediate_size": width(".ffn_down_exps.weight"),
        "shared_expert_intermediate_size": width(".ffn_down_shexp.weight"),
        "mlp_only_layers": sorted(int(layer) for layer in layers if layer.isdecimal()),
        "norm_topk_prob": renormalizes(metadata.architecture),
    }
