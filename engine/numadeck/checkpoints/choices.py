"""A folder or repository that holds several models."""

from collections.abc import Sequence

import msgspec

from numadeck.errors import CheckpointError
from numadeck.limits import MIB


class ModelChoice(msgspec.Struct, frozen=True):
    model: str  # Opens this choice.
    name: str
    size_bytes: int
    downloaded: bool


class ChoiceNeededError(CheckpointError):
    """The address stands for several models."""

    choices: Sequence[ModelChoice] = ()


def choice_needed(name: str, choices: Sequence[ModelChoice]) -> ChoiceNeededError:
    listed = ", ".join(f"{choice.name} ({choice.size_bytes / MIB:,.0f} MiB)" for choice in choices)
    error = ChoiceNeededError(
        f"{name} holds several models: {listed}.",
        f"Name one, as in {choices[0].model}. `numadeck plan` shows which of them fit.",
    )
    error.choices = choices
    return error
