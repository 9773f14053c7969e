"""Steps of several spans over shared pages, against each sequence run alone."""

import ctypes
import threading
from dataclasses import replace

import numpy as np
import pytest

from numadeck.architectures.mapping import map_checkpoint
from numadeck.architectures.operations import Attend
from numadeck.backends.batch import NO_PAGE, Span, StopFlag
from numadeck.backends.solo import SoloSequence
from numadeck.checkpoints.opening import open_checkpoint
from numadeck.errors import CancelledError, EngineError
from numadeck.monitor import Monitor
from numadeck.planning.plan import PAGE
from numadeck.settings import DEFAULT_MODEL
from tests.support.running import ONE_SHARD, TWO_SHARDS, load_backend, load_program, run_logits
from tests.support.tiny_models import tiny_model, tiny_tokens

ROOM = {"context": 400, "cache_tokens": 16 * PAGE, "batch": 64}
THREE_SHARDS = {"nodes": (0, 0, 0), "threads": 5}


def fill_pages(backend, byte):
    for region in backend.regions():
        if region.kind == "cache":
            ctypes.memset(region.address, byte, region.size)


class Reader:
    """A sequence that takes its pages from shared lists, and returns those behind a window."""

    def __init__(self, backend, free, tokens):
        self.pools, self.free, self.tokens = backend.plan.cache.pools, free, tokens
        self.tables = [[] for _ in self.pools]
        self.position = 0

    def next_span(self, count, rows):
        start, self.position = self.position, self.position + count
        for pool, free, table in zip(self.pools, self.free, self.tables, strict=True):
            for tile in range(pool.first_seen(start)):
                if table[tile] != NO_PAGE:
                    free.append(table[tile])
                    table[tile] = NO_PAGE
            table += [free.pop() for _ in range(len(table), -(-self.position // PAGE))]
        length = len(self.tokens)
        return Span(self.tokens[start : self.position], start, self.tables, rows, length, length)


def check_together(backend, prompts, expected):
    """Runs them in random chunks and scattered pages, asking for random rows."""
    random = np.random.default_rng(0)
    free = [random.permutation(pool.pages).tolist() for pool in backend.plan.cache.pools]
    waiting = [
        (Reader(backend, free, each), own) for each, own in zip(prompts, expected, strict=True)
    ]
    while waiting:
        spans = []
        for reader, _ in waiting:
            room = backend.plan.batch - len(waiting) - sum(len(span.inputs) for span in spans)
            left = len(reader.tokens) - reader.position
            count = max(1, min(random.choice([1, 1, 3, 12, 50]), room, left))
            rows = np.flatnonzero(random.random(count) < 0.5).tolist()
            spans.append(reader.next_span(count, rows))
        for span, output, (_, own) in zip(spans, backend.run(spans), waiting, strict=True):
            np.testing.assert_array_equal(output.logits, own[span.position :][span.logit_rows])
        waiting = [each for each in waiting if each[0].position < len(each[0].tokens)]


@pytest.mark.parametrize(
    ("family", "kv", "layout"),
    [
        ("llama", "fp16", TWO_SHARDS),
        ("llama", "q8_0", THREE_SHARDS),
        ("gemma3", "fp16", TWO_SHARDS),
        ("gpt2", "fp32", ONE_SHARD),
        ("bloom", "q8_0", TWO_SHARDS),
        ("falcon", "fp16", TWO_SHARDS),
        ("deepseek_v3", "q8_0", TWO_SHARDS),
        ("qwen2_moe-mixed", "fp16", ONE_SHARD),
    ],
)
def test_spans_in_scattered_pages_full_of_nan_equal_lone_runs(family, kv, layout):
    path, choices = tiny_model(family).path, {**ROOM, "kv": kv, "quant": "q8_0"}
    prompts = [tiny_tokens(count, seed=count) for count in (390, 140, 5, 260)]
    expected = [run_logits(path, tokens, **choices, **ONE_SHARD) for tokens in prompts]
    with load_backend(path, **choices, **layout) as backend:
        fill_pages(backend, 0xFF)
        check_together(backend, prompts, expected)


def test_layers_of_different_cache_shapes_equal_the_same_layers_run_apart():
    checkpoint = open_checkpoint(str(tiny_model("llama").path), Monitor())
    program = map_checkpoint(checkpoint).program
    # The same buffers, read as three query heads and one KV head of twice the width.
    wide = {"heads": 3, "kv_heads": 1, "key_width": 24, "value_width": 24}
    second = tuple(
        replace(op, **wide) if isinstance(op, Attend) else op for op in program.layers[1]
    )
    program = replace(program, layers=(program.layers[0], second))
    prompts = [tiny_tokens(count, seed=count) for count in (200, 140)]
    apart = [load_program(checkpoint, program.section(at, at + 1), **ROOM) for at in range(2)]
    states = [SoloSequence(apart[0]).forward(tokens, hidden=True).hidden for tokens in prompts]
    expected = [SoloSequence(apart[1]).forward(x, logits_at=range(len(x))).logits for x in states]
    backend = load_program(checkpoint, program, **ROOM, **TWO_SHARDS)
    assert len(backend.plan.cache.pools) == 2
    check_together(backend, prompts, expected)


def test_texts_embedded_together_match_transformers():
    model, texts = tiny_model("llama"), [tiny_tokens(count, seed=count) for count in (9, 1, 30)]
    with load_backend(model.path, task="embed", kv="fp32", **ROOM, **TWO_SHARDS) as backend:
        spans = [
            Span(tokens, 0, [[page]], [], len(tokens), len(tokens), wants_hidden=True)
            for page, tokens in enumerate(texts)
        ]
        for tokens, output in zip(texts, backend.run(spans), strict=True):
            np.testing.assert_allclose(output.hidden, model.hidden(tokens), atol=1e-3)


@pytest.mark.parametrize("family", ["llama", "falcon"])  # Its one KV head changes shard by page.
def test_a_copied_page_continues_a_shared_prefix(family):
    path, prefix = tiny_model(family).path, tiny_tokens(140)
    with load_backend(path, **ROOM, **TWO_SHARDS) as backend:
        SoloSequence(backend).forward(prefix)
        backend.copy_page(0, 1, 4)
        tables = {7: [[0, 1]], 8: [[0, 4]]}
        spans = [Span([token], 140, pages, [0], 141, 140) for token, pages in tables.items()]
        for token, output in zip(tables, backend.run(spans), strict=True):
            expected = run_logits(path, [*prefix, token], **ROOM)[-1:]
            np.testing.assert_array_equal(output.logits, expected)
        for wrong in (1, 0, 1), (0, -1, 1), (0, 0, 16):
            with pytest.raises(ValueError, match="pool"):
                backend.copy_page(*wrong)


@pytest.mark.parametrize(
    ("pages", "complaint"),
    [
        ([], "each pool"),
        ([[2]], "each of its tiles"),
        ([[NO_PAGE, 3]], "outside its pool"),
        ([[2, 16]], "outside its pool"),
        ([[2, 1]], "only once"),
        ([[2, 0]], "only once"),
        ([[1, 3]], "only once"),
        ([[3, 3]], "only once"),
    ],
    ids=str,
)
def test_wrong_page_tables_are_refused(pages, complaint):
    with load_backend(tiny_model("llama").path, **ROOM) as backend:
        first = Span([1], PAGE, [[0, 1]], [0], PAGE + 1, 1)
        backend.run([first, replace(first, pages=[[0, 3]])])
        with pytest.raises(ValueError, match=complaint):
            backend.run([first, replace(first, pages=pages)])


def test_the_stop_flag_ends_a_running_step_and_leaves_the_model_usable():
    with load_backend(DEFAULT_MODEL, quant="q8_0", context=4096, batch=4096) as backend:
        sequence, stop = SoloSequence(backend), StopFlag()
        before = sequence.forward([5, 6]).logits
        sequence.rollback(1)
        long = Span([7] * 4000, 1, [list(range(32))], [3999], 4001, 4001)
        threading.Timer(0.05, stop.set).start()
        with pytest.raises(CancelledError):
            backend.run([long], stop)
        with pytest.raises(CancelledError):
            backend.run([replace(long, inputs=[7], logit_rows=[0])], stop)
        np.testing.assert_array_equal(sequence.forward([6]).logits, before)


def test_a_closed_backend_says_so():
    with load_backend(tiny_model("llama").path) as backend:
        SoloSequence(backend).forward([1])
    with pytest.raises(EngineError, match="unloaded"):
        SoloSequence(backend).forward([1])
