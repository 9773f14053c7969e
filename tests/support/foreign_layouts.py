"""Families that transformers lacks: a relative's weights, stored the way the family stores them.

Each function takes the relative and returns the family's config, its tensors, and an oracle
`(tokens, prompt_length) -> logits`, or None where the relative computes the same as it is.
"""

import copy
import math

import torch
from transformers import Qwen2ForCausalLM
from transformers.models.bloom.modeling_bloom import build_alibi_tensor


def _take_qkv(state, layer, suffix="weight", groups=1):
    parts = [state.pop(f"model.layers.{layer}.self_attn.{part}_proj.{suffix}") for part in "qkv"]
    return torch.cat([part.unflatten(0, (groups, -1)) for part in parts], 1).flatten(0, 1)


def _renamed(state, *replacements):
    for old, new in replacements:
        state = {name.replace(old, new): tensor for name, tensor in state.items()}
    return state


def qwen(model, seq_length=512):
    source, state = model.config, model.state_dict()
    width = source.hidden_size // source.num_attention_heads
    for layer in range(source.num_hidden_layers):
        for suffix in ("weight", "bias"):
            state[f"model.layers.{layer}.attn.c_attn.{suffix}"] = _take_qkv(state, layer, suffix)
    state = _renamed(
        state,
        ("model.embed_tokens", "transformer.wte"),
        ("model.norm", "transformer.ln_f"),
        ("model.layers", "transformer.h"),
        ("input_layernorm", "ln_1"),
        ("post_attention_layernorm", "ln_2"),
        ("self_attn.o_proj", "attn.c_proj"),
        ("up_proj", "w1"),
        ("gate_proj", "w2"),
        ("down_proj", "c_proj"),
    )
    config = {
        "architectures": ["QWenLMHeadModel"],
        "model_type": "qwen",
        "vocab_size": source.vocab_size,
        "hidden_size": source.hidden_size,
        "intermediate_size": 2 * source.intermediate_size,
        "num_hidden_layers": source.num_hidden_layers,
        "num_attention_heads": source.num_attention_heads,
        "kv_channels": width,
        "layer_norm_epsilon": source.rms_norm_eps,
        "max_position_embeddings": source.max_position_embeddings,
        "seq_length": seq_length,
        "rotary_emb_base": 10000,
        "rotary_pct": 1.0,
        "no_bias": True,
        "use_dynamic_ntk": True,
        "use_logn_attn": True,
    }

    def oracle(tokens, prompt_length):
        alpha = max(1, 2 ** math.ceil(math.log2(prompt_length / seq_length) + 1) - 1)
        stretched = copy.deepcopy(source)
        stretched.rope_parameters["rope_theta"] = 10000 * alpha ** (width / (width - 2))
        twin = Qwen2ForCausalLM(stretched).eval()
        twin.load_state_dict(model.state_dict())
        growth = (torch.arange(1, len(tokens) + 1).log() / math.log(seq_length)).clamp(min=1)
        for layer in twin.model.layers:
            layer.self_attn.q_proj.register_forward_hook(lambda *call: call[2] * growth[:, None])
        return twin(torch.tensor([tokens])).logits[0]

    return config, state, oracle


def chatglm(model, multi_query_attention=True, **extra):
    source, state = model.config, model.state_dict()
    groups = 1 if multi_query_attention else source.num_attention_heads
    for layer in range(source.num_hidden_layers):
        for suffix in ("weight", "bias"):
            name = f"model.layers.{layer}.self_attention.query_key_value.{suffix}"
            state[name] = _take_qkv(state, layer, suffix, groups)
    state = _renamed(
        state,
        ("model.embed_tokens", "transformer.embedding.word_embeddings"),
        ("lm_head", "transformer.output_layer"),
        ("model.norm", "transformer.encoder.final_layernorm"),
        ("model.layers", "transformer.encoder.layers"),
        ("self_attn.o_proj", "self_attention.dense"),
        ("gate_up_proj", "dense_h_to_4h"),
        ("down_proj", "dense_4h_to_h"),
    )
    state["transformer.rotary_pos_emb.inv_freq"] = torch.ones(source.head_dim // 4)
    config = {
        "architectures": ["ChatGLMModel"],
        "model_type": "chatglm",
        "padded_vocab_size": source.vocab_size,
        "hidden_size": source.hidden_size,
        "ffn_hidden_size": source.intermediate_size,
        "num_layers": source.num_hidden_layers,
        "num_attention_heads": source.num_attention_heads,
        "kv_channels": source.head_dim,
        "multi_query_attention": multi_query_attention,
        "multi_query_group_num": 2,
        "layernorm_epsilon": source.rms_norm_eps,
        "seq_length": source.max_position_embeddings,
        "add_qkv_bias": True,
        "add_bias_linear": False,
        "apply_query_key_layer_scaling": True,
        "original_rope": True,
    }
    return config | extra, state, None


def baichuan(model, alibi=False):
    source, state = model.config, model.state_dict()
    for layer in range(source.num_hidden_layers):
        state[f"model.layers.{layer}.self_attn.W_pack.weight"] = _take_qkv(state, layer)
    if source.vocab_size == 125696:
        model.lm_head.weight = torch.nn.Parameter(
            torch.nn.functional.normalize(model.lm_head.weight)
        )
    keys = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
    keys += ("num_attention_heads", "rms_norm_eps", "hidden_act")
    context_key = "model_max_length" if alibi else "max_position_embeddings"
    config = {key: getattr(source, key) for key in keys} | {
        "architectures": ["BaichuanForCausalLM" if alibi else "BaiChuanForCausalLM"],
        "model_type": "baichuan",
        context_key: source.max_position_embeddings,
    }

    def oracle(tokens, prompt_length):
        count = len(tokens)
        bias = build_alibi_tensor(torch.ones(1, count), source.num_attention_heads, torch.float32)
        mask = bias + torch.full((count, count), -math.inf).triu(1)
        unturned = torch.zeros(1, count, dtype=torch.long)
        output = model(torch.tensor([tokens]), attention_mask=mask[None], position_ids=unturned)
        return output.logits[0]

    return config, state, oracle if alibi else None
