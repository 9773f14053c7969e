"""How many prompt tokens may join a step in which others are waiting for their next token."""

from collections import deque
from statistics import median

_TOKEN_TIMES = 4.0  # What such a step should take, in plain steps. Noise can nearly double it.
_FIRST_CHUNK = 12
_LEAST_CHUNK = 4


class ChunkBudget:
    """Follows measured times, since the cost of a prompt token depends on machine and depth."""

    def __init__(self) -> None:
        self._plain_s: deque[float] = deque(maxlen=5)
        self._replies = 0  # That `_plain_s` were measured with.
        self._chunk = _FIRST_CHUNK

    def tokens(self, replies: int) -> int:
        """0 asks for a step of decoding alone, to time it."""
        return self._chunk if self._plain_s and replies >= self._replies else 0

    def record(self, replies: int, prompt_tokens: int, seconds: float) -> None:
        if not replies or not prompt_tokens:
            self._chunk = _FIRST_CHUNK
        if replies and not prompt_tokens:
            if replies != self._replies:
                self._plain_s.clear()
            self._replies = replies
            self._plain_s.append(seconds)
        elif replies and self._plain_s:
            plain_s = median(self._plain_s)
            token_s = max(seconds - plain_s, 1e-9) / prompt_tokens
            affordable = (_TOKEN_TIMES - 1) * plain_s / token_s
            # A small chunk hides in the wait for memory, so it says little about a large one.
            self._chunk = max(_LEAST_CHUNK, int(min(affordable, 2 * prompt_tokens)))
