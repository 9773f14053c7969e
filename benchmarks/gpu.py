"""Prefill and decode on a GPU against llama.cpp's CUDA build, in interleaved rounds.

Each GGUF file is timed wholly on the GPU and, if it has experts, with all of them on the CPU.
Random weights will do. The exit status is 1 if a target is missed.
"""

import argparse
import json
import statistics
import sys
from pathlib import Path

import gguf

from benchmarks.peers.cases import run_quietly
from numadeck.hardware.topology import read_topology
from numadeck.planning.shards import choose_shards
from numadeck.settings import Settings

Speeds = tuple[float, float]  # Tokens a second: prefill, decode.

TARGETS = {"on the GPU": (1.0, 1.2), "experts on the CPU": (1.2, 1.2)}
_ALL_LAYERS = 999


def measure_numadeck(file: Path, on_cpu: bool, asked: argparse.Namespace) -> Speeds:
    flags = (
        f"--device {asked.device} --backend torch --device-layers all --kv fp16 --json "
        f"--cpu-experts {'all' if on_cpu else 0} --threads {asked.threads} --repeats 3 "
        f"--batch {asked.prefill} --prefill {asked.prefill} --decode {asked.decode}"
    )
    report = json.loads(
        run_quietly(sys.executable, "-m", "numadeck", "bench", file, *flags.split())
    )
    return report["prefill_tps"], report["decode_tps"]


def measure_peer(file: Path, variant: str, asked: argparse.Namespace) -> Speeds:
    flags = (
        f"{variant} -ngl {_ALL_LAYERS} -p {asked.prefill} -n {asked.decode} -b {asked.prefill} "
        f"-ub {asked.prefill} -t {asked.threads} -r 3 -o json"
    )
    rows = json.loads(run_quietly(asked.llama_bench, "-m", file, *flags.split()))
    prefill, decode = (statistics.median(row["samples_ts"]) for row in rows)
    return prefill, decode


def compare(file: Path, way: str, asked: argparse.Namespace) -> bool:
    """The peer counts with its best variant, for each half by itself."""
    on_cpu = way != "on the GPU"
    variants = ["-fa on", "-fa off"]
    if on_cpu:
        is_recent = "-lm," in run_quietly(asked.llama_bench, "--help")
        loads = ("-lm none", "-lm mmap") if is_recent else ("-mmp 0", "-mmp 1")
        variants = [f"-fa on -ncmoe {_ALL_LAYERS} {load}" for load in loads]
    rounds = []
    for _ in range(asked.rounds):
        peers = [measure_peer(file, variant, asked) for variant in variants]
        rounds.append((measure_numadeck(file, on_cpu, asked), [*map(max, *peers)]))
    is_met, cells = True, []
    for half, target in enumerate(TARGETS[way]):
        ours, theirs = ([each[side][half] for each in rounds] for side in (0, 1))
        ratio = statistics.median(own / other for own, other in zip(ours, theirs, strict=True))
        rates = f"{statistics.median(ours):,.1f} against {statistics.median(theirs):,.1f}"
        cells.append(f"{ratio:.2f}× ({rates}){'' if ratio >= target else f', below {target}×'}")
        is_met &= ratio >= target
    print(f"| {file.name} | {way} | {' | '.join(cells)} |", flush=True)
    return is_met


def has_experts(file: Path) -> bool:
    return any(each.name.endswith("_exps.weight") for each in gguf.GGUFReader(file).tensors)


def main() -> int:
    cores = sum(len(shard.cpus) for shard in choose_shards(Settings(), read_topology()).shards)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--llama-bench", type=Path, required=True)
    parser.add_argument("--device", default="cuda:0")
    for name, default in (("rounds", 3), ("prefill", 2048), ("decode", 128), ("threads", cores)):
        parser.add_argument(f"--{name}", type=int, default=default)
    asked = parser.parse_args()
    print("| File | Where | Prefill, tok/s | Decode, tok/s |\n|---|---|---|---|")
    cases = [(file, way) for file in asked.files for way in [*TARGETS][: 1 + has_experts(file)]]
    verdicts = [compare(file, way, asked) for file, way in cases]
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
