"""Extends a prompt token by token, verifying drafted tokens in batches."""

import time
from collections.abc import Collection, Iterator, Sequence

from numadeck.arrays import Floats
from numadeck.errors import ContextError, PromptError
from numadeck.monitor import Monitor
from numadeck.protocol.results import FinishReason, ReplyStats
from numadeck.runtime.cache import PrefixCache
from numadeck.runtime.drafter import Drafter
from numadeck.runtime.meter import Meter
from numadeck.runtime.sampling import Sampler
from numadeck.settings.sampling import Sampling


class Decoding:
    """One reply's tokens. It holds no backend, so an abandoned reply keeps no weights alive."""

    def __init__(
        self,
        prompt: Sequence[int],
        sampling: Sampling,
        *,
        context: int,
        vocabulary: int,
        stop_tokens: Collection[int],
        suppressed: Collection[int],
        meter: Meter,
    ) -> None:
        if not prompt:
            raise PromptError("The prompt has no tokens.", "Give some text to continue.")
        if len(prompt) >= context:
            raise ContextError(
                f"The prompt has {len(prompt):,} tokens, which leaves no room for a reply in the "
                f"context of {context:,}.",
                "Shorten the prompt or load the model with a larger context.",
            )
        self._tokens = list(prompt)
        self._prompt_length = len(prompt)
        self._end = context
        if sampling.max_tokens is not None:
            self._end = min(context, len(prompt) + sampling.max_tokens)
        self._vocabulary = vocabulary
        self._stop_tokens = stop_tokens
        self._sampler = Sampler(sampling, prompt, sorted(suppressed))
        self._meter = Meter(meter)
        self._hidden: Floats | None = None
        self._cached = 0
        self._first_token_s = 0.0
        self.finish_reason: FinishReason | None = "length" if sampling.max_tokens == 0 else None

    def step(
        self, cache: PrefixCache, drafter: Drafter | None, is_continuing: bool, monitor: Monitor
    ) -> list[tuple[int, Floats]]:
        """One or more new tokens, each with the logits that it was chosen from."""
        started = time.perf_counter()
        wants_hidden = drafter is not None and drafter.needs_hidden
        if not is_continuing or not cache.survives(len(self._tokens), is_prompt=False):
            return self._read_prompt(cache, wants_hidden, started, monitor)
        limit = min(self._end - len(self._tokens), cache.backend.plan.batch) - 1
        draft = (
            drafter.propose(self._tokens, self._hidden, limit, monitor) if drafter and limit else []
        )
        inputs = [self._tokens[-1], *draft]
        output = cache.extend(inputs, monitor, logits_at=range(len(inputs)), hidden=wants_hidden)
        chosen = list(self._choose(output.logits, draft))
        cache.rollback(len(self._tokens) - 1)
        if output.hidden is not None:
            self._hidden = output.hidden[len(chosen) - 1]
        seconds = time.perf_counter() - started
        self._meter.decoded(len(chosen), seconds, len(draft), len(chosen) - 1)
        if drafter:
            drafter.record(len(draft), len(chosen) - 1, seconds)
        return chosen

    def stop_before(self, unused: int) -> None:
        """End the reply at a stop string, without the last `unused` tokens."""
        del self._tokens[len(self._tokens) - unused :]
        self.finish_reason = "stop"

    def stats(self) -> ReplyStats:
        assert self.finish_reason is not None
        totals = self._meter.totals
        return ReplyStats(
            finish_reason=self.finish_reason,
            prompt_tokens=self._prompt_length,
            cached_tokens=self._cached,
            generated_tokens=len(self._tokens) - self._prompt_length,
            first_token_s=self._first_token_s,
            prefill_tps=totals.prefill_tps or 0.0,
            decode_tps=totals.decode_tps or 0.0,
            drafted_tokens=totals.drafted_tokens,
            accepted_tokens=totals.accepted_tokens,
        )

    def _read_prompt(
        self, cache: PrefixCache, wants_hidden: bool, started: float, monitor: Monitor
    ) -> list[tuple[int, Floats]]:
        """Also resumes a reply whose cache has gone stale, or was used by another caller."""
        is_first = len(self._tokens) == self._prompt_length
        kept = cache.rewind_for(self._tokens)
        unread = self._tokens[kept:]
        output = cache.extend(unread, monitor, hidden=wants_hidden, is_prompt=True)
        self._hidden = None if output.hidden is None else output.hidden[-1].copy()
        self._meter.prefilled(len(unread), time.perf_counter() - started)
        chosen = list(self._choose(output.logits, []))
        if is_first:
            self._cached, self._first_token_s = kept, time.perf_counter() - started
        return chosen

    def _choose(self, logits: Floats, draft: list[int]) -> Iterator[tuple[int, Floats]]:
        """Samples on for as long as the draft guessed the sample.

        Every token is the target's own draw, so drafting changes neither the distribution nor
        the text for a seed.
        """
        # Rows beyond the tokenizer's vocabulary are padding, with no text.
        for row, guess in zip(logits[:, : self._vocabulary], [*draft, None], strict=True):
            token = self._sampler.sample(row)
            self._tokens.append(token)
            if token in self._stop_tokens:
                self.finish_reason = "stop"
            elif len(self._tokens) == self._end:
                self.finish_reason = "length"
            yield token, row
            if self.finish_reason or token != guess:
                return
