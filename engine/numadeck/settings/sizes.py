"""Reads and spells numbers of bytes."""

import re

from numadeck.settings.readers import Reader, Unreadable, word

_UNITS = {
    "B": 1,
    **{f"{letter}B": 1000**power for power, letter in enumerate("KMGT", 1)},
    **{f"{letter}iB": 1024**power for power, letter in enumerate("KMGT", 1)},
}
_SPELLINGS = {
    "": 1,
    **{unit.lower(): size for unit, size in _UNITS.items()},
    **{unit[0].lower(): size for unit, size in _UNITS.items() if "i" in unit},
}
# A comma before three digits could mean thousands or decimals, so it is refused.
_SIZE = re.compile(r"([0-9]{1,16}(?:\.[0-9]*|,[0-9]{1,2})?)\s*([a-z]*)")


def format_size(size: int) -> str:
    """Exactly `size` bytes, in the largest unit that divides it."""
    unit = max((unit for unit in _UNITS if size % _UNITS[unit] == 0), key=_UNITS.__getitem__)
    return f"{size // _UNITS[unit]} {unit}"


class Size(Reader):
    wanted = "a size with its unit, such as 900MB or 4.5GiB"

    def read(self, value: object) -> int:
        if (match := _SIZE.fullmatch(word(value))) is None:
            raise Unreadable
        size: int = round(float(match[1].replace(",", ".")) * _SPELLINGS.get(match[2], 0))
        if not 1024 <= size < 1 << 60:
            raise Unreadable
        return size

    def spell(self, value: int) -> str:
        return format_size(value)
