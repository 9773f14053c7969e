"""What tracing costs, and whether a trace adds up to an untraced token. Prints JSON."""

import argparse
import json
import statistics
import time
from contextlib import closing, nullcontext

from numadeck.backends.solo import SoloSequence
from numadeck.monitor import Monitor
from numadeck.runtime.runner import Runner
from numadeck.runtime.starting import load_runner
from numadeck.settings import DEFAULT_MODEL
from numadeck.settings.parser import parse_settings
from numadeck.settings.sampling import Sampling
from numadeck.tuning.timings import timing
from numadeck.tuning.trace import run_trace

TOKENS = 32


def cost(runner: Runner, pairs: int) -> float:
    """The same step with and without the stopwatch, in turns."""
    ratios = []
    with runner.exclusive(Monitor()) as backend, backend.adopt_thread():
        sequence = SoloSequence(backend)
        for pair in range(pairs):
            seconds = {}
            for is_timed in (pair % 2 == 0, pair % 2 == 1):
                with timing(backend) if is_timed else nullcontext():
                    sequence.rollback(0)
                    started = time.perf_counter()
                    sequence.forward([pair % 100])
                    seconds[is_timed] = time.perf_counter() - started
            ratios.append(seconds[True] / seconds[False])
    return statistics.median(ratios) - 1


def parts_over_token(runner: Runner, rounds: int) -> float:
    """The sum of a trace's parts, over what a token of an ordinary reply takes."""
    ratios = []
    for _ in range(rounds):
        parts = run_trace(runner, 0, TOKENS, None, Monitor()).parts
        reply = runner.decoding(runner.open_text([1]), Sampling(TOKENS + 5), endless=True)
        times = [time.perf_counter() for _ in runner.run([reply], Monitor())]
        ratios.append(sum(part.seconds for part in parts) * TOKENS / (times[-1] - times[4]))
    return statistics.median(ratios)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=15)
    options, results = parser.parse_args(), {}
    for backend, quant in (("native", "q4_0"), ("torch", "fp32")):
        own = {"model": options.model, "device": "cpu", "backend": backend, "quant": quant}
        rounds = options.rounds if backend == "native" else options.rounds // 3
        with closing(load_runner(parse_settings(own), Monitor())) as runner:
            results[backend] = {
                "cost": cost(runner, 20 * rounds),
                "parts_over_an_untraced_token": parts_over_token(runner, rounds),
            }
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
