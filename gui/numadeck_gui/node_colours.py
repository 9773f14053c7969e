"""One colour for each node, wherever it appears. Shards of one node are shades of its colour."""

from collections import Counter
from collections.abc import Sequence

from PySide6.QtGui import QColor

from numadeck.protocol.reports import LoadPlan, Shard, Topology
from numadeck_gui.shell import theme


def node_colour(topology: Topology | None, node: int | None) -> QColor:
    """Colours go by position, because node ids may have gaps."""
    ids = [each.id for each in topology.nodes] if topology else []
    return theme.current().node(ids.index(node) if node in ids and node is not None else node)


def shard_colours(topology: Topology | None, shards: Sequence[Shard]) -> list[QColor]:
    """By the node that holds each shard's memory."""
    totals = Counter(shard.memory_node for shard in shards)
    seen: Counter[int] = Counter()
    colours = []
    for node in (shard.memory_node for shard in shards):
        colours.append(
            theme.blend(node_colour(topology, node), 1 - 0.8 * seen[node] / totals[node])
        )
        seen[node] += 1
    return colours


def shard_names(shards: Sequence[Shard]) -> list[str]:
    if len({shard.memory_node for shard in shards}) == len(shards):
        return [f"Node {shard.memory_node}" for shard in shards]
    return [f"Shard {at} on node {shard.memory_node}" for at, shard in enumerate(shards)]


def device_colour(topology: Topology | None, name: str) -> QColor:
    """The first GPU has the accent, and further ones the colours that the nodes leave."""
    index, nodes = int(name.partition(":")[2] or 0), len(topology.nodes) if topology else 0
    return theme.current().node(max(3, nodes) + index - 1 if index else None)


def host_colour(topology: Topology | None, place: int, device: str = "") -> QColor:
    """By its place among the hosts, after this machine's nodes. Its GPUs are a shade of it."""
    colour = theme.current().node((len(topology.nodes) if topology else 1) + place)
    return colour if device in ("", "cpu") else theme.blend(colour, 0.6)


def part_colour(topology: Topology | None, plan: LoadPlan, part: LoadPlan) -> QColor:
    """Of a part that lies on none of this machine's nodes."""
    if part.host:
        place = [share.host for share in plan.shares].index(part.host)
        return host_colour(topology, place, part.device)
    return device_colour(topology, part.device)
