"""From a text to its tokens, and from their hidden states to one vector."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from numadeck.arrays import Floats
from numadeck.checkpoints.embedding import EmbeddingRecipe, Pooling
from numadeck.checkpoints.stored.sentence_modules import unit_vector
from numadeck.errors import UnsupportedModelError
from numadeck.monitor import Monitor
from numadeck.settings import Settings
from numadeck.text.model_text import ModelText

_POOLERS: dict[Pooling, Callable[[Floats, int], Floats]] = {
    "first": lambda states, first: states[first],
    "last": lambda states, first: states[-1],
    "max": lambda states, first: states[first:].max(axis=0),
    "mean": lambda states, first: states[first:].mean(axis=0, dtype=np.float64),
    "root_mean": lambda states, first: (
        states[first:].sum(axis=0, dtype=np.float64) / np.sqrt(len(states) - first)
    ),
    "weighted_mean": lambda states, first: np.average(
        states[first:], axis=0, weights=np.arange(first, len(states)) + 1
    ),
}


def choose_recipe(
    stated: EmbeddingRecipe, settings: Settings, hidden_size: int
) -> tuple[EmbeddingRecipe, tuple[str, ...]]:
    """The model's own recipe with the user's pooling, and a warning for what that sets aside."""
    recipe = replace(stated, modes=stated.modes or ("last",))
    if settings.pooling != "auto":
        recipe = replace(recipe, modes=(settings.pooling,))
    width = hidden_size * len(recipe.modes)
    for stage in recipe.stages:
        taken, given = stage.widths or (width, width)
        if taken != width:
            problem = f"The model's {stage.name} module takes {taken} values, but gets {width}."
            recipe = replace(recipe, problem=problem)
        width = given
    if settings.pooling == "auto":
        return recipe, ()
    if recipe.problem:
        warning = f"{recipe.problem} Vectors are the plain {settings.pooling} pooling instead."
        return EmbeddingRecipe(recipe.modes), (warning,)
    if stated.modes not in ((), recipe.modes):
        own = " and ".join(stated.modes)
        return recipe, (f"The model was made for {own} pooling, not {settings.pooling}.",)
    return recipe, ()


def require_usable(recipe: EmbeddingRecipe) -> None:
    if recipe.problem:
        raise UnsupportedModelError(
            recipe.problem, "To pool its plain hidden states all the same, set pooling."
        )


@dataclass(frozen=True, slots=True)
class EmbeddingInput:
    tokens: list[int]
    first_pooled: int = 0


class Embedder:
    def __init__(
        self, recipe: EmbeddingRecipe, hidden_size: int, text: ModelText, cuts: bool
    ) -> None:
        """An encoder `cuts` a text where its makers do, since it has learned no later positions."""
        require_usable(recipe)
        self._recipe = recipe
        self._text = text
        self._cuts = cuts
        self._transforms = [stage.load() for stage in recipe.stages]
        self._has_warned = False
        widths = [stage.widths[1] for stage in recipe.stages if stage.widths]
        width = widths[-1] if widths else hidden_size * len(recipe.modes)
        self.width = min(width, recipe.most_dimensions or width)

    def encode(
        self,
        prompt: str | Sequence[int],
        encode: Callable[[str | Sequence[int]], list[int]],
        monitor: Monitor,
    ) -> EmbeddingInput:
        """Token ids are taken as they are; a text gets the model's prompt."""
        recipe = self._recipe
        if not isinstance(prompt, str):
            return EmbeddingInput(encode(prompt))
        spell = str.lower if recipe.lower_case else str
        tokens = encode(spell(recipe.prompt + prompt))
        if len(tokens) > (most := recipe.trained_tokens or len(tokens)):
            tokens = self._shortened(tokens, most, monitor)
        if recipe.pools_prompt or not recipe.prompt:
            return EmbeddingInput(tokens)
        lead = encode(spell(recipe.prompt))
        is_closed = bool(lead) and lead[-1] in self._text.require_tokenizer().special_ids
        return EmbeddingInput(tokens, min(len(lead) - is_closed, len(tokens) - 1))

    def vector(self, states: Floats, first_pooled: int, dimensions: int) -> Floats:
        pooled = np.concatenate(
            [_POOLERS[mode](states, first_pooled) for mode in self._recipe.modes]
        )
        for transform in self._transforms:
            pooled = transform(pooled)
        return unit_vector(pooled[:dimensions])

    def _shortened(self, tokens: list[int], most: int, monitor: Monitor) -> list[int]:
        if not self._has_warned:
            self._has_warned = True
            fate = (
                f"The model's max_seq_length cuts it, and any other, to {most:,}."
                if self._cuts
                else f"It is read whole, though its max_seq_length would cut it to {most:,}."
            )
            monitor.warn(f"A text has {len(tokens):,} tokens. {fate}")
        ending = self._text.require_tokenizer().suffix_ids
        return [*tokens[: max(most - len(ending), 1)], *ending] if self._cuts else tokens
