"""MiniMax M2: sigmoid experts, and one norm across all the query heads and one across the keys."""

from dataclasses import replace

from numadeck.architectures.config import Config
from numadeck.architectures.families.llama import head_width, llama_with_partial_rope
from numadeck.architectures.families.mixtral import MIXTRAL_NAMES, mixtral_experts
from numadeck.architectures.family import Family
from numadeck.architectures.gguf.file import GgufFile, Values
from numadeck.architectures.gguf.form import Gguf
from numadeck.architectures.spec import DecoderSpec, ExpertsSpec

MINIMAX_NAMES = MIXTRAL_NAMES.renamed(
    selection_bias="block_sparse_moe.e_score_correction_bias|mlp.e_score_correction_bias"
    "|mlp.gate.e_score_correction_bias"
)


def with_minimax_defaults(config: Config) -> Config:
    return config.with_defaults(
        vocab_size=200064,
        hidden_size=3072,
        intermediate_size=1536,
        num_hidden_layers=62,
        num_attention_heads=48,
        num_key_value_heads=8,
        head_dim=128,
        max_position_embeddings=196608,
        rope_theta=5e6,
        num_local_experts=256,
        num_experts_per_tok=8,
    )


def minimax_experts(config: Config) -> ExpertsSpec:
    experts = mixtral_experts(config)
    routing = replace(experts.routing, scoring="sigmoid")
    return replace(experts, routing=routing, has_selection_bias=True)


def minimax_m2(config: Config) -> DecoderSpec:
    config = with_minimax_defaults(config)
    if rotated := config.optional_size("rotary_dim"):
        config = config.with_defaults(partial_rotary_factor=rotated / head_width(config))
    spec = llama_with_partial_rope(config).with_attention(norms_heads_together=True)
    return replace(spec.with_experts(minimax_experts(config)), names=MINIMAX_NAMES)


def _from_gguf(file: GgufFile, config: Values) -> Values:
    return {"intermediate_size": config.get("moe_intermediate_size")}


FAMILY = Family(
    "MiniMaxM2",
    "minimax_m2",
    ("MiniMaxM2ForCausalLM",),
    minimax_m2,
    ships_code=True,
    gguf=(Gguf("minimax-m2", _from_gguf),),
)
