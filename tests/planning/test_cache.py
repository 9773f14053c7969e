"""The page pools: their sizes, what the review says of them, and the remedies."""

import pytest

from numadeck.errors import SettingsError
from numadeck.hardware.devices import ResolvedDevice
from numadeck.planning.plan import PAGE
from tests.planning.machines import GIB, FakeNode, cores, machine, two_sockets
from tests.planning.shapes import Shape, eight_billion, seven_billion_windowed

MACHINE = two_sockets()
TORCH = ResolvedDevice(backend="torch", dtype="bf16")
DENSE, WINDOWED = eight_billion(), seven_billion_windowed()
BACKENDS = pytest.mark.parametrize("device", [None, TORCH], ids=["native", "torch"])


def node_with(free):
    return machine({0: FakeNode(cores(0, 4), 64, free)})


def cache_bytes(shape, device=None, **settings):
    return sum(shape.plan(MACHINE, device, **settings).cache.shard_bytes)


@BACKENDS
@pytest.mark.parametrize(("parallel", "limit"), [(1, GIB), (8, 5 * GIB)])
def test_a_window_bounds_the_cache_of_a_long_context(device, parallel, limit):
    windows = parallel * 4096 * 32 * 8 * 2 * 128 * 2  # Layers, heads, key and value, fp16.
    assert windows < cache_bytes(WINDOWED, device, context=131072, parallel=parallel) < limit


@pytest.mark.parametrize(
    ("device", "context", "released"),
    [(None, None, 545_259_520), (None, 131072, 17_448_304_640), (TORCH, None, 536_870_912)],
)
def test_without_windows_the_default_cache_is_as_released(device, context, released):
    assert cache_bytes(DENSE, device, context=context) == released


def test_a_window_never_takes_more_than_the_whole_pool():
    assert cache_bytes(WINDOWED, context=8192) == cache_bytes(DENSE, context=8192)


@pytest.mark.parametrize("window", [1, 100, 128, 129, 300])
@pytest.mark.parametrize(("parallel", "batch"), [(1, 1), (1, 200), (2, 2), (2, 130), (3, 256)])
def test_a_windowed_pool_holds_the_worst_step(window, parallel, batch):
    plan = Shape(window=window).plan(MACHINE, context=8192, parallel=parallel, batch=batch)

    def most_pages(tokens):
        starts = range(4 * PAGE, 5 * PAGE)
        return max((at + tokens - 1) // PAGE - (at + 1 - window) // PAGE + 1 for at in starts)

    pages = {tokens: most_pages(tokens) for tokens in range(1, batch + 1)}
    worst = {0: 0}  # By the tokens in the step, as replies are added to it.
    for _ in range(parallel):
        for used, held in list(worst.items()):
            for tokens in range(1, batch - used + 1):
                worst[used + tokens] = max(worst.get(used + tokens, 0), held + pages[tokens])
    assert max(worst.values()) <= plan.cache.pools[0].pages


@BACKENDS
def test_the_review_tells_what_each_kind_holds(device):
    local = {"window": 512, "kv_heads": 2}
    shape = Shape(layers=3, attentions={0: local, 1: local})
    review = shape.review(MACHINE, device, context=4096, cache_tokens=12288, parallel=4)
    assert [(each.label, each.tokens, each.replies) for each in review.holdings] == [
        ("2 layers, window of 512", 4 * (512 + PAGE) + 256 + 3 * PAGE, 4),
        ("1 layer", 12288, 3),
    ]
    windowed, whole = review.holdings
    assert "each of 4 replies" in windowed.reason
    assert "cache_tokens" in whole.reason
    assert windowed.size_bytes == pytest.approx(2 * 2 * windowed.tokens * 64 * 2, rel=0.07)
    assert windowed.size_bytes + whole.size_bytes == review.fit.cache_bytes


def test_each_layers_heads_decide_where_its_rows_are_cut():
    wide = {"heads": 41, "kv_heads": 41, "key_width": 64}
    plan = Shape(width=16, attentions={1: wide}).plan(MACHINE)
    [query] = [each for each in plan.weights if each.name == "layers.1.query"]
    assert query.row_bounds == (0, 21 * 64, 41 * 64)


def test_a_step_has_no_more_replies_than_tokens():
    choice = Shape().review(MACHINE, batch=4).choices["parallel"]
    assert choice.value == "4"
    assert "lowered from 8" in choice.reason


@pytest.mark.parametrize(
    ("context", "cause"), [(2048, "the context of 2,048"), (None, "the default context of 4,096")]
)
def test_a_cache_below_the_context_is_refused(context, cause):
    with pytest.raises(SettingsError, match=f"is 1,000.*{cause}.*context to 1,000") as caught:
        Shape().review(MACHINE, context=context, cache_tokens=1000)
    assert caught.value.setting == "cache_tokens"


@pytest.mark.parametrize(
    ("cache_tokens", "max_context", "tokens"),
    [(None, 8192, 4096), (None, 1000, 1024), (16384, 8192, 16384), (16384, 1000, 2 * 1024)],
)
def test_a_draft_has_pools_of_its_own(cache_tokens, max_context, tokens):
    draft = Shape(layers=1, max_context=max_context)
    review = Shape().review(MACHINE, draft=draft, cache_tokens=cache_tokens, parallel=2)
    own, beside = review.holdings
    assert (beside.label, beside.tokens) == ("1 draft layer", tokens)
    assert own.size_bytes + beside.size_bytes == review.fit.cache_bytes


@pytest.mark.parametrize(
    ("free", "remedy"),
    [
        (13, "cache_tokens 32768"),
        (10, "cache_tokens 12000"),
        (9.5, "context 8192 and cache_tokens 8192"),
    ],
)
def test_the_pool_gives_way_before_the_context(free, remedy):
    review = DENSE.review(node_with(free), context=12000, cache_tokens=100_000)
    assert [each for each in review.would_fit if each.startswith("c")] == [remedy]


def test_fewer_replies_are_offered_only_where_windows_make_them_cost():
    topology = node_with(9)
    assert "parallel 2" in WINDOWED.review(topology, context=131072).would_fit
    assert not WINDOWED.review(topology, context=131072, parallel=4).fit.fits
    assert DENSE.review(topology, context=131072).would_fit == ("context 4096",)


def test_a_combination_keeps_the_context_if_fewer_replies_are_enough():
    review = WINDOWED.review(node_with(5), context=131072)
    assert review.would_fit == ("quant q4_0 and parallel 1",)
