"""Measures numadeck beside llama.cpp and ik_llama.cpp, on an otherwise idle machine.

Each peer first tries its settings, and keeps the best for prefill and the best for decode. Then
the engines take turns. A ratio is the median, over the rounds, of numadeck's speed divided by the
faster peer's in that round. The work folder receives the GGUF files, results.json, table.md and
plot.png; settings found in an earlier run there are reused.
"""

import argparse
import json
import statistics
import sys
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

from benchmarks.peers.cases import CASES, Case, Converter
from benchmarks.peers.engines import IkLlamaCpp, LlamaCpp, Speeds, measure_numadeck
from benchmarks.peers.first_token import measure_first_token, measure_memory
from benchmarks.peers.report import HALVES, Results, plot, table
from benchmarks.peers.users import measure_users
from numadeck.backends.native.bandwidth import probe_bandwidth
from numadeck.hardware.topology import read_topology
from numadeck.monitor import Monitor


def best_variants(peer: LlamaCpp, case: Case, file: Path) -> list[str]:
    record = file.with_suffix(f".{peer.name}-{peer.threads}-{case.depth}.json")
    tried = json.loads(record.read_text()) if record.exists() else {}
    variants = peer.variants(case)
    tried |= {each: peer.measure(case, file, each) for each in variants if each not in tried}
    record.write_text(json.dumps(tried, indent=2))
    return [max(variants, key=lambda each: tried[each][half]) for half in range(len(HALVES))]


def compare(cases: list[Case], file: Path, peers: list[LlamaCpp], rounds: int) -> Results:
    """`cases` differ only in numadeck's format, so they share the peers' turns."""
    variants = {peer.name: best_variants(peer, cases[0], file) for peer in peers}
    turns: dict[Case, list[dict[str, Speeds]]] = {case: [] for case in cases}
    shares: dict[Case, list[float]] = {case: [] for case in cases}
    for _ in range(rounds):
        ours = {case: measure_numadeck(case, file, peers[0].threads) for case in cases}
        limit = probe_bandwidth(read_topology(), Monitor()).total_bytes_per_second
        theirs = {}
        for peer in peers:
            runs = [peer.measure(cases[0], file, variant) for variant in set(variants[peer.name])]
            theirs[peer.name] = max(run[0] for run in runs), max(run[1] for run in runs)
        for case, (speeds, read_gbps) in ours.items():
            turns[case].append({"numadeck": speeds, **theirs})
            shares[case].append(read_gbps * 1e9 / limit)
    return {
        case.name: {
            "settings": variants,
            "share_of_read_limit": statistics.median(shares[case]),
            **{half: summarize(turns[case], at, case) for at, half in enumerate(HALVES)},
        }
        for case in cases
    }


def summarize(turns: list[dict[str, Speeds]], half: int, case: Case) -> dict[str, Any]:
    speeds = {name: [turn[name][half] for turn in turns] for name in turns[0]}
    ratios = [own / max(others) for own, *others in zip(*speeds.values(), strict=True)]
    return {
        "rounds": speeds,
        "medians": {name: statistics.median(each) for name, each in speeds.items()},
        "ratio": statistics.median(ratios),
        "target": case.targets[half],
    }


def main() -> None:
    parts = [*(case.name for case in CASES), "first-token", "memory", "users"]
    parser = argparse.ArgumentParser("python -m benchmarks.peers", description=__doc__)
    for flag, meaning in (
        ("--llama-cpp", "a tree with build/bin"),
        ("--ik-llama-cpp", "a tree with build/bin"),
        ("--work", "a folder with 20 GB free"),
    ):
        parser.add_argument(
            flag, type=lambda text: Path(text).resolve(), required=True, help=meaning
        )
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3, help="short cases get four more")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts, metavar="PART")
    arguments = parser.parse_args()

    work, threads = arguments.work, arguments.threads
    work.mkdir(parents=True, exist_ok=True)
    converter = Converter(arguments.llama_cpp, work, threads)
    peers = [
        LlamaCpp(arguments.llama_cpp / "build/bin", threads),
        IkLlamaCpp(arguments.ik_llama_cpp / "build/bin", threads),
    ]
    speeds, others = {}, {}
    chosen = [case for case in CASES if case.name in arguments.only]
    for _, group in groupby(chosen, lambda case: replace(case, quant="", targets=(None, None))):
        cases = list(group)
        file = converter.file(cases[0].model, cases[0].peer_type)
        rounds = arguments.rounds + 4 * (cases[0].repeats > 1)  # Short runs are noisier.
        speeds |= compare(cases, file, peers, rounds)
        print(*table(speeds).splitlines()[-len(cases) :], sep="\n", file=sys.stderr)
    if "first-token" in arguments.only:
        others["first_token"] = measure_first_token(converter, min(arguments.rounds, 3))
    if "memory" in arguments.only:
        others["memory"] = measure_memory(converter)
    if "users" in arguments.only:
        others["users"] = measure_users(converter, peers, arguments.rounds)

    (work / "results.json").write_text(json.dumps({"speeds": speeds, **others}, indent=2))
    if speeds:
        (work / "table.md").write_text(table(speeds) + "\n")
        plot(speeds, work / "plot.png")
    print(table(speeds), json.dumps(others, indent=2), sep="\n\n")


main()
