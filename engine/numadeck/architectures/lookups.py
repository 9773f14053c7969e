"""Tables that are only looked up. They stay in their files, and a step is given their rows."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int64]


@dataclass(frozen=True, slots=True)
class Ngrams:
    """Hashes the last 2, 3, … tokens. Each length has the same number of heads, and each head
    has its own stretch of the table."""

    multipliers: tuple[int, ...]  # For the token itself, then for each one before it.
    sizes: tuple[int, ...]
    offsets: tuple[int, ...]
    boundary: int  # The token that ends a text, and stands in for all that came before it.
    # The tensors that state the first three, in checkpoints that have them.
    stored: tuple[str, ...] = ()

    @property
    def reach(self) -> int:
        return len(self.multipliers) - 1

    def rows(self, tokens: Ids, count: int) -> Ids:
        """[count, heads], for the last `count` of the tokens."""
        padded = np.concatenate([np.full(self.reach, self.boundary), tokens])
        end, is_cut = len(padded), np.zeros(count, bool)
        mixed, hashes = padded[end - count :] * self.multipliers[0], []
        for back, multiplier in enumerate(self.multipliers[1:], 1):
            earlier = padded[end - count - back : end - back]
            is_cut |= earlier == self.boundary
            mixed = mixed ^ np.where(is_cut, self.boundary, earlier) * multiplier
            hashes.append(mixed)
        by_head = np.repeat(np.stack(hashes, 1), len(self.sizes) // self.reach, axis=1)
        rows: Ids = by_head % np.array(self.sizes) + np.array(self.offsets)
        return rows


@dataclass(frozen=True, slots=True)
class Lookup:
    """A token's rows, joined and scaled, are divided evenly among the `targets`."""

    name: str  # For display.
    tensors: tuple[str, ...]  # One below the other, they make the table.
    shape: tuple[int, int]
    targets: tuple[str, ...]
    # Which row a token takes. "text" is 0 in the first text of a pair, and 1 in the second.
    key: Literal["token", "text"] | Ngrams = "token"
    scale: float = 1.0
    below: int | None = None  # If the values are indices, their limit.

    @property
    def reach(self) -> int:
        """How many tokens before its own decide a token's rows."""
        return self.key.reach if isinstance(self.key, Ngrams) else 0
