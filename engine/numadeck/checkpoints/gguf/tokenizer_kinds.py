"""The tokenizers that a GGUF file may name, as llama.cpp understands those names."""

from dataclasses import dataclass, replace

from numadeck.checkpoints.gguf.metadata import Metadata
from numadeck.errors import UnsupportedModelError
from numadeck.text import patterns
from numadeck.text.patterns import (
    BLANKS,
    CONTRACTION,
    DIGIT,
    DIGITS,
    GPT2,
    LEAD,
    SIGNS,
    SPACES,
    THREE_DIGITS,
    WORDS,
)

KEY = "tokenizer.ggml."
MODELS = ("llama", "gpt2", "gemma4", "bert", "t5")


@dataclass(frozen=True, slots=True)
class PreTokenizer:
    cuts: tuple[str, ...]  # Expressions, of which each cuts the pieces that the last one left.
    whole_words_first: bool = False
    adds_bos: bool = False  # Unless the file says otherwise.
    byte_level: bool = True  # If not, tokens are plain text with "▁" for a space.


def _cuts(*cuts: str) -> PreTokenizer:
    return PreTokenizer(cuts)


_LINES = r"[^\n]+|\n+"
_HAN_AND_KANA = r"[\u4e00-\u9fa5\u3040-\u30ff]+"
_ASIAN_SCRIPTS = r"[\u0800-\u9fa5\uac00-\ud7ff]+"
_BLOOM_WORDS = r" ?[^(\s|.,!?…。，、।۔،)]+"
# Words that end where a capital follows a small letter. llama.cpp knows only ASCII's cases.
_UPPER, _LOWER = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
_CASED_WORDS = f"(?:{LEAD}{_UPPER}*{_LOWER}+|{LEAD}{_UPPER}+{_LOWER}*)"
# DeepSeek's first models list the cased letters of an early Unicode.
_LATER_LETTERS = (
    r"\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8f\u2d00-\u2d2f\ua790-\ua7ff\uab30-\uab6f"
    r"\x{10570}-\x{105bf}\x{10d40}-\x{10d8f}\x{16e40}-\x{1dfff}"
)
_DEEPSEEK_WORDS = (
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + SPACES
)
_LLAMA3 = _cuts(patterns.LLAMA3)
_O200K = _cuts(rf"{_CASED_WORDS}{CONTRACTION}?|{THREE_DIGITS}|{SIGNS}[\r\n/]*|{SPACES}")
_TEKKEN = _cuts(rf"{_CASED_WORDS}|{DIGIT}|{SIGNS}[\r\n/]*|{SPACES}")

# The first name of each is the one that an export gets.
_KINDS = {
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling gigachat a.x-4.0 mellum exaone4 "
    "jina-es jina-de roberta-bpe": _cuts(GPT2),
    "smollm refact starcoder command-r codeshell exaone minerva-7b mellum2": _cuts(DIGIT, GPT2),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano": replace(
        _LLAMA3, whole_words_first=True, adds_bos=True
    ),
    "glm4 glm5": replace(_LLAMA3, whole_words_first=True),
    "dbrx smaug-bpe chatglm-bpe": _LLAMA3,
    "qwen2 deepseek-r1-qwen stablelm2 hunyuan solar-open megrez kormo f2llmv2 grok-2 "
    "domyn-edge": _cuts(patterns.QWEN),
    "qwen35": _cuts(
        rf"{CONTRACTION}|{LEAD}[\p{{L}}\p{{M}}]+|{DIGIT}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|"
        + SPACES
    ),
    "tekken pixtral": replace(_TEKKEN, whole_words_first=True, adds_bos=True),
    "gpt-4o llama4 minimax-m2 kanana2 talkie": _O200K,
    "deepseek-llm": _cuts(
        r"[\r\n]",
        rf"\s?[\p{{Lu}}\p{{Ll}}\p{{Lt}}&&[^{_LATER_LETTERS}]]+",
        r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
        r"\s+$",
        _ASIAN_SCRIPTS,
        DIGITS,
    ),
    "deepseek-coder": _cuts(r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _ASIAN_SCRIPTS, DIGIT),
    "deepseek-v3 hunyuan-dense joyai-llm hy_v4": _cuts(
        THREE_DIGITS, _HAN_AND_KANA, _DEEPSEEK_WORDS
    ),
    "falcon": _cuts(r"[\p{P}$+<=>^~|`]+", GPT2, "[0-9]{3}"),
    "bloom poro-chat gpt3-finnish": _cuts(_BLOOM_WORDS),
    "viking": _cuts(_BLOOM_WORDS, DIGIT),
    "bailingmoe bailingmoe2 llada-moe": _cuts(
        rf"{WORDS}|{DIGIT}|{SIGNS}[\r\n]*|\s*[\r\n]|{BLANKS}"
    ),
    "seed-coder": _cuts(rf"{WORDS}|{DIGIT}|{SIGNS}|{SPACES}"),
    "kimi-k2": _cuts(patterns.KIMI),
    "laguna": _cuts(_LINES, patterns.QWEN),
    "gemma4": PreTokenizer((_LINES,), adds_bos=True, byte_level=False),
    "sarvam-moe domyn-small": PreTokenizer((_LINES,), byte_level=False),
}
PRE_TOKENIZERS = {name: kind for names, kind in _KINDS.items() for name in names.split()}


def pre_tokenizer_name(metadata: Metadata) -> str | None:
    if metadata.get(KEY + "model", str) == "gemma4":
        return "gemma4"
    return metadata.get(KEY + "pre", str)


def check_tokenizer_kind(metadata: Metadata) -> None:
    """Refuse a tokenizer that could only be guessed at: wrong ids would go unnoticed."""
    model, pre = metadata.get(KEY + "model", str), pre_tokenizer_name(metadata)
    if model not in {None, "none", "no_vocab", *MODELS}:
        raise UnsupportedModelError(
            f"{metadata.label} has a tokenizer of the unknown kind {model!r:.80}.",
            "Use the model's safetensors release.",
        )
    if model == "gpt2" and pre not in PRE_TOKENIZERS:
        raise UnsupportedModelError(
            f"{metadata.label} has the unknown pre-tokenizer {pre or 'default'!r:.80}.",
            "Use the model's safetensors release"
            + ("." if pre and pre != "default" else ", or a GGUF from a newer converter."),
        )
