"""Tune against an exhaustive search. It needs 20 idle minutes, and prints one JSON object."""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections import deque
from contextlib import closing
from typing import Any

import msgspec
from msgspec.structs import replace

from numadeck.hardware.topology import read_topology
from numadeck.loading.inspection import inspect_model, preview_load
from numadeck.monitor import Monitor
from numadeck.planning.plan import LoadPlan
from numadeck.protocol.bench_report import Workload
from numadeck.runtime.starting import load_runner
from numadeck.settings import DEFAULT_MODEL, Settings
from numadeck.tuning.bench import run_bench
from numadeck.tuning.space import Space

FINALISTS = 4
ROUNDS = 15  # With five, two loads of the same settings can differ by more than the target allows.


def every_combination(start: Settings, prefill: int) -> list[Settings]:
    """The product of all of Tune's dimensions, without repeating a plan."""
    inspection = inspect_model(start.model, start.task, Monitor())
    space = Space(start, read_topology(), prefill)

    def plan_of(settings: Settings) -> LoadPlan:
        return preview_load(inspection, settings).review.plan

    found = {plan_of(start): start}
    tried, waiting = set[str](), deque(found.items())
    while waiting:
        plan, settings = waiting.popleft()
        for change in (each for vary in space.dimensions for each in vary(settings, plan)):
            if repr(changed := replace(settings, **change)) not in tried:
                tried.add(repr(changed))
                if (new := plan_of(changed)) not in found:
                    found[new] = changed
                    waiting.append((new, changed))
    return list(found.values())


def rate(settings: Settings, workload: Workload) -> float:
    with closing(load_runner(settings, Monitor())) as runner:
        report = run_bench(runner, workload, Monitor())
    return report.decode_tps or report.prefill_tps or 0.0


def worth_measuring(candidates: list[Settings], workload: Workload) -> list[Settings]:
    """Those with half the best speed in a short run. The slowest would take minutes each."""
    short = replace(workload, prefill=workload.prefill // 8, decode=workload.decode // 8, repeats=1)
    rates = [rate(each, short) for each in candidates]
    return [each for each, own in zip(candidates, rates, strict=True) if own >= max(rates) / 2]


def search(model: str, budget: float, goal: str) -> dict[str, Any]:
    command = ["tune", model, "--device", "cpu", "--budget", str(budget), "--goal", goal, "--json"]
    started = time.perf_counter()
    tuned = json.loads(subprocess.check_output([sys.executable, "-m", "numadeck", *command]))
    seconds = time.perf_counter() - started
    pick = msgspec.convert(tuned["best"]["settings"], Settings)
    workload = Workload(**tuned["workload"] | {"prefill" if goal == "decode" else "decode": 0})
    # The batch is for prompts alone, so a decode search leaves it out.
    candidates = every_combination(Settings(model, device="cpu"), tuned["workload"]["prefill"])
    if goal == "decode":
        candidates = [each for each in candidates if each.batch == Settings().batch]
    contenders = worth_measuring(candidates, workload)
    rates = [rate(each, replace(workload, repeats=2)) for each in contenders]
    # The best of many noisy figures is partly luck, so the leaders meet the pick again, in turns.
    order = sorted(range(len(rates)), key=lambda at: -rates[at])
    finalists = [pick, *(contenders[at] for at in order[:FINALISTS])]
    rounds = [[rate(each, workload) for each in finalists] for _ in range(ROUNDS)]
    own, *others = map(statistics.median, zip(*rounds, strict=True))
    return {
        "goal": goal,
        "budget_s": budget,
        "wall_s": seconds,
        "trials": len(tuned["runs"]),
        "outcome": tuned["outcome"],
        "pick": tuned["best"]["setup"],
        "pick_tps": own,
        "combinations": len(candidates),
        "exhaustive_best": msgspec.to_builtins(finalists[1 + others.index(max(others))]),
        "exhaustive_best_tps": max(others),
        "pick_over_best": own / max(others),
        "meets_targets": seconds <= 1.25 * budget and own >= 0.95 * max(others),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--budget", type=float, default=60)
    parser.add_argument("--goal", choices=("decode", "prefill"), default="decode")
    options = parser.parse_args()
    report = {"model": options.model, **search(options.model, options.budget, options.goal)}
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
