"""Baichuan: Llama with packed attention. Only its sizes tell the variants apart."""

from dataclasses import replace

from numadeck.architectures.alibi import alibi_slopes
from numadeck.architectures.config import Config
from numadeck.architectures.families.llama import llama
from numadeck.architectures.family import TRANSPOSED, Family
from numadeck.architectures.gguf.file import GgufFile, Values
from numadeck.architectures.gguf.form import INTERLEAVED, Gguf
from numadeck.architectures.names import QKV, Packed
from numadeck.architectures.operations import Alibi
from numadeck.architectures.spec import DecoderSpec

_HIDDEN_SIZE_WITH_ROPE = 4096  # The 7B models; the 13B ones use ALiBi.
_BAICHUAN2_VOCABULARY = 125696


def baichuan(config: Config) -> DecoderSpec:
    spec = llama(config.with_defaults(vocab_size=64000, max_position_embeddings=4096))
    spec = replace(
        spec,
        names=replace(spec.names, packed=(Packed("self_attn.W_pack", QKV),)),
        normalized_head=spec.vocabulary == _BAICHUAN2_VOCABULARY,
    )
    is_first_7b = "BaiChuanForCausalLM" in (config.optional(list[str], "architectures") or [])
    if is_first_7b or spec.hidden_size == _HIDDEN_SIZE_WITH_ROPE:
        return spec
    alibi = Alibi(alibi_slopes(spec.attentions[0].heads))
    context = config.optional_size("model_max_length") or spec.max_context
    return replace(spec, max_context=context).with_attention(rope=None, alibi=alibi)


def _from_gguf(file: GgufFile, config: Values) -> Values:
    return {"model_max_length": config["max_position_embeddings"]}


FAMILY = Family(
    "Baichuan",
    "baichuan",
    ("BaichuanForCausalLM", "BaiChuanForCausalLM"),
    baichuan,
    TRANSPOSED,
    ships_code=True,
    gguf=(Gguf("baichuan", _from_gguf, habits=INTERLEAVED),),
)
