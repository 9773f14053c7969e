"""Says what limits a traced token, and which setting would help."""

import statistics
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from numadeck.formats import FORMATS
from numadeck.hardware.machine import Topology
from numadeck.planning.traffic import Traffic
from numadeck.protocol.preview import Preview
from numadeck.protocol.trace_report import Finding, TraceReport
from numadeck.tuning.operation_names import OperationName
from numadeck.tuning.timings import Timings

_NOTABLE = 0.1  # Of a token's time.
_LARGE = 0.25
_ODD = 2.5  # Times what the like of an operation takes.
_AT_THE_LIMIT = 0.7
_SHARING = "more replies at once (parallel) or a draft would get more tokens from each read"


def diagnose(
    report: TraceReport,
    names: Sequence[OperationName],
    timings: Timings,
    preview: Preview,
    traffic: Traffic,
    topology: Topology,
) -> tuple[Finding, ...]:
    """Faults come before the limit that would remain without them."""
    straggler = _straggler(report, timings)
    findings = (
        _odd_operation(report, names),
        straggler,
        None if straggler else _waiting(report, preview),
        _host(report),
        _links(report),
        _division(report, preview),
        _deep_cache(report, names, preview, traffic),
        _weights(report, preview, traffic, topology),
    )
    return tuple(filter(None, findings))


def _share(report: TraceReport, *names: str) -> float:
    return sum(part.seconds for part in report.parts if part.name in names) / report.token_s


def _odd_operation(report: TraceReport, names: Sequence[OperationName]) -> Finding | None:
    """Against its like in other layers; else against what its bytes take elsewhere."""
    operations = report.operations
    alike, usual_s, byte_s = defaultdict(list), {}, {}
    for at, (name, op) in enumerate(zip(names, operations, strict=True)):
        alike[name.kind, op.read_bytes, op.place].append(at)
    for place in {op.place for op in operations}:
        own = [op for op in operations if op.place == place]
        usual_s[place] = statistics.median(op.seconds for op in own)
        largest = sorted(own, key=lambda op: -op.read_bytes)[: max(3, len(own) // 4)]
        byte_s[place] = statistics.median(op.seconds / max(op.read_bytes, 1) for op in largest)
    expected = [usual_s[op.place] + op.read_bytes * byte_s[op.place] for op in operations]
    for places in (each for each in alike.values() if len(each) > 1):
        usual = statistics.median_low(operations[at].seconds for at in places)
        for at in places:
            expected[at] = usual
    at = max(range(len(operations)), key=lambda at: operations[at].seconds - expected[at])
    odd, whole = operations[at], sum(op.seconds for op in operations)
    if odd.seconds < _ODD * expected[at] or odd.seconds - expected[at] < _NOTABLE * whole:
        return None
    return Finding(
        f"The {odd.name} takes {odd.seconds * 1e3:.3g} ms, "
        f"{odd.seconds / max(expected[at], 1e-9):.0f} times what its size explains.",
        "Check on the Placement tab, or with plan --prove, that its pages are in memory and on "
        "their node.",
        operation=at,
    )


def _straggler(report: TraceReport, timings: Timings) -> Finding | None:
    """The one for whom the others wait: a worker, or all those of a node."""
    if len(lanes := [lane for lane in report.lanes if not lane.is_device]) < 2:
        return None
    waits = (timings.waits() - timings.lateness()).mean(0)
    worker = int(waits.argmin())
    node, others = lanes[worker].node, np.delete(waits, worker)
    is_beside = np.array([lane.node == node for lane in lanes])
    if (lag := others.min() - waits[worker]) > _NOTABLE * report.token_s:
        return Finding(
            f"The others wait for worker {worker} ({lanes[worker].name} of node {node}) during "
            f"{lag / report.token_s:.0%} of each token.",
            "Another program may be using that core: stop it, or leave the core out with cpus.",
            worker=worker,
        )
    if is_beside.all():
        return None
    if (lag := waits[~is_beside].min() - waits[is_beside].max()) > _NOTABLE * report.token_s:
        return Finding(
            f"The other nodes wait for node {node} during {lag / report.token_s:.0%} of each "
            "token.",
            "Its memory may be slower, or remote: try placement split, or leave it out with nodes.",
        )
    return None


def _waiting(report: TraceReport, preview: Preview) -> Finding | None:
    if (share := _share(report, "waiting")) < _LARGE:
        return None
    if preview.review.plan.own.parts:
        return Finding(
            f"{share:.0%} of each token is spent waiting, at barriers and at "
            f"{preview.review.traffic.crossings} crossings between devices.",
            "Fewer cpu_experts make fewer crossings; so does dividing by device_layers instead.",
        )
    fewer = "fewer threads or nodes" if len(preview.review.plan.shards) > 1 else "fewer threads"
    return Finding(
        f"Workers wait at barriers for {share:.0%} of each token: its operations are too small "
        f"for {len(report.lanes)} threads, or the cores are shared.",
        f"Try {fewer}; a sweep of threads finds the knee.",
    )


def _links(report: TraceReport) -> Finding | None:
    if (share := _share(report, "links")) < _NOTABLE:
        return None
    return Finding(
        f"The links between machines take {share * report.token_s * 1e3:.3g} ms, {share:.0%} of "
        "each token.",
        "Use fewer hosts, or a network with less latency.",
    )


def _division(report: TraceReport, preview: Preview) -> Finding | None:
    if not (plan := preview.review.plan).parts:
        return None
    seconds = dict.fromkeys((part.label for part in plan.parts), 0.0)
    for op in report.operations:
        seconds[op.place] += op.seconds
    whole = sum(seconds.values())
    shares = ", ".join(f"{place} {own / whole:.0%}" for place, own in seconds.items())
    is_host = plan.placed_part and max(seconds, key=seconds.__getitem__) == plan.placed_part.label
    if plan.shares:
        return Finding(
            f"The machines take turns, with these shares of the time: {shares}.",
            "Several users keep them all at work. For one, give host_layers to the fastest.",
        )
    return Finding(
        f"The parts take turns, with these shares of the time: {shares}.",
        "A smaller context, or kv q8_0, would leave the GPU room for more of the model."
        if is_host
        else "Most of the time is the device's, so a smaller quant helps most.",
    )


def _host(report: TraceReport) -> Finding | None:
    sampling, host = _share(report, "sampling"), _share(report, "host")
    if sampling + host < _LARGE:
        return None
    cause = f"Sampling and the host take {sampling + host:.0%} of each token, on one core."
    if sampling > host:
        return Finding(cause, "A top_k of 40 or so makes sampling quicker.")
    return Finding(cause, "Replies that run together (parallel) share that cost.")


def _deep_cache(
    report: TraceReport, names: Sequence[OperationName], preview: Preview, traffic: Traffic
) -> Finding | None:
    pairs = zip(names, report.operations, strict=True)
    seconds = sum(op.seconds for name, op in pairs if name.kind.endswith("attention"))
    if (share := seconds / report.token_s) < _LARGE or traffic.cache_bytes == 0:
        return None
    is_small = preview.review.plan.cache.format == "q8_0"
    return Finding(
        f"Attending to {traffic.depth:,} cached tokens takes {share:.0%} of each token.",
        "Only a shorter conversation reads less."
        if is_small
        else "kv q8_0 makes the cache smaller.",
    )


def _weights(
    report: TraceReport, preview: Preview, traffic: Traffic, topology: Topology
) -> Finding:
    plan, quant = preview.review.plan, preview.review.choices["quant"].value
    working_s = _share(report, "attention", "feed-forward", "experts", "head") * report.token_s
    gbps = (traffic.weight_bytes + traffic.cache_bytes) / working_s / 1e9
    bits = max((FORMATS[name].bits for name in quant.split(" + ") if name in FORMATS), default=0)
    smaller = f"quant q4_0 would read less than {quant}, and " if bits > 4 else ""
    if report.limit_gbps is None:
        cause = f"The operations read {gbps:.3g} GB/s; no limit has been measured for this plan."
        return Finding(cause, _sentence(smaller + _SHARING))
    share = gbps / report.limit_gbps
    reading = f"{gbps:.3g} GB/s, {share:.0%} of the measured {report.limit_gbps:.3g}"
    if share >= _AT_THE_LIMIT:
        cause = f"Memory limits the speed: the operations read {reading}."
        if traffic.remote_read_bytes > _LARGE * traffic.weight_bytes:
            return Finding(cause, "Much of that comes from other nodes: use placement split.")
        return Finding(cause, _sentence(smaller + _SHARING))
    threads = sum(plan.threads)
    usable = set(topology.limits.cpus)
    cores = sum(not usable.isdisjoint(c.cpus) for node in topology.nodes for c in node.cores)
    if plan.device != "cpu":
        remedy = _sentence(smaller + _SHARING)
    elif not plan.abilities.places_memory:
        remedy = "The backend native is several times faster on a CPU."
    elif threads < min(cores, topology.limits.cpu_quota or cores):
        remedy = f"Raise threads: {threads} of {cores} cores are in use."
    elif quant != "q4_0":
        remedy = "quant q4_0 takes the least arithmetic to unpack."
    else:
        remedy = (
            "Every core already runs the quickest format; parallel replies share its unpacking."
        )
    return Finding(f"Arithmetic limits the speed: the operations read only {reading}.", remedy)


def _sentence(clause: str) -> str:
    """The names of settings stay as they are typed."""
    return f"{clause if clause.startswith('quant') else clause[0].upper() + clause[1:]}."
