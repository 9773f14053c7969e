"""Plans for machines that are described here, and the bundled shapes of real models."""

from functools import cache

import pytest
from msgspec.structs import replace

from numadeck.errors import DeviceError, SettingsError
from numadeck.formats import FORMATS, row_bytes
from numadeck.hardware.devices import resolve_device, with_other_gpus
from numadeck.hardware.probe import DeviceFacts
from numadeck.loading.inspection import inspect_model
from numadeck.monitor import Monitor
from numadeck.planning.ceiling import Bandwidth, Link, decode_ceiling
from numadeck.planning.estimate import AttentionSpeed, FormatSpeed, MachineSpeeds
from numadeck.planning.fit import check_fit, credit_for, shard_weight_bytes
from numadeck.planning.planner import build_plan
from numadeck.planning.review import review_plan
from numadeck.settings.parser import parse_settings
from tests.devices.hardware import AMPERE, TURING, FakeProbe
from tests.planning.machines import GIB, FakeNode, cores, machine, two_sockets

LARGE = DeviceFacts("RTX 4090", 24 * GIB, (8, 9), supports_bf16=True)
SMALL = DeviceFacts("RTX 3060", 12 * GIB, (8, 6), supports_bf16=True)
UNIFIED = DeviceFacts("GB10", 120 * GIB, (12, 1), supports_bf16=True, is_integrated=True)
WORKSTATION = two_sockets(16, 256)


@cache
def shape(name):
    found = inspect_model(f"random:{name}", "auto", Monitor())
    return found.checkpoint, found.mapped.program


def given(name, gpus, topology=WORKSTATION, **choices):
    settings = parse_settings({"quant": "q4_0"} | choices)
    return *shape(name), settings, topology, resolve_device(settings, FakeProbe(cuda=gpus))


def plan_and_fit(*arguments, **choices):
    checkpoint, program, settings, topology, device = given(*arguments, **choices)
    plan = build_plan(checkpoint, program, settings, topology, device)
    return plan, check_fit(plan, program, topology, device)


def assert_every_byte_has_one_place(plan, program):
    names = [each.name for part in plan.each_part for each in part.weights]
    assert sorted(names) == sorted(each.name for each in program.weights)
    for weight, planned in zip(program.weights, plan.weights, strict=True):
        if not weight.is_vector and weight.role != "router":
            stored = weight.count * weight.rows * row_bytes(planned.format, weight.columns)
            assert stored <= sum(planned.shard_bytes) <= 1.07 * stored, weight.name
    bounds = [0, *(each.stop for each in plan.segments)]
    assert [each.start for each in plan.segments] == bounds[:-1]
    assert bounds[-1] == len(program.operations)


def layers_of(part, *roles):
    return sorted({each.layer for each in part.weights if each.role in roles} - {None})


@pytest.mark.parametrize("name", ["671b-experts", "120b-experts", "70b-dense"])
def test_one_gpu_is_filled_and_the_rest_is_split_across_the_nodes(name):
    plan, fit = plan_and_fit(name, [LARGE])
    host, gpu = plan.parts
    assert_every_byte_has_one_place(plan, program := shape(name)[1])
    assert [(pool.label, pool.fits) for pool in fit.pools] == [
        ("Node 0", True), ("Node 1", True), ("CUDA 0 (RTX 4090)", True),
    ]  # fmt: skip
    assert fit.weight_bytes == sum(shard_weight_bytes(plan))
    in_layers = [each.shard_bytes for each in host.weights if each.layer is not None]
    first, second = map(sum, zip(*in_layers, strict=True))
    assert first == pytest.approx(second, rel=0.01)
    assert [each.role for each in gpu.weights].count("head") == 1
    if program.routings:
        assert layers_of(gpu, "output") == list(range(len(program.layers)))
        assert not host.cache.pools
        one_more = {"cpu_experts": len(layers_of(host, "up")) - 1, "device_layers": "all"}
    else:
        assert layers_of(host, "up") + layers_of(gpu, "up") == list(range(len(program.layers)))
        one_more = {"device_layers": len(layers_of(gpu, "up")) + 1}
    fuller = plan_and_fit(name, [LARGE], **one_more)[1].pools[-1]
    assert fuller.needed_bytes > 0.95 * fuller.headroom_bytes


@pytest.mark.parametrize(("name", "has_host"), [("30b-experts", False), ("120b-experts", True)])
@pytest.mark.parametrize(
    "gpus", [[LARGE, SMALL], [SMALL, LARGE]], ids=["large first", "small first"]
)
def test_unequal_gpus_take_consecutive_layers_by_their_memory(name, has_host, gpus):
    plan, fit = plan_and_fit(name, gpus, device="cuda:0, CUDA:1")
    first, second = plan.parts[-2:]
    assert_every_byte_has_one_place(plan, program := shape(name)[1])
    assert (first.device, second.device, bool(plan.placed_part)) == ("cuda:0", "cuda:1", has_host)
    assert layers_of(first, "output") + layers_of(second, "output") == list(
        range(len(program.layers))
    )
    assert fit.fits
    shares = [pool.needed_bytes / pool.headroom_bytes for pool in fit.pools[-2:]]
    assert shares[0] == pytest.approx(shares[1], abs=0.15)


def test_auto_adds_the_other_gpus_that_are_alike():
    settings, probe = parse_settings({}), FakeProbe(cuda=[LARGE, TURING, SMALL])
    assert with_other_gpus(resolve_device(settings, probe), settings, probe).names == (
        "cuda:0",
        "cuda:2",
    )
    named = parse_settings({"device": "cuda"})
    assert with_other_gpus(resolve_device(named, probe), named, probe).names == ("cuda:0",)
    mixed = resolve_device(parse_settings({"device": ["cuda:0", "cuda:1"]}), probe)
    assert {(each.dtype, each.has_kernels) for each in mixed.each} == {("fp16", False)}
    with pytest.raises(DeviceError, match=r"cuda:7 .* does not exist"):
        resolve_device(parse_settings({"device": "cuda:0,cuda:7"}), probe)


@pytest.mark.parametrize(
    "wrong",
    [
        {"device": "cuda:0,cuda:0"}, {"device": "cuda:0,cpu"}, {"device": "cuda,cuda:1"},
        {"device": "cuda:0,npu:1"}, {"device": "cuda:0,"},
        {"cpu_experts": "-1"}, {"device_layers": "most"},
    ],
)  # fmt: skip
def test_wrong_divisions_are_refused_by_name(wrong):
    with pytest.raises(SettingsError, match=next(iter(wrong))):
        parse_settings(wrong)


def test_unified_memory_is_counted_once():
    topology = machine({0: FakeNode(cores(0, 20), 120)})
    whole, fit = plan_and_fit("120b-experts", [UNIFIED], topology)
    assert (whole.parts, fit.fits) == ((), True)
    divided, fit = plan_and_fit("120b-experts", [UNIFIED], topology, cpu_experts=18, batch=2048)
    assert_every_byte_has_one_place(divided, shape("120b-experts")[1])
    assert (fit.fits, fit.headroom_bytes) == (True, topology.headroom_bytes)
    assert not any(part.stream_bytes for part in divided.parts)
    assert not plan_and_fit("120b-experts", [UNIFIED], topology, quant="bf16")[0].parts
    fit = plan_and_fit("120b-experts", [UNIFIED], topology, quant="bf16", cpu_experts=18)[1]
    assert all(pool.fits for pool in fit.pools)
    assert "shares the host's memory" in fit.problems[0]


def test_what_fits_one_gpu_or_names_the_cpu_stays_whole():
    assert plan_and_fit("8b-dense", [LARGE])[0].label == "cuda:0"
    assert plan_and_fit("120b-experts", [LARGE], device="cpu")[0].label == "CPU"
    review = review_plan(*given("small", [LARGE], device="cpu", cpu_experts=3))
    assert (review.division, "cpu_experts" in review.choices) == (None, False)
    assert any("cpu_experts has no effect" in each for each in review.warnings)


def test_a_long_batch_keeps_room_for_two_layers_of_visiting_experts():
    plan, fit = plan_and_fit("120b-experts", [LARGE], batch=2048)
    host, gpu = plan.parts
    layer = sum(sum(each.shard_bytes) for each in host.weights if each.layer == 0)
    assert fit.fits
    assert 2 * layer < gpu.stream_bytes < 2.5 * layer
    assert gpu.scratch_bytes[0] > gpu.stream_bytes


def test_the_replaced_model_and_a_draft_count_on_each_device():
    checkpoint, program, settings, topology, device = given("120b-experts", [LARGE])
    plan, fit = plan_and_fit("120b-experts", [LARGE])
    credit = credit_for(plan, {0: 256 * GIB, 1: 256 * GIB})
    assert sum(credit.node_bytes.values()) == sum(pool.needed_bytes for pool in fit.pools[:2])
    full = replace(device, free_bytes=device.free_bytes - credit.device_bytes["cuda:0"])
    assert review_plan(checkpoint, program, settings, topology, full, credit).plan == plan
    drafted = review_plan(checkpoint, program, settings, topology, device, draft=shape("8b-dense"))
    assert (drafted.fit.fits, drafted.draft.label) == (True, "cuda:0")
    assert drafted.division.cpu_experts > len(layers_of(plan.parts[0], "up"))


def speeds(byte_s, bandwidth=None):
    formats = {
        name: FormatSpeed(*(factor * row.bits_per_weight / 8 * byte_s for factor in (1, 0.01, 1)))
        for name, row in FORMATS.items()
    }
    attention = AttentionSpeed(byte_s, 0)
    return MachineSpeeds(32, 2, formats, attention, attention, 0, 0, bandwidth)


def test_the_review_explains_and_its_slider_agrees_with_the_plans():
    links = tuple(Link(a, b, 16, 1e11 if a == b else 4e10) for a in (0, 1) for b in (0, 1))
    bandwidth = Bandwidth(links, 2e11, devices={"cuda:0": 1e12})
    known = {"torch on cuda:0": speeds(1e-12), "native on cpu": speeds(1 / 2e11, bandwidth)}
    measured = replace(known["torch on cuda:0"], beside=known)
    review = review_plan(*given("30b-experts", [SMALL]), speeds=measured)
    division, plan = review.division, review.plan
    assert "fewest that leave room" in review.choices["cpu_experts"].reason
    assert review.choices["nodes"].value == "2 nodes"
    assert [each.label for each in review.holdings] == ["48 layers on cuda:0"]
    assert review.traffic.crossings == 2 * division.cpu_experts + 1

    # Each token reads 8 of the 128 experts of a layer.
    away = sum(sum(w.shard_bytes) for w in plan.parts[0].weights if w.layer is not None) / 16
    seconds = away / 2e11 + (review.traffic.weight_bytes - away) / 1e12
    ceiling = decode_ceiling(plan, review.traffic, bandwidth)
    assert ceiling.tokens_per_second == pytest.approx(1 / seconds, rel=0.01)
    assert decode_ceiling(plan, review.traffic, replace(bandwidth, devices={})) is None
    [own] = [each.estimate for each in review.formats if each.quant == "q4_0"]
    assert own.decode_tps == pytest.approx(1 / seconds, rel=0.02)

    rates = [option.estimate.decode_tps for option in division.options]
    assert (len(rates), rates) == (97, sorted(rates))
    for option in division.options[::12]:
        counts = {"device_layers": option.device_layers, "cpu_experts": option.cpu_experts}
        fit = plan_and_fit("30b-experts", [SMALL], **counts)[1]
        assert fit.fits == option.fits
        assert 0 <= option.device_bytes - fit.pools[-1].needed_bytes < 0.7 * GIB


def test_a_division_that_does_not_fit_points_back_to_auto():
    review = review_plan(*given("30b-experts", [SMALL], cpu_experts=2, device_layers="all"))
    assert "is free on CUDA 0" in review.fit.problems[0]
    assert review.would_fit[0] == "cpu_experts auto and device_layers auto"


@pytest.mark.parametrize(
    ("gpu", "choices", "reason"),
    [
        (AMPERE, {}, "Triton is installed"),
        (AMPERE, {"compile": "off"}, "Triton is installed"),
        (AMPERE, {"compile": "on"}, "compile takes their place"),
        (AMPERE, {"kernels": "off"}, "turned off"),
        (TURING, {}, "they need an NVIDIA GPU from Ampere on"),
    ],
)
def test_the_kernels_are_on_by_default_where_they_can_run(gpu, choices, reason):
    pytest.importorskip("triton")
    device = resolve_device(parse_settings(choices), FakeProbe(cuda=[gpu]))
    assert (device.has_kernels, device.kernels_reason) == (reason == "Triton is installed", reason)


def test_filling_the_machine_fills_the_nodes_behind_a_full_gpu():
    review = review_plan(*given("671b-experts", [LARGE]))
    room = 0.9 * 512 * GIB + review.fit.pools[-1].weight_bytes
    assert review.largest_budget == pytest.approx(room, rel=0.02)


def test_without_a_c_compiler_weights_are_not_stored_for_the_kernels(monkeypatch, tmp_path):
    pytest.importorskip("triton")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    device = resolve_device(parse_settings({}), FakeProbe(cuda=[AMPERE]))
    assert (device.has_kernels, "install gcc" in device.kernels_reason) == (False, True)
