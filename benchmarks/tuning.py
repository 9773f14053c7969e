"""Tune against an exhaustive search, and what calibration and the mixed plan gain.

Prints one JSON object. `search` takes about ten minutes and needs an idle machine; the figures
of `quality` do not depend on load.
"""

import argparse
import itertools
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import msgspec
from msgspec.structs import replace

from numadeck.bundled import resource
from numadeck.hardware.topology import read_topology
from numadeck.loading.inspection import inspect_model, preview_load
from numadeck.loading.sections import WINDOW
from numadeck.monitor import Monitor
from numadeck.planning.plan import LoadPlan
from numadeck.protocol.bench_report import Workload
from numadeck.protocol.quality_report import QualityReport
from numadeck.runtime.starting import load_runner
from numadeck.settings import DEFAULT_MODEL, Settings
from numadeck.tuning.bench import run_bench
from numadeck.tuning.quality import measure_quality
from numadeck.tuning.space import Space

FINALISTS = 4
ROUNDS = 5


def every_combination(start: Settings, prefill: int) -> list[Settings]:
    """The product of all of Tune's dimensions, without repeating a plan."""
    inspection = inspect_model(start.model, start.task, Monitor())
    space = Space(start, read_topology(), prefill)

    def plan_of(settings: Settings) -> LoadPlan:
        return preview_load(inspection, settings).review.plan

    found = {plan_of(start): start}
    layout = [(space.nodes,), (space.threads,), (space.placement,)]
    for group in [
        (space.backend,),
        (space.blocks, space.floats),
        *layout,
        (space.kv,),
        (space.batch,),
    ]:
        for (plan, settings), dimension in itertools.product(list(found.items()), group):
            for change in dimension(settings, plan):
                changed = replace(settings, **change)
                found.setdefault(plan_of(changed), changed)
    return list(found.values())


def rate(settings: Settings, workload: Workload) -> float:
    with closing(load_runner(settings, Monitor())) as runner:
        report = run_bench(runner, workload, Monitor())
    return report.decode_tps or report.prefill_tps or 0.0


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
    rates = [rate(each, replace(workload, repeats=2)) for each in candidates]
    # The best of many noisy figures is partly luck, so the leaders meet the pick again, in turns.
    order = sorted(range(len(rates)), key=lambda at: -rates[at])
    finalists = [pick, *(candidates[at] for at in order[:FINALISTS])]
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


def summarize(report: QualityReport) -> dict[str, Any]:
    """llama-perplexity scores the second half of each full window, so that is given too."""
    full = len(report.tokens) // WINDOW * WINDOW
    late = [each for at, each in enumerate(report.tokens[:full]) if at % WINDOW > WINDOW // 2]
    return {
        "weight_bytes": report.weight_bytes,
        "kl": report.kl.value,
        "kl_error": report.kl.error,
        "top1": report.top1.value,
        "second_halves_kl": statistics.fmean(each.kl or 0 for each in late),
        "second_halves_top1": statistics.fmean(each.agrees for each in late),
    }


def llama_cpp_quality(program: Path, source: Path, quantized: Path) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        shared: list[str | Path] = [program, "-c", str(WINDOW), "-b", str(WINDOW), "-t", "1"]
        shared += ["--kl-divergence-base", Path(folder) / "logits"]
        text = resource("texts", "evaluation.txt")
        subprocess.run([*shared, "-m", source, "-f", text], check=True, capture_output=True)
        command = [*shared, "-m", quantized, "--kl-divergence"]
        output = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
    kl = re.search(r"Mean\s+KLD:\s*(\S+)\s*±\s*(\S+)", output)
    top = re.search(r"Same top p:\s*(\S+)", output)
    if not (kl and top):
        sys.exit(f"{program} printed no divergence:\n{output[-2000:]}")
    return {
        "file": quantized.name,
        "weight_bytes": sum(int(each.n_bytes) for each in gguf.GGUFReader(quantized).tensors),
        "second_halves_kl": float(kl[1]),
        "second_halves_kl_error": float(kl[2]),
        "second_halves_top1": float(top[1]) / 100,
    }


def quality(model: str, peer: list[Path] | None, threads: int | None) -> dict[str, Any]:
    def measure(**changes: Any) -> dict[str, Any]:
        settings = Settings(model, device="cpu", quant="q4_0", threads=threads, **changes)
        return summarize(measure_quality(settings, Monitor())[0])

    plain, calibrated = measure(), measure(calibrate=True)
    found = {"plain": plain, "calibrated": calibrated}
    if peer:
        found["llama_cpp"] = llama_cpp_quality(*peer)
        found["mixed"] = measure(calibrate=True, weight_budget=found["llama_cpp"]["weight_bytes"])
    gain = 1 - calibrated["kl"] / plain["kl"]
    return {**found, "calibration_lowers_kl_by": gain, "meets_targets": gain >= 0.2}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("search", "quality"))
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--budget", type=float, default=60)
    parser.add_argument("--goal", choices=("decode", "prefill"), default="decode")
    parser.add_argument("--threads", type=int, help="for quality")
    parser.add_argument(
        "--llama-cpp",
        nargs=3,
        type=Path,
        metavar=("LLAMA_PERPLEXITY", "F16_GGUF", "Q4_K_M_GGUF"),
        help="compare the mixed plan with this file, at equal bytes",
    )
    options = parser.parse_args()
    report: dict[str, Any] = {"model": options.model}
    if options.only != "search":
        report["quality"] = quality(options.model, options.llama_cpp, options.threads)
    if options.only != "quality":
        report["search"] = search(options.model, options.budget, options.goal)
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
