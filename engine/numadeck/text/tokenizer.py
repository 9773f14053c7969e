"""Text to token ids and back, whatever library stands behind it."""

import codecs
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property

from numadeck import limits
from numadeck.errors import ContextError, PromptError
from numadeck.text.marks import structures_reply

_SLICE_CHARACTERS = 50_000
_COUNTED_CHARACTERS = 200_000


class Tokenizer(ABC):
    size: int  # One more than the highest id. The model's vocabulary may be larger.
    special_ids: frozenset[int]
    prefix_ids: tuple[int, ...] = ()  # What a raw prompt starts with, such as BOS.
    suffix_ids: tuple[int, ...] = ()
    between_ids: tuple[int, ...] = ()  # The two texts of a pair.
    marks_second = False  # Whether the model is told which tokens are of the second text.

    def encode(self, text: str, add_special: bool = True) -> list[int]:
        """Ids for text in which special tokens may be spelled out. Never truncates."""
        ids = self._encode(check_text(text))
        if not add_special:
            return ids
        spelled_out = tuple(ids[: len(self.prefix_ids)]) == self.prefix_ids
        return [*(() if spelled_out else self.prefix_ids), *ids, *self.suffix_ids]

    def encode_pair(self, first: str, second: str) -> tuple[list[int], int | None]:
        """The ids, and where the second text begins if the model is told."""
        lead = [*self.prefix_ids, *self.encode(first, add_special=False), *self.between_ids]
        ids = [*lead, *self.encode(second, add_special=False), *self.suffix_ids]
        return ids, len(lead) if self.marks_second else None

    def check_room(self, text: str, context: int) -> None:
        """Refuse a text far beyond `context` early: encoding takes hundreds of bytes a letter."""
        if len(check_text(text)) <= _SLICE_CHARACTERS:
            return
        count = 0
        for start in range(0, len(text), _SLICE_CHARACTERS):
            count += len(self._encode(text[start : start + _SLICE_CHARACTERS]))
            if count > 2 * context:  # A cut can add a few tokens, so close calls are not made here.
                raise ContextError(
                    f"The prompt has far more tokens than the context of {context:,} holds.",
                    "Shorten the prompt or load the model with a larger context.",
                )

    def count(self, text: str) -> tuple[int, bool]:
        """Its tokens, and whether that is exact: a long text is cut, which can add a few."""
        starts = range(0, len(check_text(text)), _COUNTED_CHARACTERS)
        counts = [len(self._encode(text[at : at + _COUNTED_CHARACTERS])) for at in starts]
        return sum(counts), len(counts) < 2

    def decode(self, ids: Iterable[int], skip_special: bool = True) -> str:
        stream = StreamDecoder(self, self.special_ids if skip_special else (), continues=False)
        return "".join(map(stream.push, ids)) + stream.finish()

    def stream(
        self, after: Sequence[int] = (), hidden: Collection[int] | None = None
    ) -> "StreamDecoder":
        """Decode a reply token by token. `after` is the raw prompt that it continues, if any."""
        continues = any(token not in self.special_ids for token in after)
        return StreamDecoder(self, self.hidden_ids if hidden is None else hidden, continues)

    @cached_property
    def hidden_ids(self) -> frozenset[int]:
        """The special tokens that a reply leaves out: all but the marks of reasoning and tools."""
        return frozenset(at for at in self.special_ids if not structures_reply(self.spelling(at)))

    def spelling(self, token: int) -> str:
        """One token alone. Part of a character shows as its escaped bytes."""
        return self.token_bytes(token).decode(errors="backslashreplace")

    def token_bytes(self, token: int, first: bool = False) -> bytes:
        """A token's part of the UTF-8 text. As the `first`, it may lose a leading space."""
        return self._token_bytes(int(token), first) if 0 <= token < self.size else b""

    @abstractmethod
    def token_id(self, spelling: str) -> int | None:
        """The id of a special token."""

    @abstractmethod
    def _encode(self, text: str) -> list[int]: ...

    @abstractmethod
    def _token_bytes(self, token: int, first: bool) -> bytes: ...


class StreamDecoder:
    """Gives each character as soon as its last byte arrives, at a constant cost per token."""

    def __init__(self, tokenizer: Tokenizer, skipped: Collection[int], continues: bool) -> None:
        self._tokenizer = tokenizer
        self._skipped = skipped
        self._first = not continues
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    def push(self, token: int) -> str:
        if token in self._skipped or not 0 <= token < self._tokenizer.size:
            return ""
        data = self._tokenizer.token_bytes(token, self._first)
        self._first = False
        return self._utf8.decode(data)

    def finish(self) -> str:
        """What stands for a character that was left incomplete."""
        return self._utf8.decode(b"", final=True)


def check_text(text: str) -> str:
    if len(text) > limits.TEXT_CHARACTERS:
        raise PromptError(
            f"The text has {len(text):,} characters; the limit is {limits.TEXT_CHARACTERS:,}.",
            "Shorten it.",
        )
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise PromptError(
            f"The text is not valid Unicode at character {error.start + 1:,}.", "Send it as UTF-8."
        ) from None
    return text
