"""Holds estimated speeds against `bench`, for four models in three formats at two depths.

The machine is measured afresh before each format, since a shared one drifts within minutes.
"""

import argparse
import os
import statistics
import tempfile
from contextlib import closing

from numadeck.monitor import Monitor
from numadeck.planning.estimate import estimate_speed, read_limit
from numadeck.protocol.bench_report import Workload
from numadeck.runtime.starting import load_without_text
from numadeck.settings.parser import parse_settings
from numadeck.tuning.bench import run_bench, with_room
from numadeck.tuning.probing import machine_speeds

MODELS = {
    "360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "1.7b": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "3b": "HuggingFaceTB/SmolLM3-3B",
}
FORMATS = "q8_0", "q4_0", "q5_k"
DEPTHS = 0, 4096
BOUND = 0.2


def errors_of(name: str, repeats: int) -> list[float]:
    workloads = [Workload(depth=depth, repeats=repeats, warm_up=not depth) for depth in DEPTHS]
    base = with_room(parse_settings({"model": MODELS[name], "device": "cpu"}), *workloads)
    errors = []
    for quant in FORMATS:
        settings = parse_settings({"quant": quant}, base)
        with closing(load_without_text(settings, Monitor())) as runner:
            speeds = machine_speeds(base, Monitor(), again=True)
            review, program = runner.preview.review, runner.backend.program
            limit = read_limit(review.plan, review.traffic, speeds)
            for workload in workloads:
                guess = estimate_speed(review.plan, program, speeds, limit, workload.depth)
                found, cells = run_bench(runner, workload, Monitor()), []
                for rate in ("decode_tps", "prefill_tps"):
                    estimated, measured = getattr(guess, rate), getattr(found, rate)
                    errors.append(estimated / measured - 1)
                    cells.append(f"{estimated:.3g} / {measured:.3g} | {errors[-1]:+.0%}")
                print(f"| {name} | {quant} | {workload.depth} | {' | '.join(cells)} |", flush=True)
    return errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    print("| Model | Format | Depth | Decode: estimate / bench | Error | Prefill | Error |")
    with tempfile.TemporaryDirectory() as home:
        os.environ["NUMADECK_HOME"] = home
        sizes = [abs(each) for name in options.only for each in errors_of(name, options.repeats)]
    within = sum(size <= BOUND for size in sizes)
    print(
        f"{within} of {len(sizes)} are within {BOUND:.0%}. The median error is "
        f"{statistics.median(sizes):.0%}, and the largest {max(sizes):.0%}."
    )


if __name__ == "__main__":
    main()
