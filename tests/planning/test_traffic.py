from pathlib import Path

import numpy as np
import pytest

from numadeck.hardware.devices import ResolvedDevice
from numadeck.planning.ceiling import Bandwidth, Link, decode_ceiling
from numadeck.planning.step_reads import StepReads
from numadeck.planning.traffic import count_traffic
from tests.planning.machines import two_sockets
from tests.planning.shapes import Shape, eight_billion, seventy_billion, thirty_billion_experts

MACHINE = two_sockets()
BANDWIDTH = Bandwidth(
    tuple(
        Link(cpus, home, 4, 100e9 if cpus == home else 25e9) for cpus in (0, 1) for home in (0, 1)
    ),
    200e9,
)


def traffic_of(shape, depth=0, **settings):
    return count_traffic(shape.plan(MACHINE, **settings), shape.program, depth)


def test_only_the_chosen_experts_are_read():
    # Its makers give 3.3 billion active parameters, of which the embedding's 0.3 are not read.
    traffic = traffic_of(thirty_billion_experts(), quant="fp16")
    second_routers = 48 * 128 * 2048 * 4  # Each of the two shards routes for itself.
    assert traffic.weight_bytes == pytest.approx(2 * 3.04e9 + second_routers, rel=0.01)


def test_a_tied_embedding_is_read_once_and_a_mirror_no_more_than_a_split():
    sizes = traffic_of(Shape(tied=True)), traffic_of(Shape(), placement="mirror")
    assert len({traffic.weight_bytes for traffic in sizes}) == 1


def test_the_cache_read_grows_with_depth_up_to_the_window():
    position = 2 * 4 * (2 * 32 * 2 + 8)  # Layers, KV heads, then fp16 key and value and two gains.
    assert traffic_of(Shape(), 999).cache_bytes == 1000 * position
    assert traffic_of(Shape(window=100), 999).cache_bytes == 100 * position


def test_barriers_and_crossing_bytes_of_a_small_model():
    traffic = traffic_of(Shape(layers=3), quant="fp16")
    assert (traffic.barriers, traffic.shard_barriers) == (3 * 4 + 3, 3 * 2)
    attention, output, inner, down = 256, 256, 512, 256  # Queries, keys and values stay.
    assert traffic.exchanged_bytes == 4 * (3 * (attention + output + inner + down) + 1000 - 512)
    blocks = 48 * (attention + inner) // 32
    quantized = traffic_of(Shape(layers=3), quant="q8_0")
    assert quantized.exchanged_bytes == 3 * blocks + 4 * (3 * (output + down) + 1000 - 512)
    assert traffic.remote_read_bytes == 0
    assert traffic_of(Shape(), nodes=(0, 0)).exchanged_bytes == 0


@pytest.mark.parametrize(
    ("settings", "rate", "bottleneck"),
    [
        ({}, 200e9, "the memory of node"),
        ({"nodes": (1,)}, 100e9, "the memory of node 1"),
        ({"placement": "first"}, 50e9, "node 1 reading the memory of node 0"),
    ],
)
def test_the_ceiling_names_its_bottleneck(settings, rate, bottleneck):
    shape = eight_billion()
    plan = shape.plan(MACHINE, quant="fp16", **settings)
    ceiling = decode_ceiling(plan, count_traffic(plan, shape.program), BANDWIDTH)
    assert ceiling.tokens_per_second == pytest.approx(rate / (2 * 7.505e9), rel=0.002)
    assert ceiling.bottleneck.startswith(bottleneck)


def test_host_bandwidth_is_no_ceiling_for_an_accelerator():
    shape = Shape()
    plan = shape.plan(MACHINE, ResolvedDevice("cuda:0", "cuda", backend="torch"))
    assert decode_ceiling(plan, count_traffic(plan, shape.program), BANDWIDTH) is None


@pytest.mark.parametrize("make", [eight_billion, seventy_billion, thirty_billion_experts])
@pytest.mark.parametrize("depth", [1023, 4095])
def test_there_are_tasks_for_192_threads(make, depth):
    shape = make()
    traffic = count_traffic(shape.plan(two_sockets(96), quant="q4_0"), shape.program, depth)
    assert traffic.tasks_per_thread.keys() >= {"query", "attention", "output", "up", "down", "head"}
    scarce = {name: count for name, count in traffic.tasks_per_thread.items() if count < 1}
    # No task has under 16 rows, and this model's attention output has 2,048.
    assert scarce == ({"output": 128 / 192} if make is thirty_billion_experts else {})
    assert traffic.barriers == 4 * len(shape.program.layers) + 3


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("Llama 3 8B", eight_billion),
        ("Llama 3 70B", seventy_billion),
        ("Qwen3 30B-A3B", thirty_billion_experts),
    ],
)
def test_the_manual_gives_the_counts_for_two_sockets_of_96_cores(name, make):
    shape, topology = make(), two_sockets(96)
    split, first = (
        count_traffic(shape.plan(topology, quant="q4_0", placement=each), shape.program, 4095)
        for each in ("split", "first")
    )
    row = (
        f"| {name} | {split.barriers} | {split.shard_barriers} "
        f"| {min(split.tasks_per_thread.values()):.1f} "
        f"| {(split.weight_bytes + split.cache_bytes) / 1e6:,.0f} "
        f"| {split.redundant_bytes / 1e6:,.0f} "
        f"| {split.exchanged_bytes / 1e6:.1f} | {split.remote_read_bytes / 1e6:,.0f} "
        f"| {first.remote_read_bytes / 1e6:,.0f} |"
    )
    assert row in (Path(__file__).parents[2] / "docs/numa.md").read_text().splitlines()


@pytest.mark.parametrize("placement", ["split", "mirror", "first"])
def test_a_steps_reads_by_operation_add_up_to_each_nodes_flows(placement):
    shape = thirty_billion_experts()
    plan = shape.plan(MACHINE, placement=placement)
    reads, flows = StepReads(plan, shape.program), count_traffic(plan, shape.program, 999).flows
    alone, crowded = (reads.count([1000], np.full(48, experts)) for experts in (8.0, 16.0))
    assert alone.sum(0).tolist() == [
        sum(each.weight_bytes + each.cache_bytes for each in flows if each.memory_node == node)
        for node in (0, 1)
    ]
    assert (crowded - alone).sum() == 48 * 8 * 3 * 2048 * 768 * 34 / 32
