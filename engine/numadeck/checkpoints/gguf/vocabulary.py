"""The tokenizer that a GGUF file's vocabulary stands for. It gives llama.cpp's ids."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from numadeck import limits
from numadeck.checkpoints.gguf.header import Strings
from numadeck.checkpoints.gguf.metadata import Metadata
from numadeck.checkpoints.gguf.tokenizer_kinds import KEY, PRE_TOKENIZERS, pre_tokenizer_name
from numadeck.checkpoints.text.options import token_ids
from numadeck.errors import CheckpointError
from numadeck.text.marks import ending_marks
from numadeck.text.piece_model import Piece, TokenKind, piece_model
from numadeck.text.piece_tokenizers import SentencePieceTokenizer
from numadeck.text.pipeline_tokenizer import (
    PipelineTokenizer,
    byte_level_pipeline,
    merge_pairs,
    splits,
)
from numadeck.text.tokenizer import Tokenizer

_SET_APART = {TokenKind.UNKNOWN, TokenKind.CONTROL, TokenKind.USER_DEFINED}
_USUAL_IDS = {
    "llama": {"unknown": 0, "bos": 1, "eos": 2},
    "t5": {"unknown": 3, "bos": 0, "eos": 2},  # XLM-RoBERTa is the only family that has it.
    "bert": {"unknown": 100, "bos": 101, "seperator": 102},  # GGUF's own spelling.
}


def named_id(metadata: Metadata, name: str) -> tuple[int, ...]:
    """The file's "bos" token or the like, if it has one."""
    usual = _USUAL_IDS.get(str(metadata.values.get(KEY + "model")), {}).get(name)
    return tuple(token_ids([metadata.values.get(f"{KEY}{name}_token_id", usual)]))


def library_for(metadata: Metadata) -> str:
    return "sentencepiece" if metadata.get(KEY + "model", str) == "llama" else "tokenizers"


def build_tokenizer(metadata: Metadata) -> Tokenizer:
    tokens = list(metadata.require(KEY + "tokens", Strings))
    kinds, model = _kinds(metadata, tokens), metadata.get(KEY + "model", str)
    if model == "llama":
        tokenizer, usually_bos = _sentencepiece(metadata, tokens, kinds), True
    elif model == "bert":
        tokenizer = _set_apart(_word_pieces(metadata, tokens, kinds), tokens, kinds)
        usually_bos = True
        tokenizer.between_ids = tokenizer.suffix_ids = named_id(metadata, "seperator")
    elif model == "t5":
        tokenizer, usually_bos = _set_apart(_unigrams(metadata, tokens), tokens, kinds), True
        tokenizer.suffix_ids = named_id(metadata, "eos")
    else:
        pre = pre_tokenizer_name(metadata) or ""
        vocabulary = {token: place for place, token in enumerate(tokens)}
        pipeline = named_pipeline(vocabulary, list(metadata.require(KEY + "merges", Strings)), pre)
        if metadata.values.get(KEY + "metaspace.prepend_scheme") == "first":
            first = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
            pipeline.pre_tokenizer = pre_tokenizers.Sequence([first, pipeline.pre_tokenizer])
        tokenizer, usually_bos = _set_apart(pipeline, tokens, kinds), PRE_TOKENIZERS[pre].adds_bos
    # Early Gemma 4 files wrongly say that they take no BOS.
    if metadata.values.get(KEY + "add_bos_token", usually_bos) or model == "gemma4":
        tokenizer.prefix_ids = named_id(metadata, "bos")
    if metadata.values.get(KEY + "add_eos_token") and model != "bert":
        tokenizer.suffix_ids = named_id(metadata, "eos")
    if model == "t5" or pre_tokenizer_name(metadata) == "roberta-bpe":
        tokenizer.between_ids = tokenizer.suffix_ids * 2
    tokenizer.marks_second = model == "bert"
    return tokenizer


def named_pipeline(
    vocabulary: Mapping[str, int], merges: Sequence[str], pre: str
) -> tokenizers.Tokenizer:
    """Byte-pair encoding behind the pre-tokenizer that llama.cpp calls `pre`."""
    kind = PRE_TOKENIZERS[pre]
    if kind.byte_level:
        return byte_level_pipeline(
            vocabulary, merges, kind.cuts, whole_words_first=kind.whole_words_first
        )
    model = models.BPE(dict(vocabulary), merge_pairs(merges), byte_fallback=True)
    pipeline = tokenizers.Tokenizer(model)
    pipeline.normalizer = normalizers.Replace(" ", "▁")
    pipeline.pre_tokenizer = pre_tokenizers.Sequence(splits(kind.cuts))
    pipeline.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    return pipeline


def _kinds(metadata: Metadata, tokens: Sequence[str]) -> list[TokenKind]:
    stored = metadata.get(KEY + "token_type", np.ndarray)
    if stored is not None and len(stored) != len(tokens):
        raise CheckpointError("it has not one type for each token.", limits.DAMAGED)
    codes = [TokenKind.NORMAL] * len(tokens) if stored is None else stored.tolist()
    kinds = [TokenKind(code or TokenKind.NORMAL) for code in codes]  # 0 is "undefined".
    # Converters often give these another type, and llama.cpp knows them by their spelling.
    ends = ending_marks(frozenset(tokens).__contains__)
    pairs = zip(tokens, kinds, strict=True)
    return [TokenKind.CONTROL if token in ends else kind for token, kind in pairs]


def _set_apart(
    pipeline: tokenizers.Tokenizer, tokens: Sequence[str], kinds: Sequence[TokenKind]
) -> Tokenizer:
    pipeline.add_tokens(
        [
            tokenizers.AddedToken(token, special=kind != TokenKind.USER_DEFINED, normalized=False)
            for token, kind in zip(tokens, kinds, strict=True)
            if kind in _SET_APART
        ]
    )
    tokenizer = PipelineTokenizer(pipeline)
    tokenizer.special_ids |= {place for place, kind in enumerate(kinds) if kind == TokenKind.UNUSED}
    return tokenizer


def _word_pieces(
    metadata: Metadata, tokens: Sequence[str], kinds: Sequence[TokenKind]
) -> tokenizers.Tokenizer:
    """GGUF marks the pieces that start a word, where WordPiece marks those that continue one."""
    vocabulary = {
        token if kind in _SET_APART else token[1:] if token[:1] == "▁" else f"##{token}": place
        for place, (token, kind) in enumerate(zip(tokens, kinds, strict=True))
    }
    [unknown] = named_id(metadata, "unknown")
    pipeline = tokenizers.Tokenizer(models.WordPiece(vocabulary, unk_token=tokens[unknown]))
    lowercase = bool(metadata.values.get(KEY + "normalizer.lowercase", True))
    strips = bool(metadata.values.get(KEY + "normalizer.strip_accents", lowercase))
    pipeline.normalizer = normalizers.BertNormalizer(strip_accents=strips, lowercase=lowercase)
    pipeline.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    pipeline.decoder = decoders.WordPiece(cleanup=False)
    return pipeline


def _unigrams(metadata: Metadata, tokens: Sequence[str]) -> tokenizers.Tokenizer:
    scores = metadata.require(KEY + "scores", np.ndarray).tolist()
    [unknown] = named_id(metadata, "unknown")
    pipeline = tokenizers.Tokenizer(models.Unigram(list(zip(tokens, scores, strict=True)), unknown))
    steps: list[normalizers.Normalizer] = []
    if (table := metadata.get(KEY + "precompiled_charsmap", np.ndarray)) is not None:
        steps.append(normalizers.Precompiled(table.tobytes()))
    if metadata.values.get(KEY + "remove_extra_whitespaces"):
        steps += [normalizers.Replace(tokenizers.Regex(" +"), " "), normalizers.Strip()]
    pipeline.normalizer = normalizers.Sequence(steps)
    scheme = "always" if metadata.values.get(KEY + "add_space_prefix", True) else "never"
    pipeline.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme)
    pipeline.decoder = decoders.Metaspace(prepend_scheme=scheme)
    return pipeline


def _sentencepiece(metadata: Metadata, tokens: Sequence[str], kinds: list[TokenKind]) -> Tokenizer:
    """Rebuild the tokenizer.model that the vocabulary came from."""
    scores = metadata.require(KEY + "scores", np.ndarray).tolist()
    if len(set(scores)) == 1:  # Converted from tokenizer.json, where earlier tokens merge first.
        scores = [-place for place in range(len(tokens))]
    # Sentencepiece wants exactly one unknown token; some files pad with more.
    kinds = [TokenKind.UNUSED if kind == TokenKind.UNKNOWN else kind for kind in kinds]
    kinds[metadata.get(KEY + "unknown_token_id", int) or 0] = TokenKind.UNKNOWN
    pieces: list[Piece] = []
    seen = set()
    for place, (token, kind, score) in enumerate(zip(tokens, kinds, scores, strict=True)):
        if not token or token in seen:  # Sentencepiece accepts neither.
            token, kind = f"[repeated {place}]", TokenKind.UNUSED
        seen.add(token)
        pieces.append((token, kind, score))
    apart = {token: place for place, (token, kind, _) in enumerate(pieces) if kind in _SET_APART}
    # No key holds this habit of Phi-3's tokens, so llama.cpp goes by the model's name.
    is_phi3 = re.search("phi-?3", str(metadata.values.get("general.name")), re.IGNORECASE)
    return SentencePieceTokenizer(
        piece_model(pieces, bool(metadata.values.get(KEY + "add_space_prefix", True))),
        apart,
        ordinary={token for token, kind, _ in pieces if kind == TokenKind.USER_DEFINED},
        strips_after=apart.keys() - {"<unk>", "<s>", "<|endoftext|>"} if is_phi3 else (),
        space_after_special=True,
    )
