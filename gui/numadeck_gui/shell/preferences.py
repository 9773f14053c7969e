"""What the window remembers between runs."""

from pathlib import Path
from typing import Literal

import msgspec

from numadeck.errors import SettingsError, StorageError
from numadeck.folders import user_folder
from numadeck.protocol.bench_report import Workload
from numadeck.protocol.remote import Remote
from numadeck.protocol.server_report import ServerOptions
from numadeck.protocol.tune_report import TuneRequest
from numadeck.settings import Settings
from numadeck.settings.sampling import Sampling
from numadeck.storage import write_atomically

VERSION = 1


class RemotePreferences(msgspec.Struct):
    """Paths and hardware settings mean nothing on another machine, so each has its own."""

    program: str = ""
    settings: Settings = Settings()
    model_folders: tuple[str, ...] = ()
    untuned: Settings | None = None


class Preset(msgspec.Struct, frozen=True):
    system_prompt: str = ""
    sampling: Sampling = Sampling()


class Preferences(msgspec.Struct):
    version: int = VERSION
    theme: Literal["dark", "light"] = "dark"
    settings: Settings = Settings()
    untuned: Settings | None = None  # The settings without Tune's choices, if it made any.
    sampling: Sampling = Sampling()
    system_prompt: str = ""  # For new chats.
    presets: dict[str, Preset] = {}
    reasoning_effort: str = ""  # Empty leaves it to the model.
    conversation: str = ""  # The id of the open one.
    shows_chats: bool = False
    has_roomy_chat: bool = False
    model_folders: tuple[str, ...] = ()
    measure_bandwidth: bool = True  # At start, so that the first reply has its ceiling.
    tune: TuneRequest = TuneRequest()
    tune_priority: str = ""  # One of Tune's presets. Until one is chosen, `tune` decides.
    workload: Workload = Workload()
    tab: str = ""
    layout: dict[str, bytes] = {}  # Qt's saved geometry and splitter states, by name.
    server: ServerOptions = ServerOptions()  # Never with its key.
    remotes: dict[str, RemotePreferences] = {}  # By address, the latest last.

    def of(self, remote: Remote | None) -> "Preferences | RemotePreferences":
        """What is kept for one machine."""
        return self.remotes[remote.label] if remote else self

    def visit(self, remote: Remote | None) -> None:
        if remote:
            kept = self.remotes.pop(remote.label, RemotePreferences())
            kept.program = remote.program
            self.remotes[remote.label] = kept


class _Versioned(msgspec.Struct):
    version: int


def preferences_path() -> Path:
    return user_folder("config") / "window.json"


def read_preferences() -> Preferences:
    path = preferences_path()
    remedy = "It is left as it is, and nothing is remembered until you repair or delete it."
    try:
        text = path.read_text(encoding="utf-8-sig")
        if msgspec.json.decode(text, type=_Versioned).version > VERSION:
            raise StorageError(f"{path} comes from a newer numadeck.", remedy)
        return msgspec.json.decode(text, type=Preferences)
    except (FileNotFoundError, NotADirectoryError):
        return Preferences()
    except SettingsError as error:
        raise StorageError(f"{path} cannot be read: {error.cause}", remedy) from error
    except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
        raise StorageError(f"{path} cannot be read: {error}.", remedy) from error


def write_preferences(preferences: Preferences) -> None:
    try:
        content = msgspec.json.format(msgspec.json.encode(preferences))
    except UnicodeEncodeError as error:
        raise StorageError(
            f"The settings were not saved: {error.object!a} is not UTF-8.", "Rename it."
        ) from error
    write_atomically(preferences_path(), content)
