"""Saves what one window changed, and keeps what other windows saved meanwhile."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

import msgspec
from msgspec.structs import replace
from PySide6.QtCore import QLockFile

from numadeck_gui.shell.preferences import (
    Preferences,
    Preset,
    RemotePreferences,
    preferences_path,
    read_preferences,
    write_preferences,
)

_LOCK_PATIENCE_MS = 2000

_Folders = tuple[str, ...]
_Presets = dict[str, Preset]
_Struct = TypeVar("_Struct", bound=msgspec.Struct)
_Machine = TypeVar("_Machine", Preferences, RemotePreferences)


class PreferencesFile:
    def __init__(self) -> None:
        self._known = Preferences()  # This window's own, as it last read or saved them.

    def read(self) -> Preferences:
        self._known = read_preferences()
        return copy.deepcopy(self._known)

    def save(self, own: Preferences) -> None:
        """A file that is damaged or newer is left alone, and the changes wait for its repair."""
        with _locked():
            stored = read_preferences() if preferences_path().exists() else self._known
            write_preferences(_merge(self._known, own, stored))
            self._known = copy.deepcopy(own)


@contextmanager
def _locked() -> Iterator[None]:
    """Goes on without the lock if need be: a stopped window must not keep others from saving."""
    path = preferences_path()
    with suppress(OSError):  # The write will say what is wrong with the folder.
        path.parent.mkdir(parents=True, exist_ok=True)
    lock = QLockFile(f"{path}.lock")
    lock.tryLock(_LOCK_PATIENCE_MS)
    try:
        yield
    finally:
        lock.unlock()


def _merge(known: Preferences, own: Preferences, stored: Preferences) -> Preferences:
    remotes, new = dict(stored.remotes), RemotePreferences()
    has_visited = list(own.remotes) != list(known.remotes)
    for label, machine in own.remotes.items():
        before = known.remotes.get(label, new)
        kept = remotes.pop(label, before) if has_visited else remotes.get(label, before)
        remotes[label] = _merge_machine(before, machine, kept)
    return replace(
        _merge_machine(known, own, stored),
        sampling=_merge_fields(known.sampling, own.sampling, stored.sampling),
        tune=_merge_fields(known.tune, own.tune, stored.tune),
        server=_merge_fields(known.server, own.server, stored.server),
        presets=_merge_presets(known.presets, own.presets, stored.presets),
        remotes=remotes,
    )


def _merge_machine(known: _Machine, own: _Machine, stored: _Machine) -> _Machine:
    # Settings depend on one another, so a mixture of two windows' might not load.
    latest = stored if (own.settings, own.untuned) == (known.settings, known.untuned) else own
    return replace(
        _merge_fields(known, own, stored),
        settings=latest.settings,
        untuned=latest.untuned,
        model_folders=_merge_folders(known.model_folders, own.model_folders, stored.model_folders),
    )


def _merge_folders(known: _Folders, own: _Folders, stored: _Folders) -> _Folders:
    kept = [folder for folder in stored if folder in own or folder not in known]
    added = [folder for folder in own if folder not in known]
    return tuple(dict.fromkeys(kept + added))


def _merge_presets(known: _Presets, own: _Presets, stored: _Presets) -> _Presets:
    kept = {name: each for name, each in stored.items() if name in own or name not in known}
    return kept | {name: each for name, each in own.items() if each != known.get(name)}


def _merge_fields(known: _Struct, own: _Struct, stored: _Struct) -> _Struct:
    values = msgspec.structs.asdict(own).items()
    return replace(stored, **{name: now for name, now in values if now != getattr(known, name)})
