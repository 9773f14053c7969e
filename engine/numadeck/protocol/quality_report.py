"""What a quality measurement finds. Plain data, safe to import in the window."""

import msgspec

from numadeck.settings import Format, Role

DEFAULT_TOKENS = 2048
MOST_TOKENS = 1 << 16


class Estimate(msgspec.Struct, frozen=True):
    """A mean over tokens, and its standard error."""

    value: float
    error: float


class TokenDifference(msgspec.Struct, frozen=True, array_like=True):
    """A token of the text, and what each model expected in its place.

    The first token of a window is given, not predicted, and has no `kl`.
    """

    text: str
    kl: float | None = None
    agrees: bool = True
    source_choice: str = ""
    choice: str = ""


class WeightError(msgspec.Struct, frozen=True, array_like=True):
    """The error that one matrix adds to its own output, relative to that output's size."""

    name: str
    layer: int | None
    role: Role
    format: Format
    error: float


class QualityReport(msgspec.Struct, frozen=True):
    """A model in its planned formats against its source weights."""

    text_name: str
    predicted_tokens: int
    weight_bytes: int
    kl: Estimate  # In nats, from the source to the model.
    top1: Estimate  # The share of tokens where both have the same favourite.
    perplexity: Estimate
    source_perplexity: Estimate
    tokens: tuple[TokenDifference, ...]  # Their texts, joined, are the text that was read.
    layer_errors: tuple[float, ...]  # Relative drift of the hidden state after each layer.
    weight_errors: tuple[WeightError, ...]

    @property
    def role_errors(self) -> dict[Role, float]:
        """The mean of `weight_errors` for each role."""
        by_role: dict[Role, list[float]] = {}
        for weight in self.weight_errors:
            by_role.setdefault(weight.role, []).append(weight.error)
        return {role: sum(errors) / len(errors) for role, errors in by_role.items()}
