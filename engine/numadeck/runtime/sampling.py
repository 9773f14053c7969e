"""Chooses a token from logits. The arithmetic is native/sampling/, which runs without the GIL."""

import random
from collections import Counter
from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from numadeck import _native
from numadeck.arrays import Floats, TokenIds
from numadeck.errors import NumericError, PromptError
from numadeck.settings.sampling import Sampling

Indices = NDArray[np.intp]
# Token t is allowed if bit t % 32 of word t // 32 is set. Tokens beyond the last word are not.
TokenMask = NDArray[np.int32]

_GREEDY_BELOW = 1e-6
_LARGEST_COUNT = (1 << 31) - 1
_TIES = 16  # Tokens that may tie with the last of the top k, which then count too.
_MOST_LISTED = 512
_FASTEST_ISA = _native.supported_isas()[0]


class Sampler:
    """Applies the mask, the penalty, temperature, top-k, top-p and min-p, in transformers' order.

    It serves one reply, and one thread at a time. Every instruction set gives the same tokens.
    """

    def __init__(
        self, sampling: Sampling, prompt: Sequence[int], suppressed: Sequence[int] = ()
    ) -> None:
        is_greedy = sampling.temperature < _GREEDY_BELOW
        rules = partial(
            _native.Sampler,
            0.0 if is_greedy else float(sampling.temperature),
            min(int(sampling.top_k), _LARGEST_COUNT),
            float(sampling.top_p),
            float(sampling.min_p),
            float(sampling.repetition_penalty),
            [] if sampling.repetition_penalty == 1 else _possible(prompt),
        )
        self._suppressed = _possible(suppressed)
        self._native = rules(self._suppressed, _FASTEST_ISA)
        self._sampling, self._counts = sampling, Counter[int]()
        self._adjusts = any(
            (sampling.logit_bias, sampling.presence_penalty, sampling.frequency_penalty)
        )
        self._offsets: Floats | None = None
        # How many of the best logits decide a token, or 0 if all are needed.
        best = 1 if is_greedy else sampling.top_k
        is_plain = not self._adjusts and sampling.repetition_penalty == 1
        count = best + len(self._suppressed) + _TIES
        is_short = is_plain and sampling.logprobs is None and best > 0 and count <= _MOST_LISTED
        self.shortlist = count if is_short else 0
        self._among = rules([], _FASTEST_ISA) if is_short else self._native
        seed = None if sampling.seed is None else int(sampling.seed) % (1 << 64)
        self._draw = random.Random(seed).random  # Unlike NumPy's, the same in every version.
        # A token takes up to two draws. Those that it leaves are the next token's.
        self._draws = self._draw(), self._draw()

    def sample(self, logits: Floats, mask: TokenMask | None = None) -> int:
        """The next token, which from now on counts as seen."""
        if mask is not None:
            _check_mask(mask)
        token = self._choose(self._native, self._adjusted(logits), mask)
        if self._offsets is not None:
            self._counts[token] += 1
            is_new = self._counts[token] == 1
            self._offsets[token] -= (
                self._sampling.frequency_penalty + is_new * self._sampling.presence_penalty
            )
        return token

    def sample_among(self, tokens: TokenIds, logits: Floats) -> int:
        """The same token, from the logits of a `shortlist` of ascending tokens."""
        if self._suppressed:
            is_allowed = ~np.isin(tokens, self._suppressed)
            tokens, logits = tokens[is_allowed], logits[is_allowed]
        return int(tokens[self._choose(self._among, logits, None)])

    def _choose(self, rules: _native.Sampler, logits: Floats, mask: TokenMask | None) -> int:
        first, second = self._draws
        try:
            choice = rules.sample(logits, mask, first, second)
        except OverflowError:
            raise _not_finite() from None
        if choice is None:
            raise _no_token(logits, mask)
        token, used = choice
        if used:
            self._draws = second if used == 1 else self._draw(), self._draw()
        return token

    def candidates(self, logits: Floats, mask: TokenMask | None = None) -> tuple[Indices, Floats]:
        """The tokens that pass the filters, and their relative probabilities."""
        if mask is not None:
            _check_mask(mask)
        tokens, weights = self._native.candidates(self._adjusted(logits), mask)
        return np.array(tokens, np.intp), np.array(weights, np.float32)

    def _adjusted(self, logits: Floats) -> Floats:
        """With the biases, and the penalties for what the reply has used."""
        if not self._adjusts:
            return logits
        if self._offsets is None:
            self._offsets = np.zeros_like(logits)
            for token, bias in self._sampling.logit_bias:
                self._offsets[token : token + 1] += bias
        return logits + self._offsets


def top_tokens(scores: Floats, count: int) -> Indices:
    """The tokens that score at least the `count`-th best, ties included, in token order."""
    return np.array(_native.top_tokens(scores, count, _FASTEST_ISA), np.intp)


def log_softmax(logits: Floats) -> Floats:
    shifted: Floats = logits - logits.max(axis=-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return shifted


def _possible(tokens: Sequence[int]) -> list[int]:
    """A model's files may name tokens that no vocabulary has."""
    return [int(token) for token in set(tokens) if 0 <= token < _native.MAX_VOCABULARY]


def _check_mask(mask: TokenMask) -> None:
    # Any other array would be converted, and a row of booleans read as words.
    if mask.dtype != np.int32 or mask.ndim != 1:
        raise PromptError(
            f"A token mask cannot be {mask.dtype} of shape {mask.shape}.",
            "Give one row of int32 words, with a bit for each token.",
        )


def _not_finite() -> NumericError:
    return NumericError(
        "The scores of the next token are not finite.",
        "The weights may be damaged, or overflow this dtype; try bf16 or fp32.",
    )


def _no_token(logits: Floats, mask: TokenMask | None) -> NumericError | PromptError:
    if not np.isfinite(logits).any():
        return _not_finite()
    if mask is None:
        return PromptError(
            "Every token is suppressed.", "Shorten suppress_tokens in generation_config.json."
        )
    return PromptError(
        "The token mask allows no token that the model can produce.",
        "Loosen the constraint on the reply.",
    )
