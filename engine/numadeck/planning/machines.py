"""The machines over which a model is spread."""

import msgspec
from msgspec.structs import replace

from numadeck.hardware.devices import ResolvedDevice
from numadeck.hardware.machine import Topology
from numadeck.planning.estimate import MachineSpeeds
from numadeck.settings import Settings, settings_in

# These name the engine's own hardware, or what only it does.
_STAY_HERE = {
    "threads", "nodes", "cpus", "cpu_experts", "device_layers", "draft", *settings_in("Machines")
}  # fmt: skip


class Machine(msgspec.Struct, frozen=True):
    host: str  # Empty for the engine's own.
    topology: Topology
    device: ResolvedDevice
    speeds: MachineSpeeds
    address: str = ""  # That of the interface by which ssh reached it.


def settings_on(host: str, settings: Settings) -> Settings:
    """A host chooses its own threads, nodes and GPUs, unless the CPU was asked for."""
    if not host:
        return settings
    defaults = {name: getattr(Settings(), name) for name in _STAY_HERE}
    return replace(settings, **defaults, device="cpu" if settings.device == "cpu" else "auto")
