"""A tiny vocabulary for each tokenizer library. One that fails on it is at fault, not a file."""

import base64
from collections.abc import Callable

import tokenizers

from numadeck.libraries import require_working
from numadeck.text import patterns
from numadeck.text.piece_model import TokenKind, piece_model
from numadeck.text.piece_tokenizers import RankTokenizer, SentencePieceTokenizer
from numadeck.text.pipeline_tokenizer import PipelineTokenizer, byte_level_pipeline
from numadeck.text.tokenizer import Tokenizer


def _pipeline() -> Tokenizer:
    pipeline = byte_level_pipeline({"a": 0, "b": 1, "ab": 2}, ["a b"], [patterns.QWEN])
    pipeline.add_tokens([tokenizers.AddedToken("<end>", special=True)])
    return PipelineTokenizer(tokenizers.Tokenizer.from_str(pipeline.to_str()))


def _pieces() -> Tokenizer:
    pieces = [(text, TokenKind.NORMAL, 0.0) for text in ("a", "b", "ab")]
    marks = [("<end>", TokenKind.CONTROL, 0.0), ("<unk>", TokenKind.UNKNOWN, 0.0)]
    return SentencePieceTokenizer(piece_model([*pieces, *marks], space_first=False), {})


def _ranks() -> Tokenizer:
    tokens = [*(bytes([byte]) for byte in range(256)), b"ab"]
    lines = (f"{base64.b64encode(token).decode()} {rank}" for rank, token in enumerate(tokens))
    return RankTokenizer("\n".join(lines), patterns.QWEN, ["<end>"], nfc=False)


SAMPLES: dict[str, Callable[[], Tokenizer]] = {
    "tokenizers": _pipeline,
    "sentencepiece": _pieces,
    "tiktoken": _ranks,
}


def require_tokenizing(library: str) -> None:
    def round_trip() -> None:
        tokenizer = SAMPLES[library]()
        ids = tokenizer.encode("aba<end>")
        if (len(ids), tokenizer.decode(ids)) != (3, "aba"):
            raise ValueError(f"it cuts a sample text into {ids}")

    require_working(library, round_trip)
