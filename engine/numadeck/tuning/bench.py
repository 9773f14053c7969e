"""Prefill and decode speed, measured the way llama-bench measures it."""

import random
import statistics
import time
from collections import deque
from collections.abc import Callable
from itertools import product

from numadeck.backends.backend import Backend
from numadeck.errors import SettingsError
from numadeck.monitor import Monitor
from numadeck.planning.cache import pages_for
from numadeck.planning.plan import PAGE
from numadeck.planning.traffic import count_traffic
from numadeck.protocol.bench_report import BenchReport, Workload
from numadeck.runtime.meter import Meter
from numadeck.runtime.runner import Runner
from numadeck.runtime.sequences import CachedSequence, Extent
from numadeck.runtime.stepping import Stepper
from numadeck.settings import Settings
from numadeck.settings.parser import parse_settings

_WARM_UP_STEPS = 4


def run_bench(runner: Runner, workload: Workload, monitor: Monitor) -> BenchReport:
    """Feeds random tokens, with no sampling and no tokenizer.

    Prefill and decode each start from `depth` cached tokens. Prefill takes logits for its last
    token only. Users' prompts are read in turn, and their tokens decoded together.
    """
    plan = runner.preview.review.plan
    if workload.context > plan.cache.context:
        raise SettingsError(
            f"The benchmark needs {workload.context:,} tokens, but the context is "
            f"{plan.cache.context:,}.",
            "Lower depth, prefill or decode, or load the model with a larger context.",
        )
    has_room = shared_tokens(workload) <= _in_pages(plan.cache.tokens)
    if workload.users > plan.cache.parallel or not has_room:
        raise SettingsError(
            f"{workload.users} users do not fit a model with parallel {plan.cache.parallel} and "
            f"cache_tokens {plan.cache.tokens:,}.",
            f"Load it with parallel and batch of at least {workload.users}, and cache_tokens of "
            f"at least {shared_tokens(workload):,}.",
        )
    with runner.exclusive(monitor) as backend:
        program, users = backend.program, _Users(backend, workload, monitor)
        if workload.warm_up:
            users.prefill(min(workload.prefill, plan.batch), Meter())
            users.decode(min(workload.decode, _WARM_UP_STEPS), Meter())
        meters = [Meter(runner.meter) for _ in range(workload.repeats)]
        for done, meter in enumerate(meters):
            monitor.progress("Measuring", done, len(meters), "steps")
            users.prefill(workload.prefill, meter)
            users.decode(workload.decode, meter)
        monitor.progress("Measuring", len(meters), len(meters), "steps")

    prefills = tuple(rate for meter in meters if (rate := meter.totals.prefill_tps))
    decodes = tuple(rate for meter in meters if (rate := meter.totals.decode_tps))
    decode_tps = statistics.median(decodes) if decodes else None
    traffic = count_traffic(plan, program, workload.depth + workload.decode // 2)
    bytes_per_token = traffic.weight_bytes + traffic.cache_bytes
    is_alone = workload.users == 1
    return BenchReport(
        workload=workload,
        prefill_tps=statistics.median(prefills) if prefills else None,
        decode_tps=decode_tps,
        prefill_samples=prefills,
        decode_samples=decodes,
        read_gbps=bytes_per_token * decode_tps / 1e9 if decode_tps and is_alone else None,
        bytes_per_token=bytes_per_token,
        load_s=runner.facts.load_s,
        compile_s=runner.facts.compile_s,
    )


def with_room(settings: Settings, *workloads: Workload) -> Settings:
    """Capacity that was left to Auto is made just large enough for them all."""
    context = settings.context or max(max(each.context, each.users) for each in workloads)
    room: dict[str, object] = {"context": context}
    if (users := max(each.users for each in workloads)) > 1:
        room["parallel"] = max(users, settings.parallel)
        room["cache_tokens"] = settings.cache_tokens or max(context, *map(shared_tokens, workloads))
    return parse_settings(room, settings)


def shared_tokens(workload: Workload) -> int:
    """The `cache_tokens` that the workload needs."""
    return workload.users * _in_pages(workload.context)


def _in_pages(tokens: int) -> int:
    return pages_for(tokens) * PAGE


class _Users:
    """Each has its own text and pages."""

    def __init__(self, backend: Backend, workload: Workload, monitor: Monitor) -> None:
        self._stepper = Stepper(backend)
        self._depth = workload.depth
        self._monitor = monitor
        extent = Extent(0, workload.depth + workload.prefill)
        draw, vocabulary = random.Random(0).choices, range(backend.program.vocabulary or 1)
        self._texts = {
            self._stepper.open(extent): draw(vocabulary, k=workload.context)
            for _ in range(workload.users)
        }

    def prefill(self, count: int, meter: Meter) -> None:
        if count:
            self._return_to_depth()
            for sequence, text in self._texts.items():
                self._read(sequence, text[: self._depth + count], meter)

    def decode(self, count: int, meter: Meter) -> None:
        if count:
            self._return_to_depth()
        sequences, steps = list(self._texts), self._stepper.backend.overlap
        groups = [group for first in range(steps) if (group := sequences[first::steps])]
        under_way: deque[tuple[int, Callable[[], object]]] = deque()
        since = time.perf_counter()

        def finish_one() -> None:
            nonlocal since
            tokens, finish = under_way.popleft()
            finish()
            before, since = since, time.perf_counter()
            meter.decoded(tokens, since - before, replies=len(sequences))

        # As when users are served, each machine works on another group of them.
        for at, group in product(range(self._depth, self._depth + count), groups):
            inputs = {each: [self._texts[each][at]] for each in group}
            under_way.append((len(group), self._stepper.begin(inputs, self._monitor)))
            if len(under_way) == len(groups):
                finish_one()
        while under_way:
            finish_one()

    def _return_to_depth(self) -> None:
        for sequence, text in self._texts.items():
            self._stepper.cache.rewind(sequence, self._depth)
            self._stepper.feign(sequence, text[: self._depth], self._monitor)

    def _read(self, sequence: CachedSequence, tokens: list[int], meter: Meter) -> None:
        while inputs := self._stepper.next_inputs(sequence, tokens):
            started = time.perf_counter()
            self._stepper.step({sequence: inputs}, self._monitor)
            meter.prefilled(len(inputs), time.perf_counter() - started)
