"""The executors as planning sees them, and the one place where they are looked up by name."""

from numadeck.planning.executors.executor import Executor
from numadeck.planning.executors.native import NativeExecutor
from numadeck.planning.executors.torch import TorchExecutor
from numadeck.settings import BackendName

_EXECUTORS = {each.abilities.name: each for each in (NativeExecutor(), TorchExecutor())}


def executor_named(name: BackendName) -> Executor:
    return _EXECUTORS[name]
