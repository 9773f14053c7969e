"""What is declared about a setting, beside its type and default."""

from dataclasses import dataclass
from typing import Any, Literal, get_type_hints

import msgspec

from numadeck.settings.readers import Reader

Group = Literal["Model", "Device", "Formats", "Capacity", "Placement", "Machines"]


@dataclass(frozen=True)
class Setting:
    group: Group  # Its section of `--help`, which also decides its panel.
    title: str  # Its control's caption.
    help: str  # For the flag and the tool tip.
    reader: Reader
    metavar: str | None = None  # A switch has none.


def annotations_of(struct: type[msgspec.Struct]) -> dict[str, Any]:
    """By field, the declaration that its type is annotated with."""
    hints = get_type_hints(struct, include_extras=True)
    return {name: hints[name].__metadata__[0] for name in struct.__struct_fields__}
