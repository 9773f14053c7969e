"""What a model answers. Plain data, safe to import in the window."""

from collections.abc import Sequence
from typing import Literal

import msgspec

from numadeck.settings.chat import ToolCall

FinishReason = Literal["stop", "length"]


class TokenLogprob(msgspec.Struct, frozen=True):
    """A token's log-probability under the model, before temperature, penalty and filters."""

    token: int
    text: str
    logprob: float
    alternatives: tuple["TokenLogprob", ...] = ()  # The likeliest tokens, best first.


class ReplyStats(msgspec.Struct, frozen=True):
    """Counts and measured times of one reply. Time spent in the caller's loop is left out."""

    finish_reason: FinishReason
    prompt_tokens: int
    cached_tokens: int  # Prompt tokens that were already in the KV cache.
    generated_tokens: int  # Includes the model's end-of-reply token, if it came.
    first_token_s: float
    prefill_tps: float  # Over the prompt tokens that were not cached.
    decode_tps: float  # Over the tokens after the first; 0 when there were none.
    drafted_tokens: int = 0
    accepted_tokens: int = 0


class Piece(msgspec.Struct, frozen=True):
    """The next part of a reply. Only the last piece has `stats`.

    `text` can trail `tokens`: half a character, or the start of a stop string, is held back.
    """

    text: str
    tokens: tuple[int, ...] = ()
    logprobs: tuple[TokenLogprob, ...] = ()  # One for each token, when asked for.
    stats: ReplyStats | None = None
    reasoning: str = ""  # Unless a chat option is given, it stays in `text`, with its marks.
    tool_calls: tuple[ToolCall, ...] = ()  # Each comes whole, as soon as it is complete.


def joined(pieces: Sequence[Piece]) -> Piece:
    """A whole reply."""
    return Piece(
        "".join(piece.text for piece in pieces),
        tuple(each for piece in pieces for each in piece.tokens),
        tuple(each for piece in pieces for each in piece.logprobs),
        pieces[-1].stats,
        "".join(piece.reasoning for piece in pieces),
        tuple(each for piece in pieces for each in piece.tool_calls),
    )


class TokenNote(msgspec.Struct, frozen=True, array_like=True):
    """A token as the chat shades it. Those that spell one character together are one note."""

    text: str
    probability: float
    was_drafted: bool
    alternatives: tuple[tuple[str, float], ...]


class LabelScore(msgspec.Struct, frozen=True):
    label: str
    logit: float
    probability: float


class Reward(msgspec.Struct, frozen=True):
    """A reward head's verdict at every token.

    A score is the head's output or, if it has several, the probability of its last label.
    """

    tokens: tuple[str, ...]
    scores: tuple[float, ...]
    score: float  # The last token's, which judges the whole text.
    outputs: tuple[tuple[float, ...], ...]  # [tokens, labels], as the head gives them.
