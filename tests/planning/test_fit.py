import pytest
from msgspec.structs import replace

from numadeck.errors import FitError
from numadeck.hardware.devices import ResolvedDevice, resolve_device
from numadeck.planning.fit import credit_for
from numadeck.planning.mixing import choose_raised
from numadeck.planning.review import require_fit, review_plan
from numadeck.settings import Settings
from numadeck.settings.parser import parse_settings
from numadeck.units import format_bytes
from tests.devices.hardware import AMPERE, FakeProbe
from tests.planning.machines import GIB, FakeNode, cgroup_v2, cores, machine, two_sockets
from tests.planning.shapes import eight_billion

MODEL = eight_billion()  # 7.95 GiB in q8_0, and 0.5 GiB of KV cache.


def nodes_with(*free):
    return machine({at: FakeNode(cores(4 * at, 4), 32, size) for at, size in enumerate(free)})


def assert_suggestions_fit(review, topology, **settings):
    assert review.would_fit
    for suggestion in review.would_fit:
        changes = dict(change.split() for change in suggestion.split(" and "))
        parsed = parse_settings(changes)
        changed = settings | {key: getattr(parsed, key) for key in changes}
        assert MODEL.review(topology, **changed).fit.fits, suggestion


def mixed_review(topology, settings):
    given = MODEL.checkpoint, MODEL.program, settings, topology, ResolvedDevice()
    return review_plan(*given, formats=choose_raised(*given, None))


def test_sizes_follow_from_the_parameter_count():
    review = MODEL.review(nodes_with(5, 5))
    bits = {"auto": 8.5, "fp32": 32, "fp16": 16, "bf16": 16, "q8_0": 8.5, "q8align": 9}
    layers = {"q4_0": 4.5, "iq4_nl": 4.5, "mxfp4": 4.25, "q5_0": 5.5}
    bits |= {name: (6.98 * own + 1.05 * 8.5) / 8.03 for name, own in layers.items()}
    layers = {"q6_k": 6.5625, "q5_k": 5.5, "q4_k": 4.5, "iq4_xs": 4.25, "q3_k": 3.4375}
    bits |= {name: (6.98 * own + 1.05 * 6.5625) / 8.03 for name, own in layers.items()}
    for option in review.formats:
        assert option.weight_bytes == pytest.approx(8.03e9 * bits[option.quant] / 8, rel=0.002)
    assert [each.quant for each in review.formats if not each.fits] == ["fp32", "fp16", "bf16"]
    assert review.fit.cache_bytes == pytest.approx(32 * 8 * 256 * 2 * 4096, rel=0.02)


@pytest.mark.parametrize("placement", ["split", "mirror"])
@pytest.mark.parametrize("free", [(6.5, 7), (20, 7.5)])
def test_the_largest_budget_nearly_fills_the_tightest_node(free, placement):
    topology = nodes_with(*(each / 2 if placement == "split" else each for each in free))
    budget = MODEL.review(topology, placement=placement).largest_budget
    fit = mixed_review(topology, Settings(placement=placement, weight_budget=budget)).fit
    assert fit.fits
    assert max(pool.needed_bytes / pool.headroom_bytes for pool in fit.pools) > 0.8


def test_a_mirror_that_overflows_one_node_is_refused_for_that_node():
    topology = nodes_with(20, 6)
    review = MODEL.review(topology, placement="mirror")
    assert [pool.fits for pool in review.fit.pools] == [True, False]
    assert review.would_fit == ("placement split", "nodes 0", "quant q5_k")
    assert_suggestions_fit(review, topology, placement="mirror")
    with pytest.raises(FitError, match=r"^Node 1 needs 7\.\d+ GiB, but has 6 GiB free.*nodes 0"):
        require_fit(review, Settings())


def test_overcommit_loads_anyway_with_a_warning():
    review = MODEL.review(nodes_with(1), overcommit=True)
    require_fit(review, Settings(overcommit=True))
    assert not review.fit.fits
    assert "overcommit" in review.warnings[0]


def test_the_longest_context_that_fits_is_offered():
    topology = nodes_with(13)
    review = MODEL.review(topology, context=131072)
    assert review.would_fit == ("context 32768",)
    assert not MODEL.review(topology, context=65536).fit.fits


def test_changes_are_combined_when_none_is_enough_alone():
    topology = nodes_with(3, 3)
    review = MODEL.review(topology, placement="mirror", context=32768)
    assert " and " in review.would_fit[0]
    assert_suggestions_fit(review, topology, placement="mirror", context=32768)


def test_a_hopeless_model_says_so():
    with pytest.raises(FitError, match="choose a smaller model"):
        require_fit(MODEL.review(nodes_with(1, 1)), Settings())


def test_shards_without_memory_of_their_own_add_up_on_the_nearest_node():
    topology = machine({0: FakeNode(cores(0, 3), 12), 1: FakeNode(cores(3, 1)), 2: FakeNode((), 9)})
    assert MODEL.review(topology).fit.fits
    (problem,) = MODEL.review(topology, placement="mirror").fit.problems
    assert problem.startswith("Node 0 needs")


@pytest.mark.parametrize(("cached", "fits"), [(11 * GIB, True), (GIB, False)])
def test_a_cgroup_that_is_mostly_page_cache_has_room(cached, fits):
    files = {"memory.max": 12 * GIB, "memory.current": 12 * GIB}
    files["memory.stat"] = f"inactive_file {cached}"
    fit = MODEL.review(two_sockets(files=cgroup_v2(files))).fit
    assert (fit.fits, fit.limited_by) == (fits, "cgroup")
    assert fits or "cgroup" in fit.problems[0]


def test_the_model_being_replaced_is_credited_only_with_what_it_holds():
    loaded = MODEL.plan(nodes_with(30, 30), context=131072)
    crowded = nodes_with(1, 1)
    credit = credit_for(loaded, {0: 4 * GIB, 1: 4 * GIB})
    assert not MODEL.review(crowded).fit.fits
    assert MODEL.review(crowded, credit=credit).fit.fits
    assert not MODEL.review(crowded, credit=credit, context=131072).fit.fits
    assert sum(credit_for(loaded, {0: 99 * GIB, 1: 99 * GIB}).node_bytes.values()) < 26 * GIB


def test_a_torch_plan_is_held_against_device_memory():
    def gpu(free):
        sizes = {"total_bytes": 24 * GIB, "free_bytes": free * GIB}
        return ResolvedDevice("cuda:0", "cuda", 0, "bf16", "torch", "CUDA 0", **sizes)

    host = nodes_with(2, 2)
    roomy = MODEL.review(host, gpu(22))
    assert (roomy.fit.fits, roomy.fit.limited_by) == (True, "device")
    assert MODEL.review(host, gpu(12)).plan.parts
    tight = MODEL.review(host, gpu(12), device_layers="all")
    assert "12 GiB is free on CUDA 0" in tight.fit.problems[0]
    assert tight.would_fit == ("quant q8_0",)
    assert MODEL.review(host, gpu(12), credit_for(roomy.plan, {})).plan == roomy.plan


def test_a_device_gets_back_the_whole_kv_cache_but_never_more_than_its_cap():
    def gpu(**settings):
        return resolve_device(Settings(**settings), FakeProbe(cuda=[AMPERE]))

    host = nodes_with(2, 2)
    loaded = MODEL.review(host, gpu(), context=65536)
    credit = credit_for(loaded.plan, {})
    full = replace(gpu(), free_bytes=40 * GIB - loaded.fit.weight_bytes - loaded.fit.cache_bytes)
    assert MODEL.review(host, full, credit).fit.headroom_bytes == 40 * GIB
    capped = MODEL.review(host, gpu(memory_fraction=0.25), credit, device_layers="all").fit
    assert (capped.fits, capped.headroom_bytes) == (False, 10 * GIB)


def test_byte_counts_read_well():
    counts = 0, 999, 1000, 1536 << 10, 5 * GIB, 3 << 40
    expected = ["0 B", "999 B", "0.977 KiB", "1.5 MiB", "5 GiB", "3.00 TiB"]
    assert list(map(format_bytes, counts)) == expected
