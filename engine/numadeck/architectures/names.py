"""What a family calls its tensors on disk."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

QKV = ("query", "key", "value")
STATE_QKV = ("state_query", "state_key", "state_value")
TAPS = ("query_taps", "key_taps", "value_taps")
SHORT_CONVOLUTION = ("state_input_factor", "state_output_factor", "state_value")
# Mamba's z, x, B, C and dt, and the three of those that are convolved.
MAMBA = ("state_gate", "state_value", "state_key", "state_query", "state_step")
MAMBA_TAPS = TAPS[::-1]
GATE_UP = ("gate", "up")


@dataclass(frozen=True, slots=True)
class Packed:
    """One module that holds the rows of several parts, in their order."""

    module: str
    parts: tuple[str, ...]
    groups: int = 1  # The parts take turns this many times, each with an equal share.
    is_usual: bool = True  # Whether the family's own checkpoints are stored this way.
    turns: int = 0  # If so, only the first two parts take turns, this many times.

    def runs(self, part: str, rows: Mapping[str, int]) -> tuple[tuple[int, int], ...]:
        """Where a part's rows lie."""
        index = self.parts.index(part)
        parts, groups = self.parts, self.groups
        if self.turns and index < 2:
            parts, groups = parts[:2], self.turns
        shares = [rows[name] // groups for name in parts]
        starts = range(sum(shares[:index]), sum(shares) * groups, sum(shares))
        return tuple((start, start + shares[index]) for start in starts)


@dataclass(frozen=True, slots=True)
class ExpertNames:
    """Whole tensor names within a layer.

    With "{}" for the expert's number they are stored one by one, otherwise as one stack. Equal
    gate and up names mean a single tensor, each expert's gate rows first.
    """

    gate: str
    up: str
    down: str
    alternate: bool = False  # The single tensor's gate and up rows take turns instead.
    transposed: bool = False  # Stacked as [experts, inputs, outputs].

    @classmethod
    def spelled(cls, pattern: str, *parts: str) -> "ExpertNames":
        """With each of three parts in place of the "*"."""
        gate, up, down = (pattern.replace("*", part) for part in parts or (*GATE_UP, "down"))
        return cls(gate, up, down)

    @property
    def are_stacked(self) -> bool:
        return "{}" not in self.down


@dataclass(frozen=True, slots=True)
class GgufHabits:
    """A GGUF file holds norms with their 1 added, rates as -exp(A_log), and small tensors in any
    shape. The rest differs by family."""

    interleaves_heads: bool = False  # Of queries and keys, for a rope in adjacent pairs.
    tiles_value_heads: bool = False  # As `Recur.is_tiled`.


@dataclass(frozen=True)
class TensorNames:
    """Module names, without ".weight" and ".bias", and whole names of lone parameters.

    A name may list spellings between "|", the family's usual one first.
    """

    base: str  # Prefixes all but the head. Checkpoints saved without a head leave it out.
    layer: str  # Prefixes a layer's modules; "{}" is its number.
    head: str
    modules: Mapping[str, str]  # By part. A part that is always packed has no entry.
    packed: tuple[Packed, ...] = ()
    transposed: bool = False  # Layer matrices are stored [inputs, outputs].
    experts: tuple[ExpertNames, ...] = ()  # Alternatives, the family's usual one first.
    other_bases: tuple[str, ...] = ()
    unused: str = ""  # An expression for stored tensors that change nothing, after `base`.
    gguf: GgufHabits | None = None

    def renamed(self, **modules: str) -> "TensorNames":
        return replace(self, modules={**self.modules, **modules})

    def packing(self, *packed: Packed) -> "TensorNames":
        """These come before the packings that it has already."""
        return replace(self, packed=(*packed, *self.packed))

    def holding(self, part: str) -> list[Packed]:
        return [each for each in self.packed if part in each.parts]
