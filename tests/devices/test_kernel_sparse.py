"""Sparse attention's kernels against the plain operations: on a GPU if there is one."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from numadeck.architectures.operations import Norm, PagedCache, Rotation
from numadeck.architectures.recurrent import Average
from numadeck.architectures.sparse import AttendSparse, Choose, Recall, Remember
from numadeck.architectures.weights import Weight
from numadeck.backends.batch import NO_PAGE, Span
from numadeck.backends.torch import recurrence, sparse
from numadeck.backends.torch.cache import CacheFormat
from numadeck.backends.torch.kernels import indexing
from numadeck.backends.torch.kernels.operations import fuse
from numadeck.planning.plan import PAGE, CachePlan, PoolPlan
from tests.devices.kernels import DEVICE

ROPE = Rotation(0, 6, offset=3)
slow = pytest.mark.slow


class Rig:
    """Operations without a model, for two sequences whose pages are shuffled and hold NaN."""

    def __init__(self, caches=(), context=384, kv="fp32", dtype=torch.float32):
        self.random, self.dtype, self.memories = np.random.default_rng(0), dtype, {}
        count = 2 * context // PAGE
        pools = tuple(PoolPlan(count, cache.window, ()) for cache in caches)
        self.plan = CachePlan(kv, context, 2 * context, 2, pools, (), slots=4)
        self.pages = [self.random.permutation(count).reshape(2, -1).tolist() for _ in caches]
        self.loader = SimpleNamespace(
            device=DEVICE,
            cache=self.plan,
            fast_paths=(),
            vector=lambda weight: self.normal(weight.shape[0]).float(),
        )
        self.caches = list(caches)

    def normal(self, *shape):
        values = self.random.standard_normal(shape, np.float32)
        return torch.from_numpy(values).to(DEVICE, self.dtype)

    def rows(self, spans, width):
        """A view into wider rows, as the parts of one product are."""
        return self.normal(sum(len(span.inputs) for span in spans), width + 3)[:, 3:]

    def memory(self, op):
        format = CacheFormat(op.cache, self.plan.format, self.dtype)
        memory = sparse.Remember(op, self.caches.index(op.cache), format, self.loader)
        memory.allocate(self.plan, DEVICE)
        self.memories[op.memory] = memory
        self.spoil(memory)
        return memory

    def spoil(self, memory, slots=slice(None)):
        for plane in memory.planes:
            plane[:, :, slots] = torch.nan if plane.is_floating_point() else 127

    def fill(self, memory, spans, make=None):
        cache, make = memory.cache, make or self.normal
        for span in spans:
            shape = len(entries := memory.seen(span)), cache.kv_heads
            cached = make(*shape, cache.value_width) if cache.value_width else None
            memory.write(span, entries, make(*shape, cache.key_width), cached)

    def spans(self, *steps, turn=0):
        """From each sequence's position and count."""
        spans = []
        for at, (position, count) in enumerate(steps):
            pages = [
                [NO_PAGE] * (first := pool.first_seen(position)) + own[at][first:]
                for pool, own in zip(self.plan.pools, self.pages, strict=True)
            ]
            slots = 2 * at + 1 - turn % 2 if position else -1, 2 * at + turn % 2
            spans.append(Span([0] * count, position, pages, (), 0, 0, False, *slots))
        return spans

    def steps(self, op, twin, spans, values):
        """The kernels and the plain operation, as functions that return their values."""
        inputs = [0] * sum(len(span.inputs) for span in spans)
        turns = self.random.uniform(0, 6, (len(inputs), ROPE.width // 2))
        factors = self.random.uniform(0.8, 1.3, (len(inputs), 1))
        angles = [np.hstack((np.cos(turns), np.sin(turns), factors)).astype(np.float32)]
        batch = SimpleNamespace(spans=spans, inputs=inputs, rope_angles=angles)
        fused = fuse(op, [twin], self.loader)

        def fast():
            tables = {name: torch.from_numpy(build(batch)) for name, build in fused.tables.items()}
            fused(own := values | {name: table.to(DEVICE) for name, table in tables.items()})
            return own

        def plain():
            twin.run(own := dict(values), spans, angles)
            return own

        return fast, plain


def vector(size):
    return Weight("vector", "norm", None, (size,), ())


@pytest.mark.parametrize(
    ("size", "width", "is_learned", "overlaps"),
    [
        (4, 13, True, True),
        pytest.param(8, 131, False, False, marks=slow),
        pytest.param(1, 5, True, True, marks=slow),
        pytest.param(128, 17, True, False, marks=slow),
    ],
)
def test_runs_are_averaged_across_steps_in_the_plain_slots(size, width, is_learned, overlaps):
    rig, wide = Rig(), width * (1 + overlaps)
    learned = ("gate", vector(size * wide)) if is_learned else (None, None)
    op = Average("source", "target", width, size, *learned, overlaps)
    twin = recurrence.Average(op, rig.loader)
    twin.allocate(rig.plan, DEVICE)
    twin.slots.all.fill_(torch.nan)
    positions = np.zeros(2, int)
    for turn, counts in enumerate([(max(1, size - 1), 2), (1, size + 1), (1, 1), (6, 2)]):
        spans = rig.spans(*zip(positions.tolist(), counts, strict=True), turn=turn)
        values = {"source": rig.rows(spans, wide), "gate": 3 * rig.rows(spans, wide)}
        fast, plain = rig.steps(op, twin, spans, values)
        found, kept = fast()["target"], twin.slots.all.clone()
        ends = [(s.position + at + 1) % size == 0 for s in spans for at in range(len(s.inputs))]
        assert_close(found[ends], plain()["target"][ends], atol=1e-5, rtol=1e-5)
        assert found.isfinite().all()
        assert_close(kept, twin.slots.all, atol=1e-5, rtol=1e-5, equal_nan=True)
        positions += counts


@pytest.mark.parametrize(
    ("cache", "kv", "bound"),
    [
        (PagedCache(1, 13, None, None, stride=4), "fp32", 1e-5),
        pytest.param(PagedCache(3, 40, 70, 6, stride=1), "q8_0", 0.04, marks=slow),  # One code.
        pytest.param(PagedCache(2, 33, 9, None, stride=128), "fp16", 4e-3, marks=slow),
    ],
)
def test_entries_are_kept_where_the_plain_operation_keeps_them(cache, kv, bound):
    rig, norm = Rig([cache], kv=kv), Norm(vector(11), 1e-5, vector(11), centered=True)
    op = Remember("memory", "key", "value" if cache.value_width else None, cache, norm, ROPE)
    memory, spans = rig.memory(op), rig.spans((122, 10), (255, 1))
    widths = {"key": cache.key_width, "value": cache.value_width or 0}
    values = {name: rig.rows(spans, cache.kv_heads * width) for name, width in widths.items()}
    results = []
    for step in rig.steps(op, memory, spans, values):
        rig.spoil(memory)
        step()
        results.append([each.clone() for each in memory.format.decode(memory.planes)])
    assert results[1][0].isfinite().any()
    assert_close(*results, atol=bound, rtol=0, equal_nan=True)


LISTING = Choose("index", "query", "chosen", heads=3, count=7)
WEIGHTED = replace(LISTING, weights="weights")


@pytest.mark.parametrize(
    ("op", "stride", "width", "steps"),
    [
        (replace(WEIGHTED, adds_tail=True), 4, 13, [(30, 2), (299, 1)]),
        (replace(LISTING, count=3, block=4, forced=2, heads=2), 1, 13, [(11, 2), (130, 1)]),
        *(
            pytest.param(*case, marks=slow)
            for case in [
                (LISTING, 4, 5, [(0, 5), (380, 4)]),
                (replace(WEIGHTED, heads=35), 1, 37, [(6, 3), (70, 1)]),
                (replace(LISTING, count=2, block=128, forced=1), 1, 9, [(255, 2), (500, 1)]),
                # More scores, and a longer list, than the selection looks at together.
                (replace(WEIGHTED, count=2100), 1, 3, [(2060, 1), (4200, 1)]),
            ]
        ),
    ],
)
def test_the_best_entries_are_listed_and_of_equals_the_earliest(
    op, stride, width, steps, monkeypatch
):
    """Small whole numbers score exactly, and often alike."""
    cache, context = PagedCache(1, width, None, None, stride), (steps[1][0] // PAGE + 1) * PAGE
    rig, lists = Rig([cache], context), op.heads if op.block else 1
    items = context // stride // (op.block or 1)
    monkeypatch.setattr(indexing, "MOST_SCORES", 2 * lists * items)  # Two rows at a time.
    memory, spans = rig.memory(Remember("index", "key", None, cache)), rig.spans(*steps)
    rig.fill(memory, spans, lambda *shape: rig.normal(*shape).round())
    values = {"query": rig.rows(spans, op.heads * width), "weights": rig.rows(spans, op.heads)}
    values = {name: rows.round_() for name, rows in values.items()}
    twin = sparse.Choose(op, rig.memories, rig.loader)
    found, expected = (
        step()["chosen"].view(-1, op.count + op.adds_tail).tolist()
        for step in rig.steps(op, twin, spans, values)
    )
    for own, other in zip(found, expected, strict=True):
        best = sorted(item for item in other[: op.count] if item >= 0)
        assert own == best + [-1] * (op.count - len(best)) + other[op.count :]


@slow
@pytest.mark.parametrize("sign", [1, -1])
def test_scores_of_any_size_and_sign_are_told_apart(sign):
    cache = PagedCache(1, 1, None, None, stride=1)
    rig, op = Rig([cache]), replace(WEIGHTED, heads=1, count=150)
    memory, spans = rig.memory(Remember("index", "key", None, cache)), rig.spans((299, 1))
    # Around the last one that is taken, they differ only in their last bits.
    sizes = np.concatenate((np.geomspace(1e-30, 1e30, 200), 1 + np.arange(100) * 2.0**-20))
    keys = torch.tensor(rig.random.permutation(sizes), dtype=torch.float32, device=DEVICE)
    rig.fill(memory, spans, keys.view)
    values = {"query": keys.new_ones(1, 1), "weights": keys.new_full((1, 1), sign)}
    fast, _ = rig.steps(op, sparse.Choose(op, rig.memories, rig.loader), spans, values)
    assert fast()["chosen"][0].tolist() == sorted((sign * keys).topk(150).indices.tolist())


RECENT, POOLED = PagedCache(1, 21, None, 40, stride=1), PagedCache(1, 21, None, None, stride=4)
SHARED = AttendSparse(
    "query", "target", 3, 21, 0.3, (Recall("0"), Recall("1", "chosen")), ROPE,
    Norm(None, 1e-5, group=21), vector(3), rotates_back=True,
)  # fmt: skip
GROUPED = AttendSparse("query", "target", 34, 9, 0.3, (Recall("0", "chosen", 4, 2),), ROPE)
LATENT = AttendSparse("query", "target", 2, 130, 0.1, (Recall("0", "chosen"),))
FEW = [(2, 2), (297, 1)]


@pytest.mark.parametrize(
    ("op", "caches", "steps", "choices", "bound"),
    [
        (SHARED, [RECENT, POOLED], FEW, {}, 1e-5),
        *(
            pytest.param(*case, marks=slow)
            for case in [
                (SHARED, [RECENT, POOLED], [(0, 5), (230, 61)], {"kv": "fp16"}, 1e-5),
                (replace(SHARED, recalls=(Recall("0"),), sinks=None), [POOLED], FEW, {}, 1e-5),
                (GROUPED, [PagedCache(2, 13, 9, None, 1)], FEW, {"kv": "q8_0"}, 1e-5),
                (LATENT, [PagedCache(1, 141, None, None, 1)], FEW, {"dtype": torch.float16}, 5e-3),
            ]
        ),
    ],
)
def test_attention_reads_only_what_is_chosen(op, caches, steps, choices, bound):
    rig = Rig(caches, **choices)
    spans, last = rig.spans(*steps), op.recalls[-1]
    for at, cache in enumerate(caches):
        rig.fill(memory := rig.memory(Remember(str(at), "key", None, cache)), spans)
    lists = []
    for span in spans:
        # Odd items are never chosen. The last one may be incomplete, or not made yet.
        items = np.arange(
            0, (span.position + len(span.inputs)) // (memory.stride * last.group) + 1, 2
        )
        padded = np.concatenate((items, np.full(max(3, 35 - len(items)), -1)))
        lists += [rig.random.permutation(padded)[:35] for _ in range(len(span.inputs) * last.lists)]
    query = rig.rows(spans, op.heads * caches[0].key_width)
    chosen = torch.from_numpy(np.stack(lists)).to(DEVICE).view(len(query), -1)
    twin = sparse.AttendSparse(op, rig.memories, rig.loader)
    fast, plain = rig.steps(op, twin, spans, {"query": query, "chosen": chosen})
    expected = plain()["target"]
    if last.chosen:
        rig.spoil(memory, torch.arange(memory.planes[0].shape[2]) // last.group % 2 == 1)
    assert_close(fast()["target"], expected, atol=bound, rtol=bound)
