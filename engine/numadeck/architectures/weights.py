"""The weights that a program uses, and where a checkpoint keeps them."""

from dataclasses import dataclass
from typing import Literal

from numadeck.settings import Role

# "identity" stands for the identity matrix, whatever the tensor holds. A vector is transposed as
# a matrix with the tensor's last axis.
Transform = Literal["none", "transpose", "add_one", "negative_exp", "normalize_rows", "identity"]


@dataclass(frozen=True, slots=True)
class Source:
    """The part of one disk tensor that makes one matrix or vector."""

    tensor: str
    # [start, stop) runs to join, in order: rows of a matrix (leading axes merged) or elements of
    # a vector. None takes everything.
    runs: tuple[tuple[int, int], ...] | None = None
    stored_transposed: bool = False  # Undone before `runs` are taken.
    transform: Transform = "none"  # Applied after `runs` are taken.
    item: int = 0  # Which of a stack of transposed matrices.
    # These two rearrange a single run.
    every: int = 1  # Only its first row and every so-manyth after that count.
    interleaved_head: int = 0  # Each head of this size has its two rotary halves interleaved.

    @property
    def is_scattered(self) -> bool:
        return self.every > 1 or self.interleaved_head > 0

    @property
    def is_as_stored(self) -> bool:
        """Whether whole stored rows are copied, so that quantized blocks survive."""
        return self.transform == "none" and not self.stored_transposed


@dataclass(frozen=True, slots=True, eq=False)
class Weight:
    """A vector (n,), a matrix (outputs, inputs), or a stack of equal matrices.

    A stack has one source for each expert or head. A weight used twice, like a tied embedding,
    is one object.
    """

    name: str  # Unique in its program, such as "layers.3.query".
    role: Role
    layer: int | None
    shape: tuple[int, ...]
    sources: tuple[Source, ...]

    @property
    def is_vector(self) -> bool:
        return len(self.shape) == 1

    @property
    def count(self) -> int:
        return len(self.sources)

    @property
    def rows(self) -> int:
        return 1 if self.is_vector else self.shape[0]

    @property
    def columns(self) -> int:
        return self.shape[-1]

    @property
    def parameters(self) -> int:
        return self.count * self.rows * self.columns
