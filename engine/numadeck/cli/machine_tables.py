"""The machine, as tables."""

from collections.abc import Iterable

import msgspec

from numadeck.cli.output import print_facts, print_table
from numadeck.hardware.advice import Advice
from numadeck.hardware.device_report import DeviceReport
from numadeck.hardware.devices import ResolvedDevice
from numadeck.hardware.kernel_files import format_ids
from numadeck.hardware.machine import Topology
from numadeck.planning.ceiling import Bandwidth
from numadeck.protocol.machine_report import MachineReport
from numadeck.units import format_bytes


def print_machine(machine: MachineReport, device: ResolvedDevice) -> None:
    print_facts(
        "Chosen",
        {
            **device_choices(device),
            "instruction sets": ", ".join(machine.isas),
            "torch.compile": "; ".join(machine.compile.missing) or "ready",
        },
    )
    _print_devices(machine.devices)
    _print_topology(machine.topology)
    print_facts("Runtime", machine.devices.runtime)
    print_advice(machine.advice)


def device_choices(device: ResolvedDevice) -> dict[str, str]:
    kernels = f"{'on' if device.has_kernels else 'off'}: {device.kernels_reason}"
    return {
        "device": "; ".join(f"{each.label}: {each.device_reason}" for each in device.each),
        "backend": f"{device.backend}: {device.backend_reason}",
        "dtype": f"{device.dtype}: {device.dtype_reason}",
        **({} if device.kind == "cpu" else {"kernels": kernels}),
    }


def print_advice(advice: Iterable[Advice]) -> None:
    for each in advice:
        print_facts("Advice", {"found": each.finding, "remedy": each.remedy, "run": each.command})


def print_bandwidth(bandwidth: Bandwidth) -> None:
    rows = [
        (link.cpu_node, link.memory_node, link.threads, f"{link.bytes_per_second / 1e9:.1f}")
        for link in bandwidth.links
    ]
    together = ("all", "nearest", "", f"{bandwidth.total_bytes_per_second / 1e9:.1f}")
    title = f"Read bandwidth ({bandwidth.problem})" if bandwidth.problem else "Read bandwidth"
    print_table(title, ("CPUs of node", "Memory of node", ">Threads", ">GB/s"), [*rows, together])


def _print_devices(report: DeviceReport) -> None:
    print_table(
        "Devices",
        ("Name", "Model", ">Memory", "Capability", "Default dtype"),
        (
            (c.name, c.label, format_bytes(c.total_bytes), c.capability or "", c.default_dtype)
            for c in report.cards
        ),
    )
    print_facts("Absent", report.absent)
    if len(report.peer_names) > 1:
        rows = zip(report.peer_names, report.peer_access, strict=True)
        print_table(
            "Peer access",
            ("From", *report.peer_names),
            ((name, *("yes" if can else "no" for can in row)) for name, row in rows),
        )
    training = {card.name: msgspec.json.encode(card.training).decode() for card in report.cards}
    print_facts("Safe training settings", training)


def _print_topology(topology: Topology) -> None:
    print_table(
        f"Nodes of {topology.sockets} × {topology.cpu_model}",
        ("Node", "CPUs", ">Cores", ">Efficient", ">Memory", ">Available", "Distances"),
        (
            (
                node.id,
                format_ids(node.cpus) or "none",
                len(node.cores),
                sum(core.efficient for core in node.cores),
                format_bytes(node.memory_bytes),
                format_bytes(node.available_bytes),
                " ".join(map(str, node.distances.values())),
            )
            for node in topology.nodes
        ),
    )
    print_table(
        "Shared caches",
        ("Level", ">Size", "CPUs"),
        ((f"L{c.level}", format_bytes(c.size_bytes), format_ids(c.cpus)) for c in topology.caches),
    )
    limits = topology.limits
    memory = limits.memory_limit_bytes
    print_facts(
        "Limits",
        {
            "allowed CPUs": format_ids(limits.cpus),
            "allowed memory nodes": format_ids(limits.memory_nodes),
            "CPU quota": f"{limits.cpu_quota:g} CPUs" if limits.cpu_quota else "none",
            "cgroup memory limit": format_bytes(memory) if memory else "none",
            "memory headroom": format_bytes(topology.headroom_bytes),
            "transparent huge pages": topology.huge_pages or "not supported",
            "NUMA balancing": "on" if topology.numa_balancing else "off",
        },
    )
