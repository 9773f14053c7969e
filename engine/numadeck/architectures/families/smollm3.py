"""SmolLM3: Llama with no rope in every fourth layer."""

from numadeck.architectures.config import Config
from numadeck.architectures.families.llama import llama, sliding_layers
from numadeck.architectures.family import Family
from numadeck.architectures.gguf.file import GgufFile, Values
from numadeck.architectures.gguf.form import INTERLEAVED, Gguf
from numadeck.architectures.spec import DecoderSpec


def smollm3(config: Config) -> DecoderSpec:
    config = config.with_defaults(
        vocab_size=128256,
        hidden_size=2048,
        num_hidden_layers=36,
        num_attention_heads=16,
        num_key_value_heads=4,
        max_position_embeddings=32768,
        rope_theta=2e6,
        no_rope_layer_interval=4,
        tie_word_embeddings=True,
    )
    spec, interval = llama(config), config.size("no_rope_layer_interval")
    layers = range(len(spec.layers))
    # Despite its name, the list has a 1 for each layer that does turn.
    turns = config.per_layer(int, "no_rope_layers", len(layers))
    plain = [at for at in layers if not (turns[at] if turns else (at + 1) % interval)]
    window = config.optional_size("sliding_window") if config.flag("use_sliding_window") else None
    spec = spec.with_attention(plain, rope=None)
    return spec.with_attention(sliding_layers(config, plain), window=window)


def _from_gguf(file: GgufFile, config: Values) -> Values:
    return {"no_rope_layers": [int(each) for each in file.each(".attention.rope_pattern")] or None}


FAMILY = Family(
    "SmolLM3",
    "smollm3",
    ("SmolLM3ForCausalLM",),
    smollm3,
    gguf=(Gguf("smollm3", _from_gguf, habits=INTERLEAVED),),
)
