from collections import Counter
from itertools import pairwise

import msgspec
import pytest
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from hypothesis import given, settings
from hypothesis import strategies as st

from numadeck.errors import SettingsError
from numadeck.hardware.devices import ResolvedDevice
from numadeck.planning.division import cache_owners, row_bounds
from numadeck.planning.footprint import ROW_TILE
from numadeck.planning.plan import PAGE
from numadeck.planning.review import PlanReview
from tests.planning.machines import two_sockets
from tests.planning.shapes import Shape

MACHINE = two_sockets()
TORCH = ResolvedDevice(backend="torch", dtype="bf16")
thread_counts = st.lists(st.integers(1, 96), min_size=1, max_size=8).map(tuple)
seeded = settings(derandomize=True, deadline=None)


def by_role(plan, field):
    return {weight.role: getattr(weight, field) for weight in plan.weights}


@seeded
@given(
    threads=thread_counts,
    kv_heads=st.integers(1, 9),
    width=st.sampled_from([8, 24, 64, 80]),
    inner=st.integers(1, 3000),
    experts=st.sampled_from([0, 3]),
    context=st.integers(1, 3000),
    placement=st.sampled_from(["split", "mirror", "first"]),
)
def test_every_row_and_tile_is_placed_exactly_once(
    threads, kv_heads, width, inner, experts, context, placement
):
    shape = Shape(
        layers=1, heads=2 * kv_heads, kv_heads=kv_heads, width=width, inner=inner, experts=experts
    )
    cpus = tuple((4 * (shard % 2),) * count for shard, count in enumerate(threads))
    plan = shape.plan(MACHINE, cpus=cpus, context=context, placement=placement, quant="fp32")
    for weight, planned in zip(shape.program.weights, plan.weights, strict=True):
        spans = list(pairwise(planned.row_bounds))
        assert len(spans) == len(planned.shard_bytes) == len(threads)
        assert [row for span in spans for row in range(*span)] == list(range(weight.rows))
        assert all(at % ROW_TILE == 0 or at == weight.rows for at in planned.row_bounds)
        copies = len(threads) if planned.store == "mirror" else 1
        padding = 4 * ROW_TILE * weight.columns * weight.count
        assert 0 <= sum(planned.shard_bytes) / copies - 4 * weight.parameters < padding
    owned = Counter(plan.cache.pools[0].owners)
    assert owned.total() == kv_heads * -(-context // PAGE)
    tile = sum(plan.cache.shard_bytes) // owned.total()
    assert plan.cache.shard_bytes == tuple(tile * owned[at] for at in range(len(threads)))
    assert tile >= PAGE * 2 * width * 4


@seeded
@given(st.integers(1, 50_000), thread_counts, st.sampled_from([1, 24, 64, 128]))
def test_no_shard_gets_much_more_than_its_share_of_rows(rows, threads, head_width):
    bounds = row_bounds(rows, threads, head_width)
    fair = (rows + len(threads) * ROW_TILE) / sum(threads)
    for (start, stop), count in zip(pairwise(bounds), threads, strict=True):
        assert (stop - start) / count <= 1.05 * fair


@seeded
@given(st.integers(1, 32), st.integers(1, 80), thread_counts)
def test_the_cache_is_in_proportion_at_every_depth(heads, tiles, threads):
    owners = cache_owners(heads, tiles, threads)
    for depth in range(1, tiles + 1):
        owned = Counter(owners[: depth * heads])
        for shard, count in enumerate(threads):
            assert abs(owned[shard] - depth * heads * count / sum(threads)) <= len(threads) / 2


def test_whole_heads_stay_together_unless_that_is_uneven():
    assert row_bounds(32 * 128, (48, 46), 128) == (0, 2048, 4096)
    assert row_bounds(3 * 64, (1, 1), 64) == (0, 96, 192)
    assert cache_owners(4, 3, (6, 2)) == (0, 0, 0, 1) * 3
    assert cache_owners(1, 6, (2, 2, 2, 2)) == (0, 1, 2, 3, 0, 1)
    plan = Shape(heads=32, width=128).plan(MACHINE, cpus=((0,) * 48, (4,) * 46))
    assert by_role(plan, "row_bounds")["query"] == (0, 2048, 4096)


def test_every_expert_is_sliced_over_all_nodes_in_gguf_sized_blocks():
    plan = Shape(experts=8).plan(MACHINE, quant="q4_0")
    values, size = GGML_QUANT_SIZES[GGMLQuantizationType.Q4_0]
    assert by_role(plan, "shard_bytes")["up"] == (8 * 256 * 256 // values * size,) * 2


def test_store_methods_and_their_overrides():
    shape = Shape(experts=4)
    stores = by_role(shape.plan(MACHINE), "store")
    assert {role: store for role, store in stores.items() if store != "split"} == {
        "embedding": "first", "norm": "mirror", "router": "mirror",
    }  # fmt: skip
    plan = shape.plan(MACHINE, placement="first", role_placement={"head": "mirror"})
    sizes = by_role(plan, "shard_bytes")
    assert sizes["up"][1] == 0
    assert sizes["head"][0] == sizes["head"][1] > 0
    with pytest.raises(SettingsError, match="norm cannot be stored as split"):
        shape.plan(MACHINE, role_placement={"norm": "split"})


def test_a_tied_embedding_is_stored_once_as_the_head():
    plan = Shape(tied=True).plan(MACHINE, quant="q4_0", head_quant="fp16")
    (table,) = [weight for weight in plan.weights if weight.role in ("embedding", "head")]
    assert (table.store, table.format) == ("split", "fp16")


@pytest.mark.parametrize(
    ("device", "chosen", "layers", "head", "kv"),
    [
        (None, {}, "q8_0", "q8_0", "fp16"),
        (None, {"quant": "q4_0"}, "q4_0", "q8_0", "fp16"),
        (None, {"quant": "q4_0", "head_quant": "q4_0", "kv": "q8_0"}, "q4_0", "q4_0", "q8_0"),
        (None, {"quant": "fp32"}, "fp32", "fp32", "fp32"),
        (TORCH, {}, "bf16", "bf16", "fp16"),
        (ResolvedDevice(backend="torch"), {}, "fp32", "fp32", "fp32"),
    ],
)
def test_default_formats(device, chosen, layers, head, kv):
    plan = Shape(experts=4).plan(MACHINE, device, **chosen)
    assert by_role(plan, "format") == {
        **dict.fromkeys(("query", "key", "value", "output", "gate", "up", "down"), layers),
        "embedding": head, "head": head, "norm": "fp32", "router": "fp32",
    }  # fmt: skip
    assert plan.cache.format == kv
    assert len(plan.shards) == (1 if device else 2)


def test_score_heads_and_learned_positions_stay_fp32():
    plan = Shape(labels=3, positions=64).plan(MACHINE, quant="q4_0")
    formats = {weight.name: weight.format for weight in plan.weights}
    assert (formats["head"], formats["places"], formats["embedding"]) == ("fp32", "fp32", "q8_0")


@pytest.mark.parametrize(
    ("quant", "narrow"),
    [("q6_k", "q8_0"), ("q5_k", "q5_0"), ("q4_k", "iq4_nl"), ("q3_k", "iq4_nl")],
)
def test_a_width_that_fills_no_large_block_takes_a_32_wide_type(quant, narrow):
    formats = by_role(Shape(hidden=576, inner=1536).review(MACHINE, quant=quant).plan, "format")
    assert (formats["down"], formats["up"]) == (quant, narrow)


def test_a_quantized_source_is_kept_or_widened_and_never_narrowed():
    shape = Shape(
        layers=1,
        experts=2,
        encoding="q4_k",
        encodings={
            "head": "q6_k", "key": "tq2_0", "value": "fp8", "embedding": "fp16",
            "layers.0.down.1": "q6_k", "router": "fp32",
        },
        sources={"output": {"stored_transposed": True}, "up": {"runs": ((0, 512),)}},
    )  # fmt: skip
    review = shape.review(MACHINE)
    assert by_role(review.plan, "format") == {
        "embedding": "fp16", "query": "q4_k", "key": "q8_0", "value": "q8_0", "output": "q8_0",
        "gate": "q4_k", "up": "q4_k", "down": "q8_0", "head": "q6_k",
        "norm": "fp32", "router": "fp32",
    }  # fmt: skip
    conversions = {(each.source_encoding, each.format): each for each in review.conversions}
    assert {each.kind for each in review.conversions} == {"kept", "widened"}
    key = conversions["tq2_0", "q8_0"]
    assert (key.roles, key.source_bytes, key.planned_bytes) == (("key",), 128 * 66, 128 * 8 * 34)
    assert "tq2_0 tensors become q8_0" in review.choices["quant"].reason
    assert "narrowed" in {each.kind for each in shape.review(MACHINE, quant="q4_0").conversions}


def test_an_unquantized_gguf_file_loads_unchanged():
    shape = Shape(encoding="fp16")
    shape.checkpoint.keeps_formats = True
    assert {each.kind for each in shape.review(MACHINE).conversions} == {"kept"}


def test_formats_can_be_overridden_by_weight():
    plan = Shape().plan(MACHINE, formats={"layers.1.down": "q8_0"}, quant="q4_0")
    assert [weight.format for weight in plan.weights if weight.role == "down"] == ["q4_0", "q8_0"]
    with pytest.raises(SettingsError, match=r"no matrix named layers\.9\.down"):
        Shape().plan(MACHINE, formats={"layers.9.down": "q8_0"})


def test_the_context_has_a_modest_default_and_stated_limits():
    assert Shape(max_context=131072).plan(MACHINE).cache.context == 4096
    assert Shape(max_context=100).plan(MACHINE).cache.context == 100
    assert "exceeds the 100" in Shape(max_context=100).review(MACHINE, context=101).warnings[0]
    with pytest.raises(SettingsError, match="learned 64 positions"):
        Shape(positions=64).plan(MACHINE, context=65)
    with pytest.raises(SettingsError, match="from 1 to 16,777,216"):
        Shape().plan(MACHINE, context=10**12)


def test_a_review_explains_each_auto_and_survives_the_wire():
    review = Shape().review(MACHINE)
    assert {name: choice.value for name, choice in review.choices.items()} == {
        "nodes": "2 nodes", "threads": "8", "quant": "q8_0", "head_quant": "q8_0",
        "kv": "fp16", "context": "4096", "cache_tokens": "4096", "parallel": "8",
    }  # fmt: skip
    assert all(each.reason not in ("", "chosen explicitly") for each in review.choices.values())
    assert msgspec.json.decode(msgspec.json.encode(review), type=PlanReview) == review
