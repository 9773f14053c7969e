"""LFM2 and 2.5, dense or with experts: short convolutions in place of most attention."""

from dataclasses import replace

from numadeck.architectures.config import Config
from numadeck.architectures.families.llama import NAMES, layers_of, llama
from numadeck.architectures.family import Family, Wrapper
from numadeck.architectures.gguf.file import GgufFile, Values
from numadeck.architectures.gguf.form import Gguf
from numadeck.architectures.names import SHORT_CONVOLUTION, ExpertNames, Packed
from numadeck.architectures.operations import Routing
from numadeck.architectures.spec import ConvolutionSpec, DecoderSpec, ExpertsSpec

_NAMES = replace(
    NAMES.renamed(
        final_norm="embedding_norm",
        attention_norm="operator_norm",
        query_norm="self_attn.q_layernorm",
        key_norm="self_attn.k_layernorm",
        output="self_attn.out_proj",
        value_taps="conv.conv",
        state_output="conv.out_proj",
        feed_forward_norm="ffn_norm",
        gate="feed_forward.w1",
        up="feed_forward.w3",
        down="feed_forward.w2",
        router="feed_forward.gate",
        selection_bias="feed_forward.expert_bias",
    ).packing(Packed("conv.in_proj", SHORT_CONVOLUTION)),
    experts=(
        ExpertNames.spelled("feed_forward.experts.{}.w*.weight", "1", "3", "2"),
        ExpertNames.spelled("feed_forward.experts.*_proj", "gate_up", "gate_up", "down"),
    ),
)


def _decoder(config: Config, width: int) -> DecoderSpec:
    config = config.with_defaults(
        vocab_size=65536,
        num_hidden_layers=32,
        num_key_value_heads=8,
        max_position_embeddings=128000,
        norm_eps=1e-5,
        rope_theta=1e6,
        conv_L_cache=3,
        tie_word_embeddings=True,
    )
    spec = llama(
        config.with_values(
            intermediate_size=width,
            hidden_act="silu",
            rms_norm_eps=config.number("norm_eps"),
            tie_word_embeddings=config.flag("tie_embedding", "tie_word_embeddings"),
        )
    ).with_attention(head_norms=True)
    convolving = layers_of(config, "layer_types", "conv", "full_attention")
    if convolving is None:
        attending = config.optional(list[int], "full_attn_idxs")
        layers = range(len(spec.layers)) if attending is not None else ()
        convolving = [at for at in layers if at not in (attending or ())]
    convolution = ConvolutionSpec(config.size("conv_L_cache"), config.flag("conv_bias"))
    spec = spec.with_layers(convolving, attention=None, recurrence=convolution)
    return replace(spec, names=_NAMES)


def lfm2(config: Config) -> DecoderSpec:
    config = config.with_defaults(
        hidden_size=2560,
        intermediate_size=12288,
        block_multiple_of=256,
        block_ffn_dim_multiplier=1.0,
        block_auto_adjust_ff_dim=True,
    )
    width = config.size("block_ff_dim", "intermediate_size")
    if config.flag("block_auto_adjust_ff_dim"):
        width = 2 * width // 3
        if multiplier := config.optional_number("block_ffn_dim_multiplier"):
            width = int(multiplier * width)
            width += -width % config.size("block_multiple_of")
    return _decoder(config, width)


def lfm2_moe(config: Config) -> DecoderSpec:
    config = config.with_defaults(
        hidden_size=2048,
        intermediate_size=7168,
        moe_intermediate_size=1792,
        num_dense_layers=2,
        num_experts=32,
        num_experts_per_tok=4,
        use_expert_bias=True,
        norm_topk_prob=True,
    )
    experts = ExpertsSpec(
        config.size("num_experts"),
        config.size("moe_intermediate_size"),
        "silu",
        Routing(config.size("num_experts_per_tok"), "sigmoid", config.flag("norm_topk_prob")),
        has_selection_bias=config.flag("use_expert_bias"),
        scale=config.optional_number("routed_scaling_factor") or 1.0,
    )
    spec = _decoder(config, config.size("intermediate_size"))
    dense = config.optional_size("num_dense_layers") or 0
    return spec.with_experts(experts, range(dense, len(spec.layers)))


def _from_gguf(file: GgufFile, config: Values) -> Values:
    return {
        "layer_types": file.kinds("shortconv.conv", "conv", "full_attention"),
        "conv_L_cache": file.require(".shortconv.l_cache", int),
        "block_auto_adjust_ff_dim": False,
        "num_dense_layers": len(config.get("mlp_only_layers", ())),
        "use_expert_bias": file.has("exp_probs_b.bias"),
    }


_GGUF_MODULES = {"final_norm": "token_embd_norm|output_norm"}


FAMILY = Family(
    "Lfm2",
    "lfm2",
    ("Lfm2ForCausalLM",),
    lfm2,
    wrappers=(Wrapper("Lfm2Vl", "lfm2_vl", is_tied=True),),
    gguf=(Gguf("lfm2", _from_gguf, modules=_GGUF_MODULES),),
)
EXPERTS = Family(
    "Lfm2Moe",
    "lfm2_moe",
    ("Lfm2MoeForCausalLM",),
    lfm2_moe,
    gguf=(Gguf("lfm2moe", _from_gguf, modules=_GGUF_MODULES),),
)
