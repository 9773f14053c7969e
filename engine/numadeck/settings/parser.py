"""Turns what people type, as keywords, flags or panel fields, into one validated `Settings`."""

import difflib
from collections.abc import Iterable, Mapping

import msgspec

from numadeck.errors import SettingsError
from numadeck.settings.declarations import SETTINGS, Settings
from numadeck.settings.problems import joined, unusable
from numadeck.settings.readers import Unreadable, is_unset, word
from numadeck.settings.sizes import Size

_DEFAULTS = Settings()


def parse_settings(values: Mapping[str, object], base: Settings = _DEFAULTS) -> Settings:
    """`base` with `values` applied. None, "" and "auto" restore a setting's default.

    Values may be typed or text. One `SettingsError` tells every problem.
    """
    parsed: dict[str, object] = {}
    problems: list[SettingsError] = []
    for key, value in values.items():
        name = word(key)
        if name not in SETTINGS:
            problems.append(_unknown_name(key))
        elif name != "model" and is_unset(value):
            parsed[name] = getattr(_DEFAULTS, name)
        else:
            reader = SETTINGS[name].reader
            try:
                parsed[name] = reader.read(value)
            except Unreadable:
                problems.append(unusable(name, value, reader.wanted))
    settings = msgspec.structs.replace(base, **parsed)
    if problems := problems or list(_conflicts(settings)):
        raise joined(problems)
    return settings


def parse_size(name: str, value: object) -> int:
    """Bytes from text such as "4 GiB" or "900MB", for an option that is not a setting."""
    try:
        return Size().read(value)
    except Unreadable:
        raise SettingsError(f"{name} cannot be {value!r}.", f"Give {Size.wanted}.") from None


def _unknown_name(key: str) -> SettingsError:
    close = difflib.get_close_matches(word(key), SETTINGS, n=1)
    remedy = f"Did you mean {close[0]}?" if close else f"The settings are {', '.join(SETTINGS)}."
    return SettingsError(f"There is no setting called {key!r}.", remedy)


def _conflicts(settings: Settings) -> Iterable[SettingsError]:
    cpus, nodes = settings.cpus, settings.nodes
    if cpus and nodes and len(cpus) != len(nodes):
        yield SettingsError(
            f"cpus has {len(cpus)} list(s), but nodes has {len(nodes)} entries.",
            "Give one CPU list for each node, separated by semicolons.",
            setting="cpus",
        )
    if cpus and settings.threads not in (None, listed := sum(map(len, cpus))):
        yield SettingsError(
            f"threads is {settings.threads}, but cpus lists {listed}.",
            "Leave threads out: each listed CPU gets one thread.",
            setting="threads",
        )
    hosts, counts = settings.hosts, settings.host_layers
    if hosts and counts and len(counts) != len(hosts):
        yield SettingsError(
            f"host_layers has {len(counts)} number(s), but hosts has {len(hosts)}.",
            "Give one for each host, or leave host_layers to Auto.",
            setting="host_layers",
        )
    for name in ("calibrate", "weight_budget"):
        if hosts and getattr(settings, name):
            yield SettingsError(
                f"{name} cannot be used with hosts: each machine reads only its own layers.",
                f"Turn {name} off, and choose a GGUF file that is quantized already.",
                setting=name,
            )
