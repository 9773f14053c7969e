"""Sentencepiece models and tiktoken ranks, whose special tokens are kept outside the library."""

import base64
import re
import unicodedata
from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence

from numadeck.errors import PromptError
from numadeck.text.piece_model import without_leading_space
from numadeck.text.tokenizer import Tokenizer, check_text


class PieceTokenizer(Tokenizer):
    """Cuts text at added tokens, and leaves what lies between to a library."""

    # The added tokens that swallow the white space on one side.
    _strips_before: Collection[str] = ()
    _strips_after: Collection[str] = ()

    def __init__(self, size: int, added: Mapping[str, int], ordinary: Collection[str] = ()) -> None:
        self.added = dict(added)
        self._spellings = {token: spelling for spelling, token in added.items()}
        self.size = max(size, max(self._spellings, default=-1) + 1)
        self.special_ids = frozenset(added[name] for name in added if name not in ordinary)
        # ChatGLM calls two of its specials "sop" and "eop", which also occur in "people".
        marks = [name for name in added if name and (name in ordinary or not name.isalpha())]
        longest_first = sorted(marks, key=len, reverse=True)
        self._marks = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def token_id(self, spelling: str) -> int | None:
        return self.added.get(spelling)

    def encode_plain(self, text: str) -> list[int]:
        """Ids for text that stays text, even where it spells a special token."""
        return self._encode_piece(check_text(text), first=True)

    def _encode(self, text: str) -> list[int]:
        pieces = self._marks.split(text)
        for place in range(1, len(pieces), 2):
            if pieces[place] in self._strips_before:
                pieces[place - 1] = pieces[place - 1].rstrip()
            if pieces[place] in self._strips_after:
                pieces[place + 1] = pieces[place + 1].lstrip()
        ids: list[int] = []
        for place, piece in enumerate(pieces):
            ids += [self.added[piece]] if place % 2 else self._encode_piece(piece, place == 0)
        return ids

    def _token_bytes(self, token: int, first: bool) -> bytes:
        spelling = self._spellings.get(token)
        return self._piece_bytes(token, first) if spelling is None else spelling.encode()

    @abstractmethod
    def _encode_piece(self, text: str, first: bool) -> list[int]: ...

    @abstractmethod
    def _piece_bytes(self, token: int, first: bool) -> bytes: ...


class SentencePieceTokenizer(PieceTokenizer):
    """`appended` specials take the ids after the model's own; `added` tokens bring theirs."""

    def __init__(
        self,
        model: bytes,
        added: Mapping[str, int],
        *,
        ordinary: Collection[str] = (),
        appended: Sequence[str] = (),
        strips_before: Collection[str] = (),
        strips_after: Collection[str] = (),
        space_after_special: bool = False,
    ) -> None:
        from sentencepiece import SentencePieceProcessor

        self.model = self._inner_model = SentencePieceProcessor(model_proto=model)
        if not space_after_special:
            self._inner_model = SentencePieceProcessor(model_proto=without_leading_space(model))
        self._strips_before, self._strips_after = strips_before, strips_after
        self._pieces: int = self.model.get_piece_size()
        self.adds_space = self.model.normalize("a").startswith("▁")
        self.bos_id: int = self.model.bos_id()
        self.eos_id: int = self.model.eos_id()
        own = {
            self.model.id_to_piece(token): token
            for token in range(self._pieces)
            if self.model.is_control(token) or self.model.is_unknown(token)
        }
        following = {name: self._pieces + place for place, name in enumerate(appended)}
        super().__init__(self._pieces, {**own, **added, **following}, ordinary)

    def _encode_piece(self, text: str, first: bool) -> list[int]:
        return list((self.model if first else self._inner_model).encode(text))

    def _piece_bytes(self, token: int, first: bool) -> bytes:
        if token >= self._pieces or self.model.is_unused(token):
            return b""
        piece: str = self.model.id_to_piece(token)
        if self.model.is_byte(token):
            return bytes.fromhex(piece[3:5])
        if first and self.adds_space:
            piece = piece.removeprefix("▁")
        return piece.replace("▁", " ").encode()


class RankTokenizer(PieceTokenizer):
    """A tiktoken file: on each line, a token's bytes in base64 and its rank."""

    def __init__(
        self,
        lines: str,
        pattern: str,
        specials: Sequence[str] | Mapping[str, int],
        nfc: bool,
        ordinary: Collection[str] = (),
    ) -> None:
        """Specials without ids of their own follow the ranks."""
        import tiktoken

        rows = (line.split() for line in lines.splitlines() if line.strip())
        ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in rows}
        # tiktoken panics on either of these.
        if sorted(ranks.values()) != list(range(len(ranks))):
            raise ValueError("its ranks have gaps or repeats")
        if any(bytes([byte]) not in ranks for byte in range(256)):
            raise ValueError("it lacks some single bytes")
        self._encoding = tiktoken.Encoding(
            "checkpoint", pat_str=pattern, mergeable_ranks=ranks, special_tokens={}
        )
        self._nfc = nfc
        added = {name: len(ranks) + place for place, name in enumerate(specials)}
        self._ranks = len(ranks)
        super().__init__(len(ranks), specials if isinstance(specials, Mapping) else added, ordinary)

    def _encode_piece(self, text: str, first: bool) -> list[int]:
        try:
            return self._encoding.encode(unicodedata.normalize("NFC", text) if self._nfc else text)
        except ValueError as error:
            raise PromptError(f"The model's tokenizer cannot encode this text: {error}.") from None

    def _piece_bytes(self, token: int, first: bool) -> bytes:
        return self._encoding.decode_single_token_bytes(token) if token < self._ranks else b""
