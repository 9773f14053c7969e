"""GLM-5 to 5.2: DeepSeek-V3 with an indexer, whose choice some layers take over."""

from dataclasses import replace

from numadeck.architectures.config import Config, invalid_config
from numadeck.architectures.families.deepseek_v3 import (
    latent_decoder,
    latent_from_gguf,
    with_trailing_prediction,
)
from numadeck.architectures.families.llama import layers_of
from numadeck.architectures.family import Family
from numadeck.architectures.gguf.config import INDEXER_KEYS
from numadeck.architectures.gguf.file import GgufFile, Values
from numadeck.architectures.gguf.form import Gguf
from numadeck.architectures.spec import DecoderSpec, IndexerSpec, NormSpec

INDEXER_MODULES = {
    "index_query": "self_attn.indexer.wq_b",
    "index_key": "self_attn.indexer.wk",
    "index_key_norm": "self_attn.indexer.k_norm",
    "index_weights": "self_attn.indexer.weights_proj",
}


def with_glm5_defaults(config: Config) -> Config:
    return config.with_defaults(
        vocab_size=154880,
        hidden_size=6144,
        intermediate_size=12288,
        num_hidden_layers=78,
        num_attention_heads=64,
        max_position_embeddings=202752,
        rms_norm_eps=1e-5,
        kv_lora_rank=512,
        q_lora_rank=2048,
        qk_rope_head_dim=64,
        qk_nope_head_dim=192,
        v_head_dim=256,
        moe_intermediate_size=2048,
        n_routed_experts=256,
        routed_scaling_factor=2.5,
        num_experts_per_tok=8,
        first_k_dense_replace=3,
        index_topk=2048,
        index_head_dim=128,
        index_n_heads=32,
        index_skip_topk_offset=2,
    )


def glm_indexer(config: Config) -> IndexerSpec:
    config.size("q_lora_rank")  # The indexer reads the narrow queries.
    return IndexerSpec(
        config.size("index_n_heads"),
        config.size("index_head_dim"),
        config.size("index_topk"),
        NormSpec(1e-6, centered=True),
        is_weighted=True,
    )


def with_indexer(spec: DecoderSpec, config: Config, indexer: IndexerSpec) -> DecoderSpec:
    borrowers = _borrowers(config, len(spec.layers))
    if next((at for at, each in enumerate(spec.layers) if each.attention), None) in borrowers:
        raise invalid_config("the first indexed layer has no earlier choice to share")
    spec = with_trailing_prediction(spec.with_attention(indexer=indexer), config)
    return spec.with_attention(borrowers, indexer=replace(indexer, is_borrowed=True))


def _borrowers(config: Config, count: int) -> list[int]:
    if (stated := layers_of(config, "indexer_types", "shared", "full")) is not None:
        return stated
    if pattern := config.values.get("index_topk_pattern"):
        kinds = config.with_values(
            index_topk_pattern=list(pattern) if isinstance(pattern, str) else pattern
        )
        marks = kinds.kinds("index_topk_pattern", count, "F", "S", "full", "shared") or ()
        return [at for at, mark in enumerate(marks) if mark in ("S", "shared")]
    every = config.optional_size("index_topk_freq") or 1
    offset = config.required(int, "index_skip_topk_offset")
    return [at for at in range(count) if max(at - offset + 1, 0) % every]


def glm5(config: Config) -> DecoderSpec:
    config = with_glm5_defaults(config).with_values(rope_interleave=True)
    spec = latent_decoder(config, config.optional_size("first_k_dense_replace") or 0)
    spec = replace(spec, names=spec.names.renamed(**INDEXER_MODULES))
    return with_indexer(spec, config, glm_indexer(config))


def indexed_from_gguf(file: GgufFile, config: Values) -> Values:
    """Early files of GLM-5.2 do not say which layers choose, and hold indexers for all."""
    stated = file.each(".attention.indexer.types")
    is_early = not stated and file.metadata.architecture == "glm-dsa"
    every = 4 if is_early and config["max_position_embeddings"] >= 1 << 20 else 1
    return latent_from_gguf(file, config) | {
        "indexer_types": ["full" if each else "shared" for each in stated] or None,
        "index_topk_freq": every,
        "index_skip_topk_offset": 3,
    }


GLM_INDEXER_KEYS = INDEXER_KEYS | {"index_topk": ".attention.indexer.top_k"}


FAMILY = Family(
    "GlmMoeDsa",
    "glm_moe_dsa",
    ("GlmMoeDsaForCausalLM",),
    glm5,
    gguf=(Gguf("glm-dsa", indexed_from_gguf, GLM_INDEXER_KEYS),),
)
