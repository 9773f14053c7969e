"""`numadeck devices`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

from numadeck.cli.flags import AsJson
from numadeck.cli.output import print_json
from numadeck.errors import DeviceError
from numadeck.monitor import Monitor
from numadeck.settings import Settings

if TYPE_CHECKING:
    from numadeck.hardware.device_report import DeviceCard


def devices(
    settings: Settings,
    monitor: Monitor,
    bandwidth: Annotated[
        bool, typer.Option("--bandwidth", help="Measure each node reading each node's memory.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Show devices, topology, limits and advice, and what the settings resolve to."""
    from numadeck.backends.native.bandwidth import probe_bandwidth
    from numadeck.cli.machine_tables import print_bandwidth, print_machine
    from numadeck.service.machine import describe_machine

    machine = describe_machine(settings)
    if machine.problem or machine.resolved is None:
        raise DeviceError(str(machine.problem))
    device, topology = machine.resolved, machine.topology
    measured = probe_bandwidth(topology, monitor) if bandwidth else None
    if not as_json:
        print_machine(machine, device)
        if measured:
            print_bandwidth(measured)
        return
    print_json(
        {
            "device": device.name,
            "dtype": device.dtype,
            "backend": device.backend,
            "nodes": [
                msgspec.structs.asdict(node) | {"cpus": node.cpus} for node in topology.nodes
            ],
            "resolved": device,
            "topology": topology,
            **msgspec.structs.asdict(machine.devices),
            "cards": _cards_as_json(machine.devices.cards),
            "isas": machine.isas,
            "compile": machine.compile.checks,
            "advice": machine.advice,
            "bandwidth": measured,
        }
    )


def _cards_as_json(cards: Sequence["DeviceCard"]) -> list[dict[str, Any]]:
    """Scripts may read `use_mps_device`, so it stays wherever the settings still paste with it."""
    plain = [msgspec.to_builtins(card) for card in cards]
    if not _has_transformers_5():
        for card in plain:
            card["training"]["use_mps_device"] = card["kind"] == "mps"
    return plain


def _has_transformers_5() -> bool:
    import importlib.metadata

    try:
        return int(importlib.metadata.version("transformers").partition(".")[0]) >= 5
    except importlib.metadata.PackageNotFoundError:
        return False
