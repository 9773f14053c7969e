"""Building the tokenizer that a folder's files describe."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import tokenizers

from numadeck import limits
from numadeck.checkpoints.decoding import refuse_lfs_pointer
from numadeck.checkpoints.files import ModelFiles
from numadeck.checkpoints.text.file_names import GLM_CODE
from numadeck.checkpoints.text.options import as_list, token_ids
from numadeck.errors import CheckpointError
from numadeck.text import patterns
from numadeck.text.piece_model import without_leading_space
from numadeck.text.piece_tokenizers import RankTokenizer, SentencePieceTokenizer
from numadeck.text.pipeline_tokenizer import PipelineTokenizer, byte_level_pipeline
from numadeck.text.samples import require_tokenizing
from numadeck.text.tokenizer import Tokenizer

_QWEN_SPECIALS = (
    "<|endoftext|>", "<|im_start|>", "<|im_end|>", *(f"<|extra_{n}|>" for n in range(205)),
)  # fmt: skip
_GLM_MASKS = ("[MASK]", "[gMASK]", "[sMASK]")
_GLM_ROLES = ("<|system|>", "<|user|>", "<|assistant|>", "<|observation|>")
_GLM4_SPECIALS = (
    "<|endoftext|>", *_GLM_MASKS, "<sop>", "<eop>", *_GLM_ROLES,
    "<|begin_of_image|>", "<|end_of_image|>", "<|begin_of_video|>", "<|end_of_video|>",
)  # fmt: skip


@dataclass(frozen=True, slots=True)
class TokenizerSource:
    files: ModelFiles
    vocabulary: tuple[str, ...]  # From `vocabulary_files`.
    family: str  # "chatglm", "baichuan", "qwen2" or "".
    options: Mapping[str, Any]  # tokenizer_config.json over special_tokens_map.json.
    added_tokens: Mapping[str, Any]  # added_tokens.json.

    def named_tokens(self) -> dict[str, str]:
        """The spelling of `bos_token`, `eos_token` and their like."""
        extra = self.options.get("extra_special_tokens")
        options = {**(extra if isinstance(extra, dict) else {}), **self.options}
        named = {key: _spelling(value) for key, value in options.items()}
        return {key: text for key, text in named.items() if key.endswith("_token") and text}

    def added(self) -> dict[int, tokenizers.AddedToken]:
        keys = ("additional_special_tokens", "extra_special_tokens")  # In transformers 4 and 5.
        listed = [each for key in keys for each in as_list(self.options.get(key))]
        special = {*self.named_tokens().values(), *map(_spelling, listed)}
        added = {
            int(token): tokenizers.AddedToken(text, special=text in special, normalized=False)
            for text, token in self.added_tokens.items()
        }
        for token, entry in (self.options.get("added_tokens_decoder") or {}).items():
            flags = ("single_word", "lstrip", "rstrip", "normalized", "special")
            given = {flag: entry[flag] for flag in flags if flag in entry}
            added[int(token)] = tokenizers.AddedToken(entry["content"], **given)
        return dict(sorted(added.items()))


def build_tokenizer(source: TokenizerSource) -> Tokenizer:
    first = source.vocabulary[0]
    build, libraries = {
        "tokenizer.json": (_from_pipeline, ["tokenizers"]),
        "qwen.tiktoken": (_from_qwen_ranks, ["tiktoken"]),
        "tokenizer.model": (_from_sentencepiece, ["sentencepiece"]),
        "tiktoken.model": (_from_kimi_ranks, ["tiktoken"]),
        "vocab.json": (_from_merges, ["tokenizers"]),
        "vocab.txt": (_from_word_pieces, ["tokenizers"]),
    }[first]
    if first == "tokenizer.model" and source.family == "chatglm":
        build, libraries = _from_glm_model, ["sentencepiece", "tiktoken"]
    try:
        tokenizer = build(source)
    except (CheckpointError, MemoryError):
        raise
    except Exception as error:  # These libraries raise plain exceptions for a bad file.
        for library in libraries:
            require_tokenizing(library)
        raise CheckpointError(
            f"{source.files.label(first)} is not a usable tokenizer: {error}.", limits.DAMAGED
        ) from None
    limits.check_limit(source.files.label(first), tokenizer.size, limits.TOKENS, "tokens")
    return tokenizer


def _spelling(value: object) -> str:
    text = value.get("content") if isinstance(value, dict) else value
    return text if isinstance(text, str) else ""


def _read(source: TokenizerSource, name: str) -> str:
    return source.files.read_text(name, limits.TOKENIZER_BYTES)


def _from_pipeline(source: TokenizerSource) -> Tokenizer:
    return _complete(tokenizers.Tokenizer.from_str(_read(source, "tokenizer.json")), source)


def _from_merges(source: TokenizerSource) -> Tokenizer:
    lines = _read(source, "merges.txt").split("\n")
    is_qwen = source.family == "qwen2"
    pipeline = byte_level_pipeline(
        source.files.read_object("vocab.json", limits.TOKENIZER_BYTES),
        [line for line in lines if line and not line.startswith("#version")],
        [patterns.QWEN] if is_qwen else [],
        add_prefix_space=source.options.get("add_prefix_space") is True,
    )
    if is_qwen:
        pipeline.normalizer = tokenizers.normalizers.NFC()
    if pipeline.token_to_id("<|endoftext|>") is not None:  # GPT-2 names it in no file.
        pipeline.add_special_tokens(["<|endoftext|>"])
    return _complete(pipeline, source)


def _from_word_pieces(source: TokenizerSource) -> Tokenizer:
    lines, options = _read(source, "vocab.txt").removesuffix("\n").split("\n"), source.options
    built = tokenizers.BertWordPieceTokenizer(
        {line: place for place, line in enumerate(lines)},
        handle_chinese_chars=options.get("tokenize_chinese_chars") is not False,
        strip_accents=options.get("strip_accents"),
        lowercase=options.get("do_lower_case") is not False,
    )
    return _complete(tokenizers.Tokenizer.from_str(built.to_str()), source)


def _complete(pipeline: tokenizers.Tokenizer, source: TokenizerSource) -> Tokenizer:
    """Add what the configuration knows and the vocabulary file does not."""
    known = pipeline.get_added_tokens_decoder()
    pipeline.add_tokens([added for token, added in source.added().items() if token not in known])
    named = source.named_tokens()
    known = pipeline.get_added_tokens_decoder()
    ids = {text: pipeline.token_to_id(text) for text in named.values()}
    pipeline.add_special_tokens(
        [text for text, token in ids.items() if token is not None and token not in known]
    )
    tokenizer = PipelineTokenizer(pipeline)
    if source.options.get("add_bos_token") is True and not tokenizer.prefix_ids:
        tokenizer.prefix_ids = tuple(token_ids([ids.get(named.get("bos_token", ""))]))
    if source.options.get("add_eos_token") is True and not tokenizer.suffix_ids:
        tokenizer.suffix_ids = tuple(token_ids([ids.get(named.get("eos_token", ""))]))
    return tokenizer


def _from_qwen_ranks(source: TokenizerSource) -> Tokenizer:
    return RankTokenizer(_read(source, "qwen.tiktoken"), patterns.QWEN, _QWEN_SPECIALS, nfc=True)


def _from_kimi_ranks(source: TokenizerSource) -> Tokenizer:
    """Such a file does not say how text is cut, and only Kimi is known to use this name."""
    added = source.added()
    return RankTokenizer(
        _read(source, "tiktoken.model"),
        patterns.KIMI,
        {entry.content: token for token, entry in added.items()},
        nfc=False,
        ordinary={entry.content for entry in added.values() if not entry.special},
    )


def _read_model(source: TokenizerSource) -> bytes:
    model = source.files.read_whole("tokenizer.model", limits.TOKENIZER_BYTES)
    refuse_lfs_pointer(model, source.files.label("tokenizer.model"))
    return model


def _from_sentencepiece(source: TokenizerSource) -> Tokenizer:
    added, model = source.added(), _read_model(source)
    tokenizer = SentencePieceTokenizer(
        without_leading_space(model) if source.options.get("add_prefix_space") is False else model,
        {entry.content: token for token, entry in added.items()},
        ordinary={entry.content for entry in added.values() if not entry.special},
        strips_before={entry.content for entry in added.values() if entry.lstrip},
        strips_after={entry.content for entry in added.values() if entry.rstrip},
        space_after_special=source.options.get("legacy") is True,
    )

    def named(key: str, own: int) -> tuple[int, ...]:
        return tuple(token_ids([tokenizer.added.get(source.named_tokens().get(key, ""), own)]))

    if source.options.get("add_bos_token", source.family != "baichuan"):
        tokenizer.prefix_ids = named("bos_token", tokenizer.bos_id)
    if source.options.get("add_eos_token"):
        tokenizer.suffix_ids = named("eos_token", tokenizer.eos_id)
    return tokenizer


def _from_glm_model(source: TokenizerSource) -> Tokenizer:
    model = _read_model(source)
    tokenizer: Tokenizer
    if model.startswith(b"\n"):  # The tag of a sentencepiece model's first field.
        appended = (*_GLM_MASKS, "sop", "eop", *(_GLM_ROLES if _has_roles(source) else ()))
        tokenizer = SentencePieceTokenizer(model, {}, appended=appended, space_after_special=True)
    else:
        lines = _read(source, "tokenizer.model")
        tokenizer = RankTokenizer(lines, patterns.LLAMA3, _GLM4_SPECIALS, nfc=False)
    start = map(tokenizer.token_id, ("[gMASK]", "sop", "<sop>"))
    tokenizer.prefix_ids = tuple(token for token in start if token is not None)
    return tokenizer


def _has_roles(source: TokenizerSource) -> bool:
    """Whether this is ChatGLM3, which shares its vocabulary and config keys with ChatGLM2."""
    if "<|user|>" in str(source.options):
        return True
    if source.files.is_local(GLM_CODE):
        return "<|user|>" in _read(source, GLM_CODE)
    names = f"{source.files.name} {source.options.get('name_or_path')}"
    return "chatglm2" not in names.lower()
