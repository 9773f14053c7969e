"""System settings that cost speed. numadeck shows the command and never runs it."""

from typing import Literal

import msgspec

from numadeck.hardware.machine import Topology

Topic = Literal["no_numa", "balancing", "huge_pages", "binding", "pinning", "quota", "threads"]


class Advice(msgspec.Struct, frozen=True):
    topic: Topic
    finding: str
    remedy: str
    command: str = ""


def advise(
    topology: Topology,
    cpus: tuple[int, ...] = (),
    binding_problem: str | None = None,
    pinning_problem: str | None = None,
) -> tuple[Advice, ...]:
    """`cpus` has one entry for each thread of a plan; the problems are a backend's."""
    found = []
    if topology.numa_problem:
        remedy = "Nothing is lost on a machine with one socket."
        found.append(Advice("no_numa", topology.numa_problem, remedy))
    if topology.numa_balancing and len(topology.memory_nodes) > 1:
        found.append(
            Advice(
                "balancing",
                "Automatic NUMA balancing is on.",
                "It interrupts threads to sample and move unbound pages; turn it off.",
                "sudo sysctl kernel.numa_balancing=0",
            )
        )
    if topology.huge_pages == "never":
        found.append(
            Advice(
                "huge_pages",
                "Transparent huge pages are off.",
                "Reading weights from small pages misses the TLB far more often; allow them.",
                "echo madvise | sudo tee /sys/kernel/mm/transparent_hugepage/enabled",
            )
        )
    if binding_problem and not topology.numa_problem:
        found.append(
            Advice(
                "binding",
                f"Memory cannot be bound to nodes ({binding_problem}), so it runs unbound.",
                "A container's default system call filter does this; grant it CAP_SYS_NICE.",
                "docker run --cap-add SYS_NICE ...",
            )
        )
    if pinning_problem and not topology.numa_problem:
        found.append(
            Advice(
                "pinning",
                f"Threads cannot be pinned ({pinning_problem}), so they may leave their node.",
                "Allow the sched_setaffinity system call, and check the CPUs that are allowed.",
                "grep Cpus_allowed_list /proc/self/status",
            )
        )
    return (*found, *_thread_advice(topology, cpus))


def _thread_advice(topology: Topology, cpus: tuple[int, ...]) -> list[Advice]:
    found = []
    quota, threads, distinct = topology.limits.cpu_quota, len(cpus), len(set(cpus))
    if quota is not None and threads > max(1, quota):
        found.append(
            Advice(
                "quota",
                f"The CPU quota of {quota:g} is below the {threads} threads.",
                f"The kernel pauses them all when it runs out; use --threads {max(1, int(quota))}, "
                "or raise the quota.",
                f"docker update --cpus {threads} CONTAINER",
            )
        )
    if threads > distinct:
        found.append(
            Advice(
                "threads",
                f"{threads} threads share {distinct} CPU{'s' if distinct > 1 else ''}.",
                f"They wait for each other at every barrier; use --threads {distinct}.",
            )
        )
    return found
