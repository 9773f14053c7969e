"""Tokenizers run by the `tokenizers` library: tokenizer.json, and byte-level vocabularies."""

import re
from collections.abc import Mapping, Sequence

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from numadeck.errors import PromptError
from numadeck.text.tokenizer import Tokenizer

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Byte-level vocabularies spell a visible byte as itself, and the others from U+0100 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + place): byte for place, byte in enumerate(sorted({*range(256)} - {*_VISIBLE}))
}


class PipelineTokenizer(Tokenizer):
    def __init__(self, pipeline: tokenizers.Tokenizer) -> None:
        pipeline.no_truncation()
        pipeline.no_padding()
        self.pipeline = pipeline
        self._added = pipeline.get_added_tokens_decoder()
        self.special_ids = frozenset(token for token, added in self._added.items() if added.special)
        self.size = max(pipeline.get_vocab_size(False), max(self._added, default=-1) + 1)
        decoder = bytes(pipeline.decoder.__getstate__()) if pipeline.decoder else b""
        self._byte_level = b'"ByteLevel"' in decoder
        self._byte_fallback = b'"ByteFallback"' in decoder
        framed = pipeline.encode("a")
        self._encode("a")  # A library that cannot do this fails now, where it is told from a file.
        inner = [place for place, added in enumerate(framed.special_tokens_mask) if not added]
        self.prefix_ids = tuple(framed.ids[: inner[0]] if inner else framed.ids)
        self.suffix_ids = tuple(framed.ids[inner[-1] + 1 :] if inner else ())
        pair, length = pipeline.encode("a", "a"), len(inner)
        start, stop = len(self.prefix_ids) + length, len(pair) - len(self.suffix_ids) - length
        self.between_ids = tuple(pair.ids[start:stop])
        self.marks_second = any(pair.type_ids)

    def token_id(self, spelling: str) -> int | None:
        token: int | None = self.pipeline.token_to_id(spelling)
        return token

    def _encode(self, text: str) -> list[int]:
        try:
            # The batch call releases the GIL, so cancel and telemetry get through.
            [encoded] = self.pipeline.encode_batch_fast([text], add_special_tokens=False)
        except Exception as error:  # The library raises nothing narrower.
            raise PromptError(f"The model's tokenizer cannot encode this text: {error}.") from None
        return list(encoded.ids)

    def _token_bytes(self, token: int, first: bool) -> bytes:
        spelling: str = self.pipeline.id_to_token(token) or ""
        if self._byte_level:
            if token in self._added or not all(letter in _BYTE_OF for letter in spelling):
                return spelling.encode()
            return bytes(_BYTE_OF[letter] for letter in spelling)
        if self._byte_fallback and (byte := _BYTE_TOKEN.fullmatch(spelling)):
            return bytes.fromhex(byte[1])
        # Decoding a token twice shows how it reads inside a text, whatever the decoder.
        alone: str = self.pipeline.decode([token], skip_special_tokens=False)
        twice: str = self.pipeline.decode([token, token], skip_special_tokens=False)
        return (alone if first else twice[len(alone) :]).encode()


def byte_level_pipeline(
    vocabulary: Mapping[str, int],
    merges: Sequence[str],
    cuts: Sequence[str] = (),
    *,
    whole_words_first: bool = False,
    add_prefix_space: bool = False,
) -> tokenizers.Tokenizer:
    """Byte-pair encoding of the pieces that the expressions `cuts` leave, or else GPT-2's."""
    pipeline = tokenizers.Tokenizer(
        models.BPE(dict(vocabulary), merge_pairs(merges), ignore_merges=whole_words_first)
    )
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space, use_regex=not cuts)
    pipeline.pre_tokenizer = pre_tokenizers.Sequence([*splits(cuts), to_bytes])
    pipeline.decoder = decoders.ByteLevel()
    return pipeline


def splits(cuts: Sequence[str]) -> list[pre_tokenizers.PreTokenizer]:
    return [pre_tokenizers.Split(tokenizers.Regex(cut), "isolated") for cut in cuts]


def merge_pairs(merges: Sequence[str]) -> list[tuple[str, str]]:
    return [(left, right) for left, _, right in (merge.partition(" ") for merge in merges)]
