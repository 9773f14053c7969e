"""How to run a model: the one value behind the panels, flags, keywords and profiles."""

from numadeck.settings.declarations import DEFAULT_MODEL, SETTINGS, Settings
from numadeck.settings.kinds import (
    Auto,
    BackendName,
    CompileMode,
    Dtype,
    Format,
    KvFormat,
    Quant,
    Role,
    Store,
    Task,
    WeightLayout,
)

__all__ = [
    "DEFAULT_MODEL",
    "SETTINGS",
    "Auto",
    "BackendName",
    "CompileMode",
    "Dtype",
    "Format",
    "KvFormat",
    "Quant",
    "Role",
    "Settings",
    "Store",
    "Task",
    "WeightLayout",
]
