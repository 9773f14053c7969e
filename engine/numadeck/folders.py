"""Where numadeck keeps its own files. `NUMADECK_HOME` puts them all under one folder."""

import os
from pathlib import Path
from typing import Literal

import platformdirs


def user_folder(kind: Literal["config", "data", "cache"]) -> Path:
    """The folder for one kind of file. It may not exist yet."""
    if home := os.environ.get("NUMADECK_HOME"):
        return Path(home).expanduser() / kind
    folders = platformdirs.PlatformDirs("numadeck", appauthor=False)
    return {
        "config": folders.user_config_path,
        "data": folders.user_data_path,
        "cache": folders.user_cache_path,
    }[kind]
