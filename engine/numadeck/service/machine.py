"""Surveys the machine that the engine runs on."""

import platform

from numadeck import _native
from numadeck.backends.native.backend import choose_isa
from numadeck.errors import NumadeckError
from numadeck.hardware.advice import advise
from numadeck.hardware.compiling import compile_readiness, resolve_compile
from numadeck.hardware.device_report import describe_devices
from numadeck.hardware.devices import resolve_device
from numadeck.hardware.topology import read_topology
from numadeck.planning.shards import choose_shards
from numadeck.protocol.machine_report import MachineReport
from numadeck.settings import CompileMode, Settings


def describe_machine(settings: Settings) -> MachineReport:
    """Settings that the machine cannot meet are part of the report, not a failure."""
    topology = read_topology()
    resolved = problem = None
    cpus: tuple[int, ...] = ()
    compile_mode: CompileMode = "off"
    try:
        resolved = resolve_device(settings)
        compile_mode = resolve_compile(settings.compile)
        choose_isa(settings.isa)
        shards = choose_shards(settings, topology).shards
        cpus = tuple(cpu for shard in shards for cpu in shard.cpus)
    except NumadeckError as error:
        problem = str(error)
    return MachineReport(
        host=platform.node(),
        topology=topology,
        devices=describe_devices(),
        isas=tuple(_native.supported_isas()),
        resolved=resolved,
        problem=problem,
        compile=compile_readiness(resolved.kind if resolved else "cpu"),
        compile_mode=compile_mode,
        advice=advise(topology, cpus, _native.binding_problem(topology.memory_nodes[0])),
    )
