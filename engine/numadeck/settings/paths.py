"""Settings that name files."""

import os
from pathlib import Path

from msgspec.structs import replace

from numadeck.settings.declarations import Settings

_PATHS = "model", "draft", "adapter", "calibration_text"


def with_whole_paths(settings: Settings) -> Settings:
    """For use from another folder. Whatever names nothing here stays as it is."""
    given = {name: getattr(settings, name) for name in _PATHS}
    # Unlike Path's, this `exists` does not raise for a name that is too long.
    local = {name: text for name, text in given.items() if text and os.path.exists(text)}  # noqa: PTH110
    return replace(settings, **{name: str(Path(text).absolute()) for name, text in local.items()})
