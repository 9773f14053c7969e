"""Times every operation of a reply on every worker."""

import random
import time
from itertools import pairwise

import numpy as np
from msgspec.structs import replace

from numadeck.backends.backend import Backend
from numadeck.backends.batch import StopFlag
from numadeck.backends.observing import Counts, Delay, count_choices
from numadeck.errors import SettingsError
from numadeck.hardware.topology import read_topology
from numadeck.monitor import Monitor
from numadeck.planning.ceiling import Bandwidth, decode_ceiling
from numadeck.planning.parts import operation_owners
from numadeck.planning.plan import LoadPlan
from numadeck.planning.traffic import count_traffic
from numadeck.protocol.trace_report import (
    MOST_TOKENS,
    PART_NAMES,
    Lane,
    Part,
    Stretch,
    TimedOperation,
    TraceReport,
)
from numadeck.runtime.batcher import Batcher
from numadeck.runtime.decoding import Decoding
from numadeck.runtime.opening import Opening
from numadeck.runtime.runner import Runner
from numadeck.runtime.sequences import Extent
from numadeck.runtime.stepping import Stepper
from numadeck.tuning.activity import ActivityCounter
from numadeck.tuning.diagnosis import diagnose
from numadeck.tuning.operation_names import name_operations
from numadeck.tuning.timings import NO_DELAY, Timings, timing

_WARM_UP_STEPS = 4


def needed_context(depth: int, tokens: int) -> int:
    if depth < 0 or not 1 <= tokens <= MOST_TOKENS:
        raise SettingsError(
            f"A trace cannot take {tokens} tokens at a depth of {depth}.",
            f"Give from 1 to {MOST_TOKENS} tokens, and a depth of 0 or more.",
        )
    return depth + tokens + _WARM_UP_STEPS + 2


def run_trace(
    runner: Runner,
    depth: int,
    tokens: int,
    bandwidth: Bandwidth | None,
    monitor: Monitor,
    delay: Delay = NO_DELAY,
) -> TraceReport:
    """A real reply to random tokens, sampled as the model suggests, without drafting."""
    runner.require_task("generate")
    if (needed := needed_context(depth, tokens)) > runner.context:
        raise SettingsError(
            f"The trace needs {needed:,} tokens, but the context is {runner.context:,}.",
            "Lower the depth or the tokens, or load the model with a larger context.",
        )
    if runner.facts.compile_mode != "off":
        monitor.warn("Compiling fuses operations, so the trace runs them uncompiled.")
    if "CUDA graphs" in runner.facts.fast_paths:
        monitor.warn("The trace launches operations one by one, so short ones seem slower.")
    with runner.exclusive(monitor) as backend, backend.adopt_thread():
        reply = _Reply(runner, backend, depth, monitor)
        for _ in range(_WARM_UP_STEPS):
            reply.step()
        with timing(backend, delay) as timings:
            starts, draws = [time.perf_counter_ns()], []
            for _ in range(tokens):
                reply.step()
                starts.append(time.perf_counter_ns())
                draws.append(reply.decoding.sampled_ns)
    return _report(runner, backend, timings, starts, draws, depth, bandwidth)


class _Reply:
    """Steps on the caller's thread, through the scheduler's own code."""

    def __init__(self, runner: Runner, backend: Backend, depth: int, monitor: Monitor) -> None:
        self._monitor, self._stop = monitor, StopFlag()
        vocabulary = min(runner.text.require_tokenizer().size, runner.preview.summary.vocabulary)
        prompt = random.Random(0).choices(range(vocabulary), k=depth + 1)
        stepper, extent = Stepper(backend), Extent(len(prompt), len(prompt))
        sequence = stepper.open(extent)
        stepper.feign(sequence, prompt[:-1], monitor)
        stepper.cache.keep(sequence)
        sampling = replace(runner.facts.sampling, max_tokens=None, seed=0)
        self.decoding: Decoding = runner.decoding(Opening(prompt), sampling, endless=True)
        self._batcher = Batcher(backend, None, runner.meter)
        self._batcher.seating.cache = stepper.cache
        self._batcher.seating.add(self.decoding)

    def step(self) -> None:
        """Until there is one more token."""
        decoding, length = self.decoding, len(self.decoding.tokens)
        while len(decoding.tokens) == length:
            self._monitor.check()
            self._batcher.step(self._stop)
            while not decoding.inbox.empty():
                if isinstance(notice := decoding.inbox.get()[1], Exception):
                    raise notice
                decoding.note_taken()


def _report(
    runner: Runner,
    backend: Backend,
    timings: Timings,
    starts: list[int],
    draws: list[tuple[int, int]],
    depth: int,
    bandwidth: Bandwidth | None,
) -> TraceReport:
    plan, program, steps, tokens = backend.plan, backend.program, timings.steps, len(draws)
    names, counter = name_operations(program), ActivityCounter(plan, program)
    chosen = (count_choices(program, steps) > 0).sum(2).mean(0)
    reads = counter.reads.count(steps[len(steps) // 2].lengths, chosen).sum(1)
    work, spans = timings.work().sum(0) / tokens, np.median(timings.spans(), 0)
    # What a machine's first operation waits for is the link, which is a part of its own.
    entries = [program.operations_before(share.start) for share in plan.shares]
    spans[entries] = np.median(timings.work(), 0)[entries]
    # A rope that changes its frequencies makes one token take several steps.
    firsts = np.searchsorted([step.started_ns for step in steps], starts).tolist()
    machines = [share.host or "this machine" for share in plan.shares]
    hosts = [
        _host_stretches(timings, machines, range(*own), *bounds, draw)
        for own, bounds, draw in zip(pairwise(firsts), pairwise(starts), draws, strict=True)
    ]

    seconds = dict.fromkeys(PART_NAMES, 0.0)
    seconds["waiting"] = timings.waits().mean(1).sum() / tokens
    sizes = dict.fromkeys(PART_NAMES, 0.0)
    for name, worked, size in zip(names, work, reads, strict=True):
        seconds[name.part] += worked
        sizes[name.part] += size
    for stretch in (stretch for host in hosts for stretch in host):
        seconds[stretch.part] += (stretch.end_ns - stretch.start_ns) / 1e9 / tokens
    seconds["waiting"] -= seconds["links"]

    places = [plan.parts[at].label if plan.parts else "" for at in operation_owners(plan)]
    middle = int(np.argsort(np.diff(starts))[tokens // 2])
    last = firsts[middle + 1] - 1
    traffic = count_traffic(plan, program, depth + tokens // 2)
    ceiling = decode_ceiling(plan, traffic, bandwidth) if bandwidth else None
    report = TraceReport(
        model=runner.preview.name,
        depth=depth,
        tokens=tokens,
        token_s=(starts[-1] - starts[0]) / 1e9 / tokens,
        parts=tuple(
            Part(name, float(own), float(sizes[name] / own / 1e9) if sizes[name] else None)
            for name, own in seconds.items()
            if own > 0
        ),
        limit_gbps=ceiling.bytes_per_second / 1e9 if ceiling else None,
        findings=(),
        operations=tuple(
            TimedOperation(str(name), name.part, span, int(size), place)
            for name, span, size, place in zip(names, spans.tolist(), reads, places, strict=True)
        ),
        lanes=_lanes(plan, timings.marks[last], steps[last].started_ns - starts[middle]),
        host=tuple(hosts[middle]),
        activity=counter.count(steps),
    )
    findings = diagnose(report, names, timings, runner.preview, traffic, read_topology())
    return replace(report, findings=findings)


def _host_stretches(
    timings: Timings, machines: list[str], steps: range, start: int, end: int, draw: tuple[int, int]
) -> list[Stretch]:
    """From a token's start: all that is outside its steps' first and last marks, and links."""
    stretches, since = [], 0
    for at in steps:
        step = timings.steps[at]
        assert step.marks is not None
        left = step.marks[..., 2] + step.started_ns - start
        stretches.append(Stretch("preparing the step", "host", since, int(left[:, 0].min())))
        since, offset = int(left[:, -1].mean()), step.started_ns - start
        stretches += (
            Stretch(f"on the way to {name}", "links", offset + sent, offset + arrived)
            for name, (sent, arrived) in zip(machines, step.links, strict=True)
        )
    drawing, drawn = draw[0] - start, draw[1] - start
    return [
        *stretches,
        Stretch("checking the logits", "host", since, drawing),
        Stretch("sampling", "sampling", drawing, drawn),
        Stretch("delivering the text", "host", drawn, end - start),
    ]


def _lanes(plan: LoadPlan, marks: Counts, offset_ns: int) -> tuple[Lane, ...]:
    """While one part of a divided model works, the others wait."""
    lanes, owners = [], np.array(operation_owners(plan))
    for at, part in enumerate(plan.each_part):
        places = [(shard.node, f"CPU {cpu}") for shard in part.shards for cpu in shard.cpus]
        if not part.placed_part:
            name = part.label if plan.parts else f"{plan.backend} on {plan.device}"
            places = [(part.shards[0].node, name)]
        shifted = marks[: len(places)] + np.array((0, offset_ns, offset_ns))
        is_elsewhere = owners[shifted[..., 0]] != at
        shifted[..., 1][is_elsewhere] = np.roll(shifted[..., 2], 1, axis=1)[is_elsewhere]
        shifted[:, 0, 1] = offset_ns + marks[: len(places), 0, 1]
        is_device = bool(plan.parts) and not part.placed_part
        lanes += [
            Lane(node, name, tuple(map(tuple, own)), is_device)
            for (node, name), own in zip(places, shifted.tolist(), strict=True)
        ]
    return tuple(lanes)
