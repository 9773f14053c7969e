"""Reads the settings that are given as NAME=VALUE pairs."""

import re
from collections.abc import Mapping
from typing import Any, get_args

from numadeck.settings.kinds import Role, Store, WeightLayout
from numadeck.settings.readers import OneOf, Reader, Switch, is_unset, word


class RoleStores(Reader):
    _roles, _stores = OneOf(get_args(Role)), OneOf(get_args(Store))
    wanted = (
        f"ROLE=METHOD pairs such as head=mirror,down=split (roles: {', '.join(_roles.choices)}; "
        f"methods: {', '.join(_stores.choices)})"
    )

    def read(self, value: object) -> dict[str, Any]:
        return _read_pairs(value, self._roles, self._stores)


class LayoutSwitches(Reader):
    _names = OneOf(WeightLayout.__struct_fields__)
    wanted = f"NAME=on or NAME=off pairs (names: {', '.join(_names.choices)})"

    def read(self, value: object) -> WeightLayout:
        if isinstance(value, WeightLayout):
            return value
        return WeightLayout(**_read_pairs(value, self._names, Switch()))


def _read_pairs(value: object, names: OneOf, items: Reader) -> dict[str, Any]:
    """Reads a mapping or "a=x,b=y". A name alone means "on"."""
    if isinstance(value, Mapping):
        pairs = {word(name): item for name, item in value.items()}
    else:
        entries = (each.partition("=") for each in re.split(r"[,;]", str(value)) if each.strip())
        pairs = {word(name): item if equals else "on" for name, equals, item in entries}
    return {
        names.read(name): items.read(item) for name, item in pairs.items() if not is_unset(item)
    }
