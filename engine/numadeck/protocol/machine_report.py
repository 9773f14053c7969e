"""What the device panel and `numadeck devices` show."""

import msgspec

from numadeck.hardware.advice import Advice
from numadeck.hardware.compiling import CompileReadiness
from numadeck.hardware.device_report import DeviceReport
from numadeck.hardware.devices import ResolvedDevice
from numadeck.hardware.machine import Topology
from numadeck.settings import CompileMode


class MachineReport(msgspec.Struct, frozen=True):
    host: str
    topology: Topology
    devices: DeviceReport
    isas: tuple[str, ...]  # Best first.
    resolved: ResolvedDevice | None  # None when the settings ask for what the machine lacks.
    problem: str | None  # Why, and the remedy.
    compile: CompileReadiness
    compile_mode: CompileMode  # What the settings or the environment ask for.
    advice: tuple[Advice, ...]
