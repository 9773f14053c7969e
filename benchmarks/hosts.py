"""What further machines add to a token's time, against the same model on this machine alone."""

import argparse
import json
import statistics
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

from numadeck.monitor import Monitor
from numadeck.protocol.bench_report import Workload
from numadeck.runtime.runner import Runner
from numadeck.runtime.starting import load_without_text
from numadeck.settings.parser import parse_settings
from numadeck.tuning.bench import run_bench
from tests.hosts.rack import HOSTS, Rack

_USERS = 8


def token_ms(runner: Runner, tokens: int, users: int) -> float:
    workload = Workload(prefill=0, decode=tokens, repeats=1, users=users)
    return 1000 / (run_bench(runner, workload, Monitor()).decode_tps or 0)


def compare(alone: Runner, spread: Runner, rounds: int, tokens: int) -> dict[str, float]:
    found = []
    for _ in range(rounds):
        one = [token_ms(runner, tokens, 1) for runner in (alone, spread)]
        links_s = spread.sample_hosts()[0].links_s or 0
        many = [token_ms(runner, tokens // 4, _USERS) for runner in (alone, spread)]
        spread.sample_hosts()  # Forgets those steps.
        found.append((*one, one[1] - one[0], 1000 * links_s, many[0] / many[1]))
    names = "alone_ms", "spread_ms", "added_ms", "links_ms", f"speed_ratio_for_{_USERS}_users"
    medians = (round(statistics.median(each), 2) for each in zip(*found, strict=True))
    return dict(zip(names, medians, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--hosts", help="by default three network namespaces, which needs root")
    parser.add_argument("--host-program")
    parser.add_argument(
        "--core-each", action="store_true", help="one namespace on CPU 1, and this machine on CPU 0"
    )
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--tokens", type=int, default=32)
    options = parser.parse_args()
    own = {"model": options.model, "device": "cpu", "quant": "q4_0", "context": 128}
    base = parse_settings({**own, "cache_tokens": 128 * _USERS, "cpus": "0" * options.core_each})
    with ExitStack() as undo:
        alone = undo.enter_context(closing(load_without_text(base, Monitor())))
        machines = {"hosts": options.hosts, "host_program": options.host_program}
        if not options.hosts:
            folder = Path(undo.enter_context(tempfile.TemporaryDirectory()))
            rack = undo.enter_context(Rack(folder).running())
            machines = rack.settings
            if options.core_each:
                rack.install(HOSTS[0], "import os; os.sched_setaffinity(0, {1})")
                machines["hosts"] = HOSTS[0]
        spread = load_without_text(parse_settings(machines, base), Monitor())
        undo.callback(spread.close)
        print(json.dumps(compare(alone, spread, options.rounds, options.tokens), indent=2))


if __name__ == "__main__":
    main()
