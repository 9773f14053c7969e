"""`numadeck.load`, which stands here because it reads profiles."""

import os

from numadeck.monitor import Monitor
from numadeck.runtime.model import Model
from numadeck.runtime.starting import load_runner
from numadeck.settings.parser import parse_settings


def load(
    model: str | os.PathLike[str] | None = None,
    *,
    profile: str | os.PathLike[str] | None = None,
    **settings: object,
) -> Model:
    """Load a hub id, a folder or a file. The keywords are those of the command line's flags.

    The model and the keywords override those of a `profile`, given by name or path.
    """
    monitor = Monitor()
    given = settings if model is None else {"model": model, **settings}
    if profile is not None:
        from numadeck.records.local_profiles import with_profile

        given = with_profile(profile, given, monitor)
    return Model(load_runner(parse_settings(given), monitor))
