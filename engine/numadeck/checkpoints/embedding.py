"""What a checkpoint says about turning its hidden states into one vector."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from numadeck.arrays import Floats

Pooling = Literal["first", "max", "mean", "root_mean", "weighted_mean", "last"]
Transform = Callable[[Floats], Floats]


@dataclass(frozen=True, slots=True)
class Stage:
    """A step between the pooled vector and the result."""

    name: str
    load: Callable[[], Transform]  # Needs the checkpoint's `fetch`.
    widths: tuple[int, int] | None = None  # Of its input and output, unless it takes any.


@dataclass(frozen=True, slots=True)
class EmbeddingRecipe:
    modes: tuple[Pooling, ...] = ()  # Their vectors are joined. Empty if the files name none.
    stages: tuple[Stage, ...] = ()
    prompt: str = ""  # Goes before each text.
    pools_prompt: bool = True
    lower_case: bool = False
    most_dimensions: int | None = None
    trained_tokens: int | None = None  # Its makers cut longer texts.
    score_activation: str = ""  # A reranker's, as torch names it.
    problem: str = ""  # What it uses that numadeck cannot follow.
    files: tuple[str, ...] = ()
