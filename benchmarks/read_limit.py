"""Decoding's share of the read limit, in turns of a fraction of a second. Prints JSON.

A shared machine's bandwidth can halve between two processes, so both run in this one.
"""

import argparse
import json
import statistics
from contextlib import closing

from benchmarks.peers.cases import DECODE, MODELS
from numadeck.backends.native.bandwidth import probe_bandwidth
from numadeck.hardware.topology import read_topology
from numadeck.monitor import Monitor
from numadeck.protocol.bench_report import Workload
from numadeck.runtime.starting import load_without_text
from numadeck.settings import Settings
from numadeck.tuning.bench import run_bench


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.read_limit", description=__doc__)
    parser.add_argument("model", nargs="?", default=MODELS["granite"])
    parser.add_argument("--quant", default="q4_0")
    parser.add_argument("--tokens", type=int, default=DECODE)
    parser.add_argument("--rounds", type=int, default=41)
    options = parser.parse_args()
    settings = Settings(options.model, device="cpu", quant=options.quant)
    workload = Workload(prefill=0, decode=options.tokens, repeats=1, warm_up=False)
    topology, reads, limits = read_topology(), [], []
    with closing(load_without_text(settings, Monitor())) as runner:
        for _ in range(options.rounds):
            reads.append(run_bench(runner, workload, Monitor()).read_gbps or 0)
            limits.append(probe_bandwidth(topology, Monitor()).total_bytes_per_second / 1e9)
    shares = [read / limit for read, limit in zip(reads, limits, strict=True)]
    figures = {"read_gbps": reads, "limit_gbps": limits, "share": shares}
    quartiles = {name: statistics.quantiles(each) for name, each in figures.items()}
    print(json.dumps({"quartiles": quartiles}, indent=2))


if __name__ == "__main__":
    main()
