"""Turns chosen tokens into the pieces of a reply."""

from collections.abc import Collection, Sequence

import numpy as np

from numadeck.arrays import Floats
from numadeck.protocol.results import Piece, TokenLogprob
from numadeck.runtime.decoding import Chosen, Decoding
from numadeck.runtime.sampling import log_softmax, top_tokens
from numadeck.text.stopping import StopFilter
from numadeck.text.tokenizer import Tokenizer


class ReplyText:
    """Decodes one reply as it grows. `after` is the raw prompt that it continues, if any."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        after: Sequence[int],
        hidden: Collection[int],
        stop_tokens: Collection[int],
        stop_strings: Sequence[str],
        alternatives: int | None,
    ) -> None:
        self._tokenizer = tokenizer
        self._decoder = tokenizer.stream(after, hidden)
        self._hidden = hidden
        self._stop_tokens = stop_tokens
        self._stops = StopFilter(stop_strings)
        self._alternatives = alternatives

    def piece(self, decoding: Decoding, chosen: Chosen) -> Piece:
        """What one step adds. Ends the decoding at a stop string."""
        text = ""
        for count, (token, _) in enumerate(chosen, 1):
            if token in self._stop_tokens or token in self._hidden:
                text += self._stops.push_hidden(self._tokenizer.spelling(token))
            else:
                text += self._stops.push(self._decoder.push(token))
            if self._stops.has_stopped:
                decoding.stop_before(len(chosen) - count)
                chosen = chosen[:count]
                break
        if decoding.finish_reason:
            text += self._stops.push(self._decoder.finish()) + self._stops.flush()
        logprobs: tuple[TokenLogprob, ...] = ()
        if (listed := self._alternatives) is not None:
            logprobs = tuple(describe_token(self._tokenizer, *each, listed) for each in chosen)
        stats = decoding.stats() if decoding.finish_reason else None
        return Piece(text, tuple(token for token, _ in chosen), logprobs, stats)


def describe_token(tokenizer: Tokenizer, token: int, logits: Floats, count: int) -> TokenLogprob:
    """With the `count` likeliest tokens."""
    values = log_softmax(logits)

    def describe(token: int, alternatives: tuple[TokenLogprob, ...] = ()) -> TokenLogprob:
        return TokenLogprob(token, tokenizer.spelling(token), float(values[token]), alternatives)

    if count == 0:
        return describe(token)
    best = top_tokens(values, min(count, len(values)))
    ranked = best[np.argsort(-values[best], kind="stable")][:count]
    return describe(token, tuple(map(describe, ranked.tolist())))
