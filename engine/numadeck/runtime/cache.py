"""The model's one KV cache, and the tokens that it holds."""

from collections.abc import Sequence

from numadeck.architectures.rope import cache_survives
from numadeck.backends.backend import Backend, Output
from numadeck.errors import FitError
from numadeck.monitor import Monitor


class PrefixCache:
    """Remembers what a sequence has read, so that a shared prefix is read only once.

    The load plan has room for one sequence, so every use of a model goes through this one.
    """

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.sequence = backend.new_sequence()
        self._tokens: list[int] = []

    def rewind_for(self, prompt: Sequence[int]) -> int:
        """Keep what `prompt` starts with, short of its last token, and say how much that is."""
        most = min(len(self._tokens), len(prompt) - 1)
        kept = next((at for at in range(most) if self._tokens[at] != prompt[at]), most)
        if kept > 0 and not self.survives(len(prompt), is_prompt=True):
            kept = 0
        self.rollback(max(kept, 0))
        return self.sequence.length

    def rollback(self, length: int) -> None:
        self.sequence.rollback(length)
        del self._tokens[length:]

    def extend(
        self,
        tokens: Sequence[int],
        monitor: Monitor,
        *,
        logits_at: Sequence[int] = (-1,),
        hidden: bool = False,
        is_prompt: bool = False,
    ) -> Output:
        """Read more tokens. After a cancel, the batches that finished stay cached."""
        start = self.sequence.length
        try:
            return self.backend.forward(
                self.sequence,
                tokens,
                logits_at=logits_at,
                hidden=hidden,
                is_prompt=is_prompt,
                monitor=monitor,
            )
        except MemoryError:
            cause = f"Memory ran out while reading {len(tokens):,} tokens."
            raise FitError(cause, "Shorten the input, or use a smaller batch.") from None
        finally:
            self._tokens.extend(tokens[: self.sequence.length - start])

    def survives(self, length: int, *, is_prompt: bool) -> bool:
        """Some rope scalings change with the length, which makes cached keys stale."""
        cached = self.sequence.length, self.sequence.prompt_length
        return cache_survives(self.backend.program, *cached, length, is_prompt)
