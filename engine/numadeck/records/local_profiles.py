"""Applies a profile to the machine that this process runs on."""

import os
from collections.abc import Mapping

import msgspec

from numadeck import _native
from numadeck.hardware.topology import read_topology
from numadeck.monitor import Monitor
from numadeck.records.profiles import Profile, adapt_profile, load_profile
from numadeck.settings import Settings
from numadeck.settings.parser import parse_settings


def adapt_to_this_machine(profile: Profile) -> tuple[Settings, tuple[str, ...]]:
    devices: list[str] = []
    if profile.settings.device not in ("auto", "cpu"):  # Looking may import torch.
        from numadeck.hardware.device_report import describe_devices

        devices = [card.name for card in describe_devices().cards]
    return adapt_profile(profile, read_topology(), devices, _native.supported_isas())


def with_profile(
    name: str | os.PathLike[str], given: Mapping[str, object], monitor: Monitor
) -> dict[str, object]:
    """A profile's settings below `given`. Those that do not apply here become warnings."""
    profile = load_profile(name)
    replaced = set(given) & set(Settings.__struct_fields__) - {"model"}
    # CPU lists fix the nodes and the thread count, so the two kinds cannot be mixed.
    if replaced & {"threads", "nodes"}:
        replaced.add("cpus")
    elif "cpus" in replaced:
        replaced |= {"threads", "nodes"}
    kept = parse_settings(dict.fromkeys(replaced), profile.settings)
    settings, notes = adapt_to_this_machine(msgspec.structs.replace(profile, settings=kept))
    for note in notes:
        monitor.warn(note)
    return {"model": settings.model, **msgspec.to_builtins(settings), **given}
