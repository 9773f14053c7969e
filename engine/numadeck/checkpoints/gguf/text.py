"""The tokenizer, chat template and generation options inside a GGUF file."""

import struct
from collections.abc import Mapping, Sequence
from enum import IntEnum

import numpy as np
import tokenizers

from numadeck.checkpoints import limits
from numadeck.checkpoints.gguf.header import Strings
from numadeck.checkpoints.gguf.metadata import Metadata
from numadeck.checkpoints.gguf.tokenizer_kinds import KEY, PRE_TOKENIZERS
from numadeck.checkpoints.text import patterns
from numadeck.checkpoints.text.chat_formats import Transcript
from numadeck.checkpoints.text.model_text import ChatFormat, ModelText
from numadeck.checkpoints.text.options import sampling_defaults, token_ids, turn_end_ids
from numadeck.checkpoints.text.piece_tokenizers import SentencePieceTokenizer
from numadeck.checkpoints.text.pipeline_tokenizer import PipelineTokenizer, byte_level_pipeline
from numadeck.checkpoints.text.template import TemplateChat
from numadeck.checkpoints.text.tokenizer import Tokenizer
from numadeck.errors import CheckpointError
from numadeck.monitor import Monitor

NAMED_TOKENS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
SAMPLING_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


class TokenKind(IntEnum):
    """Token types, numbered alike in GGUF and sentencepiece."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


def load_text(metadata: Metadata, monitor: Monitor) -> ModelText:
    ends = (metadata.values.get(f"{KEY}{name}_token_id") for name in ("eos", "eot", "eom"))
    stop_ids = token_ids(ends)
    given = {
        key: metadata.values.get(f"general.sampling.{of}") for key, of in SAMPLING_KEYS.items()
    }
    # Stored as fp32, in which 0.7 is 0.699999988.
    given = {key: round(value, 6) for key, value in given.items() if isinstance(value, int | float)}
    sampling = sampling_defaults(given, monitor)
    if metadata.get(KEY + "model", str) not in {"llama", "gpt2"}:
        return ModelText(None, None, stop_ids, (), sampling, f"{metadata.label} has no tokenizer.")
    try:
        tokenizer = build_tokenizer(metadata)
    except Exception as error:  # The libraries raise plain exceptions for a bad vocabulary.
        reason = error.cause if isinstance(error, CheckpointError) else str(error).rstrip(".") + "."
        problem = f"The tokenizer in {metadata.label} is unusable: {reason}"
        monitor.warn(problem)
        return ModelText(None, None, stop_ids, (), sampling, problem)

    chat: ChatFormat = Transcript(tokenizer)
    if isinstance(template := metadata.values.get("tokenizer.chat_template"), str) and template:
        spellings = {
            f"{short}_token": tokenizer.decode(_named_id(metadata, name), skip_special=False)
            for short, name in NAMED_TOKENS.items()
        }
        chat = TemplateChat(template, tokenizer, spellings)
        # A generation config often stops at the end of a document too; GGUF keeps only one EOS.
        documents = map(tokenizer.token_id, ("<|endoftext|>", "<|end_of_text|>"))
        stop_ids |= turn_end_ids(tokenizer, template) | token_ids(documents)
    return ModelText(tokenizer, chat, stop_ids, (), sampling)


def _named_id(metadata: Metadata, name: str) -> tuple[int, ...]:
    return tuple(token_ids([metadata.values.get(f"{KEY}{name}_token_id")]))


def build_tokenizer(metadata: Metadata) -> Tokenizer:
    tokens = list(metadata.require(KEY + "tokens", Strings))
    stored = metadata.get(KEY + "token_type", np.ndarray)
    kinds = (
        [TokenKind.NORMAL] * len(tokens)
        if stored is None
        else list(map(TokenKind, stored.tolist()))
    )
    if len(kinds) != len(tokens):
        raise CheckpointError("it has not one type for each token.", limits.DAMAGED)
    if metadata.get(KEY + "model", str) == "llama":
        tokenizer, usually_bos = _sentencepiece(metadata, tokens, kinds), True
    else:
        pre = metadata.require(KEY + "pre", str)
        tokenizer = _byte_level(metadata, tokens, kinds, pre)
        usually_bos = PRE_TOKENIZERS[pre] in {patterns.LLAMA3, patterns.TEKKEN}
    if metadata.values.get(KEY + "add_bos_token", usually_bos):
        tokenizer.prefix_ids = _named_id(metadata, "bos")
    if metadata.values.get(KEY + "add_eos_token"):
        tokenizer.suffix_ids = _named_id(metadata, "eos")
    return tokenizer


def named_pipeline(
    vocabulary: Mapping[str, int], merges: Sequence[str], pre: str
) -> tokenizers.Tokenizer:
    """Byte-pair encoding behind the pre-tokenizer that llama.cpp calls `pre`."""
    pattern = PRE_TOKENIZERS[pre]
    pipeline = byte_level_pipeline(
        vocabulary,
        merges,
        pattern,
        split_digits=pre in {"smollm", "refact", "starcoder"},
        whole_words_first=pattern in {patterns.LLAMA3, patterns.TEKKEN},
    )
    if pattern == patterns.QWEN:
        pipeline.normalizer = tokenizers.normalizers.NFC()
    return pipeline


def _byte_level(
    metadata: Metadata, tokens: Sequence[str], kinds: Sequence[TokenKind], pre: str
) -> Tokenizer:
    vocabulary = {token: place for place, token in enumerate(tokens)}
    pipeline = named_pipeline(vocabulary, list(metadata.require(KEY + "merges", Strings)), pre)
    pipeline.add_tokens(
        [
            tokenizers.AddedToken(token, special=kind != TokenKind.USER_DEFINED, normalized=False)
            for token, kind in zip(tokens, kinds, strict=True)
            if kind in {TokenKind.UNKNOWN, TokenKind.CONTROL, TokenKind.USER_DEFINED}
        ]
    )
    tokenizer = PipelineTokenizer(pipeline)
    tokenizer.special_ids |= {place for place, kind in enumerate(kinds) if kind == TokenKind.UNUSED}
    return tokenizer


def _sentencepiece(metadata: Metadata, tokens: Sequence[str], kinds: list[TokenKind]) -> Tokenizer:
    """Rebuild the tokenizer.model that the vocabulary came from."""
    scores = metadata.require(KEY + "scores", np.ndarray).tolist()
    if len(set(scores)) == 1:  # Converted from tokenizer.json, where earlier tokens merge first.
        scores = [-place for place in range(len(tokens))]
    # Sentencepiece wants exactly one unknown token; some files pad with more.
    kinds = [TokenKind.UNUSED if kind == TokenKind.UNKNOWN else kind for kind in kinds]
    kinds[metadata.get(KEY + "unknown_token_id", int) or 0] = TokenKind.UNKNOWN
    fields, seen = [], set()
    for place, (token, score, kind) in enumerate(zip(tokens, scores, kinds, strict=True)):
        if not token or token in seen:  # Sentencepiece accepts neither.
            token, kind = f"[repeated {place}]", TokenKind.UNUSED
        seen.add(token)
        piece = _message(1, token.encode()) + b"\x15" + struct.pack("<f", score) + _number(3, kind)
        fields.append(_message(1, piece))
    byte_pairs, byte_fallback = _number(3, 2), _number(35, TokenKind.BYTE in kinds)
    space_first = _number(3, bool(metadata.values.get(KEY + "add_space_prefix", True)))
    keep_spaces = _number(4, False)
    fields += [_message(2, byte_pairs + byte_fallback), _message(3, space_first + keep_spaces)]
    return SentencePieceTokenizer(b"".join(fields), {})


def _number(field: int, value: int) -> bytes:
    """A protocol buffer's integer field."""
    return _varint(field << 3) + _varint(value)


def _message(field: int, content: bytes) -> bytes:
    return _varint(field << 3 | 2) + _varint(len(content)) + content


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)
