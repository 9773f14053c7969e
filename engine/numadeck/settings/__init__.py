"""How to run a model: the one value behind the panels, flags, keywords and profiles."""

from numadeck.formats import Dtype, Format, KvFormat, Quant
from numadeck.settings.declarations import DEFAULT_MODEL, SETTINGS, Settings, settings_in
from numadeck.settings.kinds import Auto, BackendName, CompileMode, Role, Store, Task, WeightLayout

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
    "settings_in",
]
