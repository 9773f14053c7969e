"""From cached 1.7B safetensors to a first q4_0 token, and the memory that it takes."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.peers.cases import MODELS, PREFILL, Converter, run_quietly

_NUMADECK = sys.executable, "-m", "numadeck"
# A fresh parent, since a child inherits the peak of the process that forked it.
_PEAK_OF = (
    "import resource, subprocess, sys;"
    "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)"
)


def _seconds(work: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def _read_into_cache(folder: Path) -> None:
    for path in folder.glob("*.safetensors"):
        with path.open("rb") as file:
            while file.read(1 << 20):
                pass


def _peak_bytes(*command: object) -> int:
    return int(run_quietly(sys.executable, "-S", "-c", _PEAK_OF, *command))


def measure_first_token(converter: Converter, rounds: int) -> dict[str, Any]:
    source, programs = converter.source_folder("1.7b"), converter.tree / "build/bin"
    options = f"--device cpu --quant q4_0 --threads {converter.threads}"
    run = *_NUMADECK, "run", MODELS["1.7b"], *options.split(), "--raw"
    first_token = *run, "--prompt", "Hello", "--max-tokens", 1
    ours, theirs = [], []
    for _ in range(rounds):
        _read_into_cache(source)
        with tempfile.TemporaryDirectory(dir=converter.folder) as folder:
            wide, narrow = Path(folder, "f16.gguf"), Path(folder, "q4_0.gguf")
            simple = programs / "llama-simple", "-m", narrow, "-n", 1, "Hello"
            steps = [
                _seconds(converter.convert, source, wide),
                _seconds(converter.quantize, wide, narrow, "q4_0"),
                _seconds(run_quietly, *simple),
            ]
        theirs.append(steps)
        subprocess.run(["sync"], check=True)  # The peer's writes must not slow our turn.
        _read_into_cache(source)
        ours.append(_seconds(run_quietly, *first_token))
    ratio = statistics.median(sum(steps) / own for steps, own in zip(theirs, ours, strict=True))
    return {"numadeck_s": ours, "llama.cpp_s": theirs, "ratio": ratio, "at_least": 12}


def measure_memory(converter: Converter) -> dict[str, Any]:
    """Peak resident bytes with the context full, and beside llama.cpp on a Q4_K_M file."""
    context = 1024
    model = MODELS["1.7b"], "--quant", "q4_0", "--device", "cpu", "--context", context
    plan = json.loads(run_quietly(*_NUMADECK, "plan", *model, "--json"))
    planned = plan["fit"]["weight_bytes"] + plan["fit"]["cache_bytes"]
    prompt = "--raw", "--prompt", "word " * (context - 40), "--max-tokens", 32
    peak = _peak_bytes(*_NUMADECK, "run", *model, *prompt)

    file = converter.file("1.7b", "q4_k_m")
    ours = *_NUMADECK, "bench", file, "--prefill", PREFILL, "--decode", 16, "--repeats", 1
    theirs = converter.tree / "build/bin/llama-bench", "-m", file, "-p", PREFILL, "-n", 16, "-r", 1
    return {
        "q4_0": {"peak": peak, "beyond_weights_and_cache": peak - planned, "at_most": 250e6},
        "q4_k_m": {
            "numadeck": _peak_bytes(*ours),
            **{
                f"llama.cpp, {load}": _peak_bytes(*theirs, "-lm", load) for load in ("mmap", "none")
            },
        },
    }
