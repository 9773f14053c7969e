"""What a family calls its tensors on disk."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

QKV = ("query", "key", "value")
GATE_UP = ("gate", "up")


@dataclass(frozen=True, slots=True)
class Packed:
    """One module that holds the rows of several parts, in their order."""

    module: str
    parts: tuple[str, ...]
    groups: int = 1  # The parts take turns this many times, each with an equal share.
    is_usual: bool = True  # Whether the family's own checkpoints are stored this way.


class PackedMap:
    """Looks up a packed module's parts, and a part's packed module."""

    def __init__(self, *packed: Packed) -> None:
        self._by_module = {entry.module: entry for entry in packed}
        self._by_part = {
            part: (entry, index) for entry in packed for index, part in enumerate(entry.parts)
        }

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PackedMap) and self._by_module == other._by_module

    def parts_of(self, module: str) -> tuple[str, ...]:
        return self._by_module[module].parts

    def packed_of(self, part: str) -> tuple[Packed, int] | None:
        """The module that can hold `part`, and the part's index in it."""
        return self._by_part.get(part)


@dataclass(frozen=True, slots=True)
class ExpertNames:
    """Whole tensor names within a layer.

    With "{}" for the expert's number they are stored one by one, otherwise as one stack. Equal
    gate and up names mean a single tensor, each expert's gate rows first.
    """

    gate: str
    up: str
    down: str

    @property
    def are_stacked(self) -> bool:
        return "{}" not in self.down


@dataclass(frozen=True)
class TensorNames:
    """Module names, without ".weight" and ".bias"."""

    base: str  # Prefixes all but the head. Checkpoints saved without a head leave it out.
    layer: str  # Prefixes a layer's modules; "{}" is its number.
    head: str
    modules: Mapping[str, str]  # By part. A part that is always packed has no entry.
    packed: PackedMap = field(default_factory=PackedMap)
    transposed: bool = False  # Layer matrices are stored [inputs, outputs].
    # Alternatives, the family's usual one first.
    routers: tuple[str, ...] = ()
    experts: tuple[ExpertNames, ...] = ()

    def renamed(self, **modules: str) -> "TensorNames":
        return replace(self, modules={**self.modules, **modules})
