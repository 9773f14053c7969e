"""What shards, oversubscription and idling cost, and how well peak memory is predicted.

Prints one JSON object. Takes about two minutes, on an otherwise idle Linux machine.
"""

import argparse
import json
import re
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil

from numadeck.hardware.topology import read_topology
from numadeck.protocol import commands, events
from numadeck.protocol.bench_report import Workload
from numadeck.protocol.client import LOCAL_ENGINE, EngineClient
from numadeck.settings import DEFAULT_MODEL, Settings

LARGE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
IDLE_SECONDS = 10


@contextmanager
def loaded(model: str, *launcher: str, **chosen: Any) -> Iterator[tuple[EngineClient, int]]:
    """An engine process of its own with the model in q4_0, and its predicted peak."""
    settings = Settings(model=model, device="cpu", backend="native", quant="q4_0", **chosen)
    with EngineClient((*launcher, *LOCAL_ENGINE)) as engine:
        result = engine.call(commands.Load(settings))
        assert isinstance(result, events.Loaded)
        yield engine, result.preview.review.fit.peak_bytes


def decode_speed(engine: EngineClient, tokens: int, depth: int = 0) -> float:
    workload = Workload(prefill=0, decode=tokens, depth=depth, repeats=1, warm_up=depth == 0)
    result = engine.call(commands.Bench(workload))
    assert isinstance(result, events.Benched)
    assert result.report.decode_tps
    return result.report.decode_tps


def compare(base: EngineClient, other: EngineClient, rounds: int, least: float) -> dict[str, Any]:
    """Take turns, swapping the order, so that drift in the machine's speed cancels."""
    speeds: dict[EngineClient, list[float]] = {base: [], other: []}
    for turn in range(rounds):
        for engine in (base, other) if turn % 2 else (other, base):
            speeds[engine].append(decode_speed(engine, 24))
    ratio = statistics.median(b / a for a, b in zip(speeds[base], speeds[other], strict=True))
    return {
        "base_tps": speeds[base],
        "other_tps": speeds[other],
        "ratio": ratio,
        "at_least": least,
        "met": ratio >= least,
    }


def idle_use(engine: EngineClient) -> dict[str, Any]:
    process = psutil.Process(engine.pid)
    time.sleep(1)
    percent = process.cpu_percent(IDLE_SECONDS)
    return {"percent_of_one_cpu": percent, "under": 1.0, "met": percent < 1.0}


def peak_memory(model: str, context: int, **chosen: Any) -> dict[str, Any]:
    with loaded(model, context=context, **chosen) as (engine, predicted):
        decode_speed(engine, 4, depth=context - 4)
        status = Path(f"/proc/{engine.pid}/status").read_text()
    measured = 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0])
    error = predicted / measured - 1
    return {
        "model": model,
        "context": context,
        **chosen,
        "predicted_bytes": predicted,
        "measured_bytes": measured,
        "error": error,
        "within": 0.1,
        "met": abs(error) <= 0.1,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=LARGE_MODEL)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    model, rounds, topology = arguments.model, arguments.rounds, read_topology()
    node = topology.cpu_nodes[0]
    one_cpu = "taskset", "-c", str(topology.limits.cpus[-1])

    report: dict[str, Any] = {"cpu": topology.cpu_model, "model": model}
    with loaded(model, nodes=(node,)) as (whole, _), loaded(model, nodes=(node, node)) as (cut, _):
        report["two_shards_against_one"] = compare(whole, cut, rounds, 0.9)
        report["idle"] = idle_use(cut)
    with (
        loaded(model, *one_cpu, threads=1) as (alone, _),
        loaded(model, *one_cpu, threads=2) as (crowded, _),
    ):
        report["two_threads_on_one_cpu_against_one"] = compare(alone, crowded, rounds, 0.6)
    report["peak_memory"] = [
        peak_memory(model, 1024),
        peak_memory(DEFAULT_MODEL, 4096),
        peak_memory(DEFAULT_MODEL, 512, nodes=(node, node), placement="mirror"),
    ]
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
