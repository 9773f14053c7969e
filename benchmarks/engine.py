"""What the engine process and sampling cost, and how promptly work stops.

Prints one JSON object. Takes about four minutes, on an otherwise idle machine.
"""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import psutil

from numadeck.cli.exits import INTERRUPTED
from numadeck.protocol import commands, events
from numadeck.protocol.bench_report import Workload
from numadeck.protocol.client import EngineClient
from numadeck.runtime.sampling import Sampler
from numadeck.settings import Settings
from numadeck.settings.sampling import Sampling

Kind = TypeVar("Kind", bound=events.Event)
STORY = "Here is a long story about a lighthouse keeper.\n\nChapter 1\n\n"
# For each stage of the command line: what it prints once under way, and the command.
CLI_STAGES = {
    "load": ("Loading weights", ["run", "--prompt", "word " * 3000]),
    "prefill": ("Reading the prompt", ["run", "--prompt", "word " * 3000]),
    "decode": ("4,", ["run", "--raw", "--temperature", "0", "--prompt", "1, 2, 3,"]),
    "export": ("Exporting", ["export", "--output", "model.gguf", "--overwrite"]),
    "quality": ("Comparing layers", ["quality"]),
    "tune": ("Tuning", ["tune", "--budget", "600"]),
}
CLI_DELAYS_S = (0.0, 0.3, 1.0, 2.0)  # Into the stage, which may do other things at each.
ORPHANER = """
import sys
from numadeck.protocol import client, commands, events
from numadeck.settings import Settings
engine = client.EngineClient()
tell = lambda event: isinstance(event, events.LoadStarted) and print(engine.pid, flush=True)
engine.call(commands.Load(Settings(model=sys.argv[1])), tell)
sys.stdin.read()
"""


def wait_for(engine: EngineClient, kind: type[Kind], command_id: int) -> Kind:
    while True:
        event = engine.next_event()
        if isinstance(event, kind) and event.id == command_id:
            return event
        if isinstance(event, events.Failed):
            raise event.to_error()


def seconds_of(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def streaming_share(engine: EngineClient, rounds: int, tokens: int) -> dict[str, Any]:
    """Top-p generation, timed at the client, against the benchmark at the same depth."""
    streamed, benched = [], []
    for seed in range(rounds):
        sampling = Sampling(max_tokens=tokens + 1, temperature=0.8, top_p=0.9, seed=seed)
        command_id = engine.send(commands.Generate(STORY, sampling))
        first = wait_for(engine, events.Text, command_id)
        started = time.perf_counter()
        stats = wait_for(engine, events.Replied, command_id).stats
        streamed.append((stats.generated_tokens - first.tokens) / (time.perf_counter() - started))
        workload = Workload(0, tokens, stats.prompt_tokens, repeats=1)
        report = wait_for(engine, events.Benched, engine.send(commands.Bench(workload))).report
        benched.append(report.decode_tps or 0.0)
    share = statistics.median(a / b for a, b in zip(streamed, benched, strict=True))
    return {"streamed_tps": streamed, "bench_tps": benched, "share": share, "least": 0.95}


def cancel_seconds(
    engine: EngineClient, command: commands.Command, sign: type[events.Event]
) -> float:
    """From a cancel, sent at the first `sign` that the work is under way, to its answer."""
    command_id = engine.send(command)
    wait_for(engine, sign, command_id)
    engine.cancel(command_id)
    return seconds_of(lambda: wait_for(engine, events.Result, command_id))


def interrupt_seconds(arguments: list[str], sign: str, delay: float) -> float | None:
    """From Ctrl-C, sent `delay` after the command prints `sign`, until its process is gone.

    None if it had finished by then.
    """
    with (
        tempfile.TemporaryDirectory(dir=Path.cwd()) as folder,  # An export should meet a disk.
        subprocess.Popen(
            [sys.executable, "-m", "numadeck", *arguments],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=folder,
            env=os.environ | {"NUMADECK_HOME": folder},
        ) as process,
    ):
        assert process.stdout is not None
        printed = b""
        while sign.encode() not in printed:
            if not (more := os.read(process.stdout.fileno(), 4096)):
                raise RuntimeError(f"{arguments[0]} never printed {sign!r}: {printed.decode()}")
            printed += more
        time.sleep(delay)
        process.send_signal(signal.SIGINT)
        seconds = seconds_of(process.wait)
        return seconds if process.returncode == INTERRUPTED else None


def cli_cancel_seconds(model: str) -> dict[str, float]:
    """The slowest answer to Ctrl-C in each stage."""
    # A shell's background jobs ignore SIGINT, and their children would too.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    address = str(Path(model).resolve()) if Path(model).exists() else model
    slowest = {}
    for stage, (sign, command) in CLI_STAGES.items():
        arguments = [*command, address, "--device", "cpu", "--quant", "q4_0"]
        samples = (interrupt_seconds(arguments, sign, delay) for delay in CLI_DELAYS_S)
        slowest[stage] = max(seconds for seconds in samples if seconds is not None)
    return slowest


def orphan_seconds(model: str) -> float:
    """How long a loading engine outlives its killed parent."""
    command = [sys.executable, "-c", ORPHANER, model]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        assert parent.stdout is not None
        engine = psutil.Process(int(parent.stdout.readline()))
        started = time.perf_counter()
        parent.kill()
        try:
            while engine.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.005)
        except psutil.NoSuchProcess:
            pass
        return time.perf_counter() - started


def top_p_milliseconds(vocabulary: int) -> float:
    logits = np.random.default_rng(0).normal(0, 2.5, vocabulary).astype(np.float32)
    logits[:5] = 22, 21, 20, 19, 18
    sampler = Sampler(Sampling(top_p=0.9), [0])
    return 1e3 * statistics.median(seconds_of(lambda: sampler.sample(logits)) for _ in range(500))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--tokens", type=int, default=64)
    arguments = parser.parse_args()
    load = commands.Load(Settings(model=arguments.model, device="cpu", quant="q4_0"))
    with EngineClient() as engine:
        engine.call(load)
        streaming = streaming_share(engine, arguments.rounds, arguments.tokens)
        engine.call(commands.Plan(load.settings))
        preview_s = seconds_of(lambda: engine.call(commands.Plan(load.settings)))
        cancels = {
            "decode": cancel_seconds(engine, commands.Generate(STORY), events.Text),
            "prefill": cancel_seconds(engine, commands.Generate("word " * 3000), events.Progress),
            "load": cancel_seconds(engine, load, events.WeightsLoaded),
        }
    report = {
        "model": arguments.model,
        "streaming": streaming,
        "preview_s": preview_s,
        "cancel_s": {**cancels, "most": 0.5},
        "cli_cancel_s": {**cli_cancel_seconds(arguments.model), "most": 0.5},
        "orphan_s": {"load": orphan_seconds(arguments.model), "most": 2},
        "top_p_ms": {size: top_p_milliseconds(size) for size in (49_152, 151_936)},
    }
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
