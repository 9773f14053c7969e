"""GLM-4.7-Flash: a small DeepSeek-V3."""

from numadeck.architectures.config import Config
from numadeck.architectures.families.deepseek_v3 import latent_decoder, with_trailing_prediction
from numadeck.architectures.family import Family
from numadeck.architectures.spec import DecoderSpec


def glm4_moe_lite(config: Config) -> DecoderSpec:
    config = config.with_defaults(
        vocab_size=154880,
        hidden_size=2048,
        intermediate_size=10240,
        num_hidden_layers=47,
        num_attention_heads=20,
        max_position_embeddings=202752,
        rms_norm_eps=1e-5,
        kv_lora_rank=512,
        q_lora_rank=768,
        qk_rope_head_dim=64,
        qk_nope_head_dim=192,
        v_head_dim=256,
        moe_intermediate_size=1536,
        n_routed_experts=64,
        routed_scaling_factor=1.8,
        num_experts_per_tok=4,
    )
    return with_trailing_prediction(latent_decoder(config, dense=1), config)


FAMILY = Family("Glm4MoeLite", "glm4_moe_lite", ("Glm4MoeLiteForCausalLM",), glm4_moe_lite)
