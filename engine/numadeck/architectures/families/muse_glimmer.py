"""Muse Glimmer: norms around each branch, gated attention, and no rope in the global layers."""

from dataclasses import replace

from numadeck.architectures.config import Config
from numadeck.architectures.families.gemma3 import SANDWICH_NAMES
from numadeck.architectures.families.llama import head_width, llama, sliding_layers
from numadeck.architectures.family import Family, Wrapper
from numadeck.architectures.gguf.config import window
from numadeck.architectures.gguf.file import GgufFile, Values
from numadeck.architectures.gguf.form import INTERLEAVED, Gguf
from numadeck.architectures.spec import DecoderSpec, GateSpec, NormSpec


def muse_glimmer(config: Config) -> DecoderSpec:
    config = config.with_defaults(
        vocab_size=202048,
        hidden_size=6656,
        intermediate_size=19968,
        num_hidden_layers=52,
        num_key_value_heads=2,
        head_dim=128,
        hidden_activation="silu",
        max_position_embeddings=131072,
        rms_norm_eps=1e-5,
        post_norm_eps=1e-8,
        sliding_window=2048,
        final_logit_softcapping=20.0,
        qk_scale_factor=3.87,
        output_multiplier=26**-0.5,
    )
    spec = llama(config.with_values(hidden_act=config.required(str, "hidden_activation")))
    layers = range(len(spec.layers))
    local = [at for at in layers if (len(layers) - 1 - at) % 4]
    # A layer's entry only switches the model's one rope on or off.
    bases = config.per_layer(float, "layer_rope_theta", len(layers))
    plain = [at for at in layers if not (bases[at] if bases else at in local)]
    weightless = replace(spec.norm, is_weightless=True)
    spec = spec.with_attention(
        head_norms=True,
        head_norm=weightless,
        scale=config.number("qk_scale_factor") * head_width(config) ** -0.5,
        gate=GateSpec(),
    )
    spec = spec.with_attention(sliding_layers(config, local), window=config.size("sliding_window"))
    return replace(
        spec.with_attention(plain, rope=None),
        names=SANDWICH_NAMES.renamed(attention_gate="self_attn.gate_proj"),
        wiring="sandwich",
        norm=replace(spec.norm, stored_minus_one=True),
        output_norm=NormSpec(config.number("post_norm_eps"), stored_minus_one=True),
        last_norm=spec.norm,
        embedding_norm=weightless,
        logit_scale=config.number("output_multiplier"),
        logit_softcap=config.optional_number("final_logit_softcapping"),
    )


def _from_gguf(file: GgufFile, config: Values) -> Values:
    own = window(file, 4)
    turns = [float(kind == "sliding_attention") for kind in own["layer_types"]]
    return own | {"layer_rope_theta": turns, "qk_scale_factor": 1.0}


def _with_weighted_heads(spec: DecoderSpec, file: GgufFile) -> DecoderSpec:
    """The converter writes the queries' factor as the weight of their norm."""
    return spec.with_attention(head_norm=None)


_GGUF_KEYS = {
    "final_logit_softcapping": ".final_logit_softcapping",
    "output_multiplier": ".logit_scale",
}


FAMILY = Family(
    "MuseGlimmer",
    "muse_glimmer_text",
    ("MuseGlimmerForCausalLM",),
    muse_glimmer,
    other_stems=("MuseGlimmerText",),
    wrappers=(Wrapper("MuseGlimmer", "muse_glimmer"),),
    gguf=(Gguf("muse-glimmer", _from_gguf, _GGUF_KEYS, INTERLEAVED, adapt=_with_weighted_heads),),
)
