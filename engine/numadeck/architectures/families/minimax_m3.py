"""MiniMax M3: M2 with clamps, a shared expert, and an indexer that chooses blocks for each head."""

from dataclasses import replace
from typing import Any

from numadeck.architectures.config import Config
from numadeck.architectures.families.gpt_oss import shifted_clamp
from numadeck.architectures.families.llama import layers_of, llama_with_partial_rope
from numadeck.architectures.families.minimax_m2 import (
    MINIMAX_NAMES,
    minimax_experts,
    with_minimax_defaults,
)
from numadeck.architectures.family import Family, Wrapper
from numadeck.architectures.gguf.config import INDEXER_KEYS
from numadeck.architectures.gguf.file import GgufFile, Values
from numadeck.architectures.gguf.form import Gguf
from numadeck.architectures.names import GATE_UP, Packed
from numadeck.architectures.spec import DecoderSpec, IndexerSpec, NormSpec, PoolingSpec

_NAMES = MINIMAX_NAMES.renamed(
    **{
        f"shared_{part}": f"block_sparse_moe.shared_experts.{part}_proj"
        f"|mlp.shared_experts.{part}_proj"
        for part in (*GATE_UP, "down")
    },
    **{
        f"index_{part}": f"self_attn.index_{name}|self_attn.indexer.{name}"
        for part, name in (
            ("query", "q_proj"),
            ("key", "k_proj"),
            ("query_norm", "q_norm"),
            ("key_norm", "k_norm"),
        )
    },
).packing(Packed("mlp.shared_experts.gate_up_proj", ("shared_gate", "shared_up"), is_usual=False))


def _marked(config: Config, key: str, count: int) -> list[int] | None:
    marks = config.per_layer(int, key, count)
    return marks and [at for at, mark in enumerate(marks) if mark]


def _indexer(config: Config, older: Config, norm: NormSpec) -> IndexerSpec:
    def size(key: str, older_key: str) -> int:
        return older.optional_size(older_key) or config.size(key)

    older = older.with_defaults(sparse_local_block=config.required(int, "index_local_blocks"))
    return IndexerSpec(
        size("index_n_heads", "sparse_num_index_heads"),
        size("index_head_dim", "sparse_index_dim"),
        size("index_topk_blocks", "sparse_topk_blocks"),
        norm,
        norms_queries=True,
        block=PoolingSpec(size("index_block_size", "sparse_block_size")).size,
        forced=older.optional_size("sparse_local_block") or 0,
    )


def minimax_m3(config: Config) -> DecoderSpec:
    config = config.with_defaults(
        hidden_size=6144,
        intermediate_size=3072,
        dense_intermediate_size=12288,
        shared_intermediate_size=3072,
        num_hidden_layers=60,
        num_attention_heads=64,
        num_key_value_heads=4,
        max_position_embeddings=524288,
        num_local_experts=128,
        num_experts_per_tok=4,
        routed_scaling_factor=2.0,
        index_n_heads=4,
        index_head_dim=128,
        index_block_size=128,
        index_topk_blocks=16,
        index_local_blocks=1,
    )
    config = with_minimax_defaults(config).with_values(hidden_act="silu")
    dense = config.with_values(intermediate_size=config.size("dense_intermediate_size"))
    spec = llama_with_partial_rope(dense).with_attention(head_norms=True)
    count, norm = len(spec.layers), replace(spec.norm, stored_minus_one=True)
    experts = replace(
        minimax_experts(config),
        scale=config.number("routed_scaling_factor"),
        shared_width=config.optional_size("shared_intermediate_size"),
    )
    sparse = layers_of(config, "mlp_layer_types", "sparse", "dense")
    sparse = _marked(config, "moe_layer_freq", count) if sparse is None else sparse
    older = Config(config.optional(dict[str, Any], "sparse_attention_config") or {})
    indexed = layers_of(config, "layer_types", "indexed_attention", "full_attention")
    indexed = _marked(older, "sparse_attention_freq", count) if indexed is None else indexed
    spec = spec.with_experts(experts, sparse).with_clamp(shifted_clamp(config))
    spec = spec.with_attention(indexed or (), indexer=_indexer(config, older, norm))
    return replace(spec, norm=norm, names=_NAMES)


def _from_gguf(file: GgufFile, config: Values) -> Values:
    file.each(".attention.indexer.types")  # The tensors show the same.
    return {
        "dense_intermediate_size": config.get("intermediate_size"),
        "intermediate_size": config.get("moe_intermediate_size"),
        "shared_intermediate_size": config.get("shared_expert_intermediate_size"),
        "layer_types": file.kinds("indexer.q_proj", "indexed_attention", "full_attention"),
    }


_GGUF_KEYS = INDEXER_KEYS | {
    "index_topk_blocks": ".attention.indexer.top_k",
    "index_block_size": ".attention.indexer.block_size",
    "index_local_blocks": ".attention.indexer.local_blocks",
}


FAMILY = Family(
    "MiniMaxM3",
    "minimax_m3_vl_text",
    ("MiniMaxM3VLForCausalLM", "MiniMaxM3SparseForCausalLM"),
    minimax_m3,
    other_stems=("MiniMaxM3VLText",),
    ships_code=True,
    wrappers=(Wrapper("MiniMaxM3Sparse", "minimax_m3_vl"),),
    gguf=(Gguf("minimax-m3", _from_gguf, _GGUF_KEYS),),
)
