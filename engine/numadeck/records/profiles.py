"""Named settings in TOML files, shared by the window, the command line and Python."""

import difflib
import os
import re
import tomllib
import unicodedata
from collections.abc import Collection
from pathlib import Path

import msgspec

from numadeck.errors import SettingsError, StorageError
from numadeck.folders import user_folder
from numadeck.hardware.kernel_files import format_ids
from numadeck.hardware.machine import Topology
from numadeck.settings import SETTINGS, Settings
from numadeck.settings.parser import parse_settings
from numadeck.storage import write_atomically
from numadeck.text_files import read_text_file

VERSION = 1
_SUFFIX = ".toml"
_NAME = re.compile(r'[^./\\:*?"<>|\x00-\x1f][^/\\:*?"<>|\x00-\x1f]*')
_LONGEST_NAME = 200  # In bytes.
# A profile has too few accents to tell these from cp1252, which is the commonest.
_OTHER_LATIN = ("cp1250", "cp1254", "cp1257", "cp1258")


class Profile(msgspec.Struct, frozen=True):
    name: str
    settings: Settings
    machine: str = ""  # Where it was saved.


class ProfileEntry(msgspec.Struct, frozen=True):
    name: str
    path: str
    profile: Profile | None
    problem: str = ""  # Why there is no profile.


def list_profiles() -> list[ProfileEntry]:
    """By name, including those that cannot be read."""
    entries = []
    for path in _saved():
        try:
            entries.append(ProfileEntry(path.stem, str(path), _read(path)))
        except StorageError as error:
            entries.append(ProfileEntry(path.stem, str(path), None, str(error)))
    return entries


def load_profile(name: str | os.PathLike[str]) -> Profile:
    """By name, in any letter case, or by the path of a TOML file."""
    text = os.fsdecode(name).strip()
    is_path = text.lower().endswith(_SUFFIX) or os.sep in text
    return _read(Path(text) if is_path else _require(text))


def profile_path(name: str) -> Path:
    """Where saving would write. Refuses a bad name, and a file that is damaged or too new."""
    name = unicodedata.normalize("NFC", name.strip())
    is_short = name.isprintable() and len(name.encode()) <= _LONGEST_NAME
    if not (is_short and _NAME.fullmatch(name)) or name.lower().endswith(_SUFFIX):
        raise SettingsError(
            f"A profile cannot be called {name!r}.",
            'Give a short name without / \\ : * ? " < > |, a leading dot or .toml.',
        )
    if path := _find(name):
        _read(path)
    return path or _folder() / f"{name}{_SUFFIX}"


def save_profile(name: str, settings: Settings, machine: str = "") -> Path:
    """Replaces a profile of that name, unless it is damaged or from a newer version."""
    import tomli_w

    path = profile_path(name)
    document = {"version": VERSION, "machine": machine, "settings": spell_settings(settings)}
    write_atomically(path, tomli_w.dumps(document).encode())
    return path


def spell_settings(settings: Settings) -> dict[str, object]:
    """The model and whatever is not a default, spelt as the flags are."""
    names = ("model", *msgspec.to_builtins(settings))
    return {name: SETTINGS[name].reader.spell(getattr(settings, name)) for name in names}


def delete_profile(name: str) -> None:
    path = _require(name)
    try:
        path.unlink(missing_ok=True)
    except OSError as error:
        cause = f"{path} cannot be deleted: {error.strerror}."
        raise StorageError(cause, "Check the folder's permissions.") from None


def adapt_profile(
    profile: Profile, topology: Topology, devices: Collection[str], isas: Collection[str]
) -> tuple[Settings, tuple[str, ...]]:
    """Its settings without those that a machine cannot follow, and a sentence for each of them.

    `devices` holds names such as "cpu" and "cuda:0".
    """
    settings, cpus = profile.settings, topology.limits.cpus
    misfits: dict[str, str] = {}
    known = {"auto", "cpu", *devices, *(name.split(":")[0] for name in devices)}
    if missing := [name for name in settings.device.split(",") if name not in known]:
        misfits["device"] = f"there is no {' or '.join(missing)}"
        if settings.memory_fraction:
            misfits["memory_fraction"] = f"it was meant for {settings.device}"
    if settings.isa not in ("auto", *isas):
        misfits["isa"] = f"the CPU lacks {settings.isa}"
    if absent := set(settings.nodes).difference(topology.cpu_nodes):
        misfits["nodes"] = f"node {format_ids(absent)} is not available"
    if absent := {cpu for own in settings.cpus for cpu in own}.difference(cpus):
        misfits["cpus"] = f"CPU {format_ids(absent)} is not available"
    elif settings.cpus and ("nodes" in misfits or not _stay_on_their_nodes(settings, topology)):
        misfits["cpus"] = "those CPUs lie on other nodes"
    if (settings.threads or 0) > len(cpus):
        misfits["threads"] = f"{settings.threads} exceed the {len(cpus)} usable CPUs"
    origin = f" (saved on {profile.machine})" if profile.machine else ""
    notes = tuple(
        f"In the profile {profile.name}{origin}, {key} does not apply here: {reason}."
        for key, reason in misfits.items()
    )
    return parse_settings(dict.fromkeys(misfits), settings), notes


def _stay_on_their_nodes(settings: Settings, topology: Topology) -> bool:
    node_of = {cpu: node.id for node in topology.nodes for cpu in node.cpus}
    nodes = settings.nodes or [node_of[own[0]] for own in settings.cpus]
    pairs = zip(nodes, settings.cpus, strict=True)
    return all(node_of[cpu] == node for node, own in pairs for cpu in own)


def _folder() -> Path:
    return user_folder("config") / "profiles"


def _key(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip()).casefold()


def _saved() -> list[Path]:
    found = (path for path in _folder().glob("[!.]*") if path.suffix.lower() == _SUFFIX)
    return sorted(found, key=lambda path: _key(path.stem))


def _find(name: str) -> Path | None:
    return next((path for path in _saved() if _key(path.stem) == _key(name)), None)


def _require(name: str) -> Path:
    if path := _find(name):
        return path
    close = difflib.get_close_matches(name, [path.stem for path in _saved()], n=1)
    remedy = f"Did you mean {close[0]}?" if close else "`numadeck profiles` lists the saved ones."
    raise StorageError(f"There is no profile called {name!r}.", remedy)


def _read(path: Path) -> Profile:
    def damaged(reason: str, remedy: str = "Correct or delete it.") -> StorageError:
        cause = f"The profile {path} cannot be used: {reason.rstrip('.')}."
        return StorageError(cause, f"It was left as it is. {remedy}")

    try:
        document = tomllib.loads(read_text_file(path, unlikely=_OTHER_LATIN)[0])
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise damaged(str(error)) from None
    version, values = str(document.pop("version", "")).strip(), document.pop("settings", None)
    machine = str(document.pop("machine", ""))
    if not re.fullmatch(r"[1-9][0-9]{0,8}", version):
        raise damaged("it has no version number", f"Start it with `version = {VERSION}`.")
    if int(version) > VERSION:
        raise damaged(f"it has version {version}, from a newer numadeck", "Upgrade numadeck.")
    if document or not isinstance(values, dict):
        reason = f"{', '.join(document)} is out of place" if document else "it has no settings"
        raise damaged(reason, "Settings go below a line `[settings]`.")
    try:
        return Profile(path.stem, parse_settings(values), machine)
    except SettingsError as error:
        raise damaged(error.cause, error.remedy) from None
