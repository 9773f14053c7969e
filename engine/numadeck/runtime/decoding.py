"""A request that extends its prompt token by token, verifying drafted tokens together."""

import time
from collections.abc import Callable, Collection, Sequence
from typing import Protocol

from numadeck.arrays import Floats
from numadeck.backends.batch import Output
from numadeck.errors import ContextError, PromptError
from numadeck.protocol.results import FinishReason, Piece, ReplyStats
from numadeck.runtime.requests import Request
from numadeck.runtime.sampling import Sampler, TokenMask
from numadeck.settings.sampling import Sampling

Chosen = Sequence[tuple[int, Floats]]  # Tokens, each with the logits that it was chosen from.
# Given the reply's tokens so far, those that may come next. It runs on the scheduler's thread.
Constraint = Callable[[Sequence[int]], TokenMask | None]


class PieceMaker(Protocol):
    def piece(self, decoding: "Decoding", chosen: Chosen) -> Piece: ...


def require_room_for_reply(prompt: Sequence[int], context: int) -> None:
    if not prompt:
        raise PromptError("The prompt has no tokens.", "Give some text to continue.")
    if len(prompt) >= context:
        raise ContextError(
            f"The prompt has {len(prompt):,} tokens, which leaves no room for a reply in the "
            f"context of {context:,}.",
            "Shorten the prompt or load the model with a larger context.",
        )


class Decoding(Request[Piece]):
    """One reply. It holds no backend, so an abandoned reply keeps no weights alive."""

    is_reply = True

    def __init__(
        self,
        prompt: Sequence[int],
        sampling: Sampling,
        text: PieceMaker,
        *,
        context: int,
        vocabulary: int,
        stop_tokens: Collection[int] = (),
        suppressed: Collection[int] = (),
        constraint: Constraint | None = None,
    ) -> None:
        super().__init__(prompt)
        self._end = context
        if sampling.max_tokens is not None:
            self._end = min(context, len(prompt) + sampling.max_tokens)
        self._text = text
        self._constraint = constraint
        self._vocabulary = vocabulary
        self._stop_tokens = stop_tokens
        self._sampler = Sampler(sampling, prompt, sorted(suppressed))
        if constraint is None and (count := self._sampler.shortlist):
            self.shortlist = count, vocabulary
        self._chosen: list[tuple[int, Floats]] = []
        self._first_token_s = 0.0
        self.hidden: Floats | None = None  # The state that predicted the last token.
        self.last_chosen = 0  # How many tokens the latest step added.
        self.finish_reason: FinishReason | None = None
        self.is_over: Callable[[Sequence[int]], bool] | None = None  # Ends it, given all tokens.
        self.sampled_ns = 0, 0  # From when to when the latest token was drawn.
        if sampling.max_tokens == 0:
            self._finish("length")

    @property
    def skippable(self) -> int:
        return len(self.tokens) - 1

    @property
    def room(self) -> int:
        """How many more tokens the reply may have."""
        return self._end - len(self.tokens)

    def logit_rows(self, position: int, count: int) -> Sequence[int]:
        return range(min(self.skippable - position, count), count)

    def absorb(self, position: int, inputs: list[int], output: Output) -> int:
        """Samples on for as long as the draft, which ends the inputs, guessed the sample.

        Every token is the target's own draw, so drafting changes neither the distribution nor
        the text for a seed.
        """
        known = len(self.tokens) - position
        if known > len(inputs):
            return len(inputs)
        # Rows beyond the tokenizer's vocabulary are padding, with no text.
        rows = output.logits[:, : self._vocabulary]
        for at, (row, guess) in enumerate(zip(rows, [*inputs[known:], None], strict=True)):
            mask = self._constraint(self.tokens[self.prompt_length :]) if self._constraint else None
            started = time.perf_counter_ns()
            if output.tokens is None:
                token = self._sampler.sample(row, mask)
            else:
                token = self._sampler.sample_among(output.tokens[at], row)
            self.sampled_ns = started, time.perf_counter_ns()
            self.tokens.append(token)
            self._chosen.append((token, row))
            if token in self._stop_tokens or (self.is_over and self.is_over(self.tokens)):
                self._finish("stop")
            elif self.room == 0:
                self._finish("length")
            if self.is_done or token != guess:
                break
        if not self.last_chosen and self.started_at is not None:
            self._first_token_s = time.perf_counter() - self.started_at
        self.last_chosen = len(self._chosen)
        accepted = known + self.last_chosen - 1
        if output.hidden is not None:
            self.hidden = output.hidden[accepted - 1].copy()
        return accepted

    def deliver(self) -> None:
        if self._chosen or self.is_done:
            chosen, self._chosen = self._chosen, []
            self._send(self._text.piece(self, chosen))

    def stop_before(self, unused: int) -> None:
        """End the reply at a stop string, without the last `unused` tokens."""
        del self.tokens[len(self.tokens) - unused :]
        self._finish("stop")

    def stats(self) -> ReplyStats:
        assert self.finish_reason is not None
        totals = self.meter.totals
        return ReplyStats(
            finish_reason=self.finish_reason,
            prompt_tokens=self.prompt_length,
            cached_tokens=self.cached_tokens,
            generated_tokens=len(self.tokens) - self.prompt_length,
            first_token_s=self._first_token_s,
            prefill_tps=totals.prefill_tps or 0.0,
            decode_tps=totals.decode_tps or 0.0,
            drafted_tokens=totals.drafted_tokens,
            accepted_tokens=totals.accepted_tokens,
        )

    def _finish(self, reason: FinishReason) -> None:
        self.finish_reason, self.is_done = reason, True
