"""Prefill and decode speed, measured the way llama-bench measures it."""

import random
import statistics
import time

from numadeck.errors import SettingsError
from numadeck.monitor import Monitor
from numadeck.planning.traffic import count_traffic
from numadeck.protocol.bench_report import BenchReport, Workload
from numadeck.runtime.cache import PrefixCache
from numadeck.runtime.meter import Meter
from numadeck.runtime.runner import Runner

_WARM_UP_STEPS = 4


def run_bench(runner: Runner, workload: Workload, monitor: Monitor) -> BenchReport:
    """Feeds random tokens, with no sampling and no tokenizer.

    Prefill and decode each start from `depth` cached tokens. Prefill takes logits for its last
    token only.
    """
    plan = runner.preview.review.plan
    if workload.context > plan.cache.context:
        raise SettingsError(
            f"The benchmark needs {workload.context:,} tokens, but the context is "
            f"{plan.cache.context:,}.",
            "Lower depth, prefill or decode, or load the model with a larger context.",
        )
    with runner.exclusive() as cache:
        program = cache.backend.program
        tokens = random.Random(0).choices(range(program.vocabulary or 1), k=workload.context)
        cache.rollback(0)
        if workload.depth:
            cache.extend(tokens[: workload.depth], monitor)
        prompt = tokens[workload.depth :][: workload.prefill]
        steps = tokens[workload.depth :][: workload.decode]
        if workload.warm_up:
            _measure(cache, prompt[: plan.batch], steps[:_WARM_UP_STEPS], Meter(), monitor)
        meters = [Meter(runner.meter) for _ in range(workload.repeats)]
        for done, meter in enumerate(meters):
            monitor.progress("Measuring", done, len(meters), "steps")
            _measure(cache, prompt, steps, meter, monitor)
        monitor.progress("Measuring", len(meters), len(meters), "steps")

    prefills = tuple(rate for meter in meters if (rate := meter.totals.prefill_tps))
    decodes = tuple(rate for meter in meters if (rate := meter.totals.decode_tps))
    decode_tps = statistics.median(decodes) if decodes else None
    traffic = count_traffic(plan, program, workload.depth + workload.decode // 2)
    bytes_per_token = traffic.weight_bytes + traffic.cache_bytes
    return BenchReport(
        workload=workload,
        prefill_tps=statistics.median(prefills) if prefills else None,
        decode_tps=decode_tps,
        prefill_samples=prefills,
        decode_samples=decodes,
        read_gbps=bytes_per_token * decode_tps / 1e9 if decode_tps else None,
        bytes_per_token=bytes_per_token,
        load_s=runner.facts.load_s,
        compile_s=runner.facts.compile_s,
    )


def _measure(
    cache: PrefixCache, prompt: list[int], steps: list[int], meter: Meter, monitor: Monitor
) -> None:
    """One repeat, which leaves the cache as it found it."""
    depth = cache.sequence.length
    if prompt:
        started = time.perf_counter()
        cache.extend(prompt, monitor)
        meter.prefilled(len(prompt), time.perf_counter() - started)
        cache.rollback(depth)
    for token in steps:
        started = time.perf_counter()
        cache.extend([token], monitor)
        meter.decoded(1, time.perf_counter() - started)
    cache.rollback(depth)
