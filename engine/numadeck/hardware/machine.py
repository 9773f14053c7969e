"""A machine's CPUs, memory and limits, as plain data."""

import msgspec


class Core(msgspec.Struct, frozen=True):
    cpus: tuple[int, ...]  # SMT siblings.
    socket: int = 0
    efficient: bool = False  # One of the slow cores of a hybrid CPU.


class SharedCache(msgspec.Struct, frozen=True):
    """A last-level cache."""

    level: int
    size_bytes: int
    cpus: tuple[int, ...]


class Node(msgspec.Struct, frozen=True):
    """A NUMA node. It may lack cores or memory, and ids may have gaps."""

    id: int
    cores: tuple[Core, ...]  # Every online core, whether this process may use it or not.
    memory_bytes: int
    available_bytes: int  # Free memory plus reclaimable cache.
    distances: dict[int, int]  # By node id; 10 is local.
    reserved_huge_bytes: int = 0  # Set aside for hugetlbfs, so not available.

    @property
    def cpus(self) -> tuple[int, ...]:
        return tuple(sorted(cpu for core in self.cores for cpu in core.cpus))


class Limits(msgspec.Struct, frozen=True):
    """What affinity and control groups leave to this process. None means unlimited."""

    cpus: tuple[int, ...]
    memory_nodes: tuple[int, ...]
    cpu_quota: float | None = None  # In CPUs.
    memory_limit_bytes: int | None = None
    memory_headroom_bytes: int | None = None  # Under the limit; page cache counts as free.
    cgroup_version: int | None = None  # Of the memory controller.


class Topology(msgspec.Struct, frozen=True):
    cpu_model: str
    nodes: tuple[Node, ...]
    limits: Limits
    memory_bytes: int
    available_bytes: int  # On the host; see also `headroom_bytes`.
    caches: tuple[SharedCache, ...] = ()
    huge_pages: str | None = None  # The transparent mode: "always", "madvise" or "never".
    huge_page_bytes: int = 0
    numa_balancing: bool = False
    # Set when the system shows no NUMA nodes, so that all of it is one unbound node.
    numa_problem: str | None = None

    @property
    def sockets(self) -> int:
        return len({core.socket for node in self.nodes for core in node.cores})

    @property
    def headroom_bytes(self) -> int:
        """The lower of the host's and the control group's."""
        limited = self.limits.memory_headroom_bytes
        return self.available_bytes if limited is None else min(limited, self.available_bytes)

    @property
    def memory_nodes(self) -> tuple[int, ...]:
        """The nodes that have memory which this process may use."""
        allowed = self.limits.memory_nodes
        return tuple(node.id for node in self.nodes if node.memory_bytes and node.id in allowed)

    @property
    def cpu_nodes(self) -> tuple[int, ...]:
        """The nodes that have CPUs which this process may use."""
        allowed = set(self.limits.cpus)
        return tuple(node.id for node in self.nodes if not allowed.isdisjoint(node.cpus))

    def node(self, node_id: int) -> Node:
        return next(node for node in self.nodes if node.id == node_id)

    def distance(self, start: int, end: int) -> int:
        return self.node(start).distances.get(end, 10 if start == end else 20)
