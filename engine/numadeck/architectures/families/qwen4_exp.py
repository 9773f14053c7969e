"""Qwen3.8-Flash-Next: Qwen3.5 with four streams, an indexer, and a table of n-grams."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, count, islice

from numadeck.architectures.config import Config, invalid_config, unsupported
from numadeck.architectures.families.qwen3_5 import TILED, qwen3_5_moe
from numadeck.architectures.families.qwen3_next import delta_net_from_gguf, delta_net_packing
from numadeck.architectures.family import Family, Wrapper
from numadeck.architectures.gguf.file import GgufFile, Values
from numadeck.architectures.gguf.form import Gguf
from numadeck.architectures.lookups import Ngrams
from numadeck.architectures.names import Packed
from numadeck.architectures.spec import (
    DecoderSpec,
    IndexerSpec,
    NgramSpec,
    PoolingSpec,
    PredictionSpec,
    StreamsSpec,
)
from numadeck.checkpoints.text.options import as_list

_MODULES = {
    **{
        f"{branch}:stream_{part}": f"{module}.{name}"
        for branch, module in (
            ("attention", "attn_hyper_connection"),
            ("feed_forward", "mlp_hyper_connection"),
            ("final", "hyper_connection_mixer"),
        )
        for part, name in (
            ("norm", "hc_norm"),
            ("narrowing", "input_mix_weight_down"),
            ("widening", "input_mix_weight_up"),
            ("openings", "block_inject_weight"),
        )
    },
    "index_query_norm": "self_attn.indexer.q_layernorm",
    "index_key_norm": "self_attn.indexer.k_layernorm",
    "ngram_table": "ple.ple_embedding.ngram_embedding",
    "ngram_multipliers": "ple.ple_embedding.layer_multipliers",
    "ngram_sizes": "ple.ple_embedding.ngram_heads_vocab_sizes",
    "ngram_offsets": "ple.ple_embedding.ngram_heads_offsets",
    "ngram_key": "ple.key_proj",
    "ngram_value": "ple.value_proj",
    "ngram_key_norm": "ple.norm_key",
    "ngram_query_norm": "ple.norm_query",
    "ngram_taps_norm": "ple.norm_conv",
    "ngram_taps": "ple.conv1d",
    "token_joining": "fc_embedding",
    "state_joining": "fc_hidden",
}
_WORD = (1 << 64) - 1


def pooled_count(config: Config, key: str, pooling: PoolingSpec) -> int:
    count, rest = divmod(config.size(key), pooling.size)
    if rest:
        raise invalid_config(f"{key} is no multiple of {pooling.size}")
    return count


def _multipliers(config: Config, index: int) -> Iterator[int]:
    """Odd numbers from the splitmix64 generator, small enough that no product overflows."""
    state = config.required(int, "seed") + 10007 * index
    bound = max(1, ((1 << 63) - 1) // config.size("vocab_size") // 2)
    for _ in range(config.size("ngram_size")):
        value = (state := state + 0x9E3779B97F4A7C15) + 0x9E3779B97F4A7C15 & _WORD
        value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _WORD
        value = (value ^ value >> 27) * 0x94D049BB133111EB & _WORD
        yield 2 * ((value ^ value >> 31) % bound) + 1


def _ngrams(config: Config, index: int) -> NgramSpec:
    """For the `index`th layer that has a table. Each head takes the next prime as its size."""
    heads = (config.size("ngram_size") - 1) * config.size("heads_per_ngram")
    width = config.optional_size("ple_embed_dim") or config.size("hidden_size")
    ends = as_list(config.values.get("eos_token_id"))
    if not heads or width % heads or not ends:
        raise invalid_config("the n-grams need an eos_token_id, and heads that divide their width")
    numbers = count(max(2, config.size("ngram_vocab_size_base")))
    primes = (n for n in numbers if all(n % d for d in range(2, math.isqrt(n) + 1)))
    sizes = tuple(islice(primes, index * heads, (index + 1) * heads))
    *offsets, total = accumulate(sizes, initial=0)
    boundary = Config({"eos_token_id": ends[0]}).required(int, "eos_token_id")
    hashing = Ngrams(tuple(_multipliers(config, index)), sizes, tuple(offsets), boundary)
    rows = total + -total % config.size("make_ngram_vocab_size_divisible_by")
    return NgramSpec(hashing, rows, width, config.size("ple_conv_kernel_size"))


def qwen4_exp(config: Config) -> DecoderSpec:
    config = config.with_defaults(
        vocab_size=248320,
        hidden_size=2048,
        hidden_act="silu",
        num_experts=512,
        num_experts_per_tok=10,
        partial_rotary_factor=1.0,
        hc_count=4,
        hc_lowrank=320,
        ple_conv_kernel_size=4,
        ngram_size=3,
        heads_per_ngram=8,
        ngram_vocab_size_base=20_000_000,
        make_ngram_vocab_size_divisible_by=128,
        seed=1234,
    )
    gate = "output_gate_type" if config.values.get("output_gate_type") else "hidden_act"
    spec = qwen3_5_moe(config, config.activation(gate))
    pooling = PoolingSpec(config.size("indexer_compress_ratio"), is_learned=False)
    indexer = IndexerSpec(
        config.size("indexer_n_heads"),
        config.size("indexer_head_dim"),
        pooled_count(config, "indexer_budget", pooling),
        spec.norm,
        norms_queries=True,
        pooling=pooling,
        adds_tail=True,
    )
    tabled = sorted(set(config.optional(list[int], "ple_layer_ids") or ()))  # Counted from 1.
    if tabled and not 1 <= tabled[0] <= tabled[-1] <= len(spec.layers):
        raise invalid_config("ple_layer_ids names a layer that there is not")
    spec = spec.with_attention(indexer=indexer)
    guessing = next((layer for layer in spec.layers if layer.attention), None)
    for index, number in enumerate(tabled):
        spec = spec.with_layers([number - 1], ngrams=_ngrams(config, index))
    packed = Packed("self_attn.indexer.index_qk_proj", ("index_query", "index_key"))
    return replace(
        spec,
        names=spec.names.renamed(**_MODULES).packing(packed),
        streams=StreamsSpec(config.size("hc_count"), config.size("hc_lowrank")),
        final_norm=False,
        prediction=PredictionSpec((guessing,), "mtp.", keeps_streams=True) if guessing else None,
    )


def _from_gguf(file: GgufFile, config: Values) -> Values:
    tabled = Config({"layers": file.value(".ple.layers")}).optional(list[int], "layers") or []
    if len(tabled) > 1:
        raise unsupported("n-grams in several layers of a GGUF file")
    file.value(".ple.image_token_id")
    heads = len(as_list(file.value(".ple.head_offsets")))
    return delta_net_from_gguf(file, config) | {
        "output_gate_type": "sigmoid",
        "indexer_compress_ratio": max(file.each(".attention.compress_ratios"), default=None),
        "ple_layer_ids": [at + 1 for at in tabled],
        "ple_embed_dim": heads * (file.get(".embedding_length_per_layer_input", int) or 0),
    }


def _with_stated_hashing(spec: DecoderSpec, file: GgufFile) -> DecoderSpec:
    for at, layer in enumerate(spec.layers):
        if ngrams := layer.ngrams:
            keys = {
                "multipliers": "layer_multipliers",
                "sizes": "head_vocab_sizes",
                "offsets": "head_offsets",
            }
            stated = Config({part: file.value(f".ple.{key}") for part, key in keys.items()})
            lists = [stated.required(tuple[int, ...], part) for part in keys]
            own = ngrams.hashing
            hashing = Ngrams(lists[0], lists[1], lists[2], own.boundary)
            if [*map(len, lists)] != [len(own.multipliers), len(own.sizes), len(own.sizes)]:
                raise invalid_config("the n-grams' hashing does not fit their heads")
            rows = file.rows("per_layer_token_embd.weight")
            spec = spec.with_layers([at], ngrams=replace(ngrams, hashing=hashing, rows=rows))
    joined = (
        Packed(
            f"hc_{short}_down_inject",
            (f"{branch}:stream_narrowing", f"{branch}:stream_openings"),
            is_usual=False,
        )
        for branch, short in (("attention", "attn"), ("feed_forward", "ffn"))
    )
    return delta_net_packing(replace(spec, names=spec.names.packing(*joined)), file)


_GGUF_KEYS = {
    "hc_count": ".hyper_connection.count",
    "hc_lowrank": ".hyper_connection.low_rank",
    "indexer_n_heads": ".attention.indexer.head_count",
    "indexer_head_dim": ".attention.indexer.key_length",
    "indexer_budget": ".attention.indexer.top_k",
    "ngram_size": ".ple.ngram_size",
    "heads_per_ngram": ".ple.heads_per_ngram",
    "ple_conv_kernel_size": ".ple.conv_kernel",
    "eos_token_id": ".ple.eos_token_id",
}
_GGUF_MODULES = {
    "ngram_table": "per_layer_token_embd",
    "ngram_key": "ple_key",
    "ngram_value": "ple_value",
    "ngram_key_norm": "ple_norm_key",
    "ngram_query_norm": "ple_norm_query",
    "ngram_taps_norm": "ple_norm_conv",
    "ngram_taps": "ple_conv1d",
    **{
        f"final:stream_{part}": f"output_hc_{end}|nextn.hc_head_{end}"
        for part, end in (("norm", "norm"), ("narrowing", "down"), ("widening", "up"))
    },
}


FAMILY = Family(
    "Qwen4Exp",
    "qwen4_exp_text",
    ("Qwen4ExpForCausalLM",),
    qwen4_exp,
    other_stems=("Qwen4ExpText",),
    wrappers=(Wrapper("Qwen4Exp", "qwen4_exp"),),
    gguf=(Gguf("qwen4exp", _from_gguf, _GGUF_KEYS, TILED, _GGUF_MODULES, _with_stated_hashing),),
)
