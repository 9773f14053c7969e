"""Decode speed of the torch backend against transformers, in fp32 on the CPU.

Both decode the same tokens from the same prompt, in alternating runs. Prints one JSON object.
"""

import argparse
import json
import statistics
import time

import numpy as np
import torch
import transformers

from numadeck.architectures.mapping import map_checkpoint
from numadeck.backends.backend import LoadRequest
from numadeck.backends.solo import SoloSequence
from numadeck.backends.torch.backend import TorchBackend
from numadeck.checkpoints.opening import open_checkpoint
from numadeck.hardware.devices import resolve_device
from numadeck.hardware.topology import read_topology
from numadeck.monitor import Monitor
from numadeck.planning.planner import build_plan
from numadeck.settings import DEFAULT_MODEL, Settings

TARGET = 1.3


def load_backend(settings: Settings) -> TorchBackend:
    monitor = Monitor()
    checkpoint = open_checkpoint(settings.model, monitor)
    checkpoint.fetch(monitor)
    program = map_checkpoint(checkpoint).program
    plan = build_plan(checkpoint, program, settings, read_topology(), resolve_device(settings))
    return TorchBackend(LoadRequest(checkpoint, program, plan, settings), monitor)


def decode_numadeck(
    backend: TorchBackend, prompt: list[int], tokens: list[int]
) -> tuple[float, np.ndarray]:
    """Tokens a second, and the last logits."""
    sequence = SoloSequence(backend)
    sequence.forward(prompt)
    started = time.perf_counter()
    for token in tokens:
        logits = sequence.forward([token]).logits[0]
    return len(tokens) / (time.perf_counter() - started), logits


@torch.inference_mode()
def decode_transformers(
    model: torch.nn.Module, prompt: list[int], tokens: list[int]
) -> tuple[float, np.ndarray]:
    """Bare forward calls, which spare transformers the overhead of `generate`."""
    output = model(torch.tensor([prompt]), use_cache=True)
    started = time.perf_counter()
    for token in tokens:
        output = model(torch.tensor([[token]]), past_key_values=output.past_key_values)
    return len(tokens) / (time.perf_counter() - started), output.logits[0, -1].numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--prompt", type=int, default=32)
    parser.add_argument("--decode", type=int, default=48)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--compile", choices=("off", "on", "force", "script"), default="off")
    options = parser.parse_args()

    settings = Settings(
        model=options.model,
        device="cpu",
        backend="torch",
        dtype="fp32",
        quant="fp32",
        threads=options.threads,
        compile=options.compile,
    )
    backend = load_backend(settings)  # Sets the thread count for both.
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        options.model, dtype=torch.float32
    )
    count = options.prompt + options.decode
    ids = np.random.default_rng(0).integers(0, backend.program.vocabulary, count).tolist()
    prompt, tokens = ids[: options.prompt], ids[options.prompt :]

    ours, theirs = [], []
    for _ in range(1 + options.repeats):
        speed, logits = decode_numadeck(backend, prompt, tokens)
        ours.append(speed)
        speed, expected = decode_transformers(reference, prompt, tokens)
        theirs.append(speed)
    ours, theirs = ours[1:], theirs[1:]  # The first round warms up.
    ratio = statistics.median(a / b for a, b in zip(ours, theirs, strict=True))
    report = {
        "model": options.model,
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "transformers": transformers.__version__,
        "compile": backend.compile_mode,
        "compile_s": backend.compile_seconds,
        "decode_tps": statistics.median(ours),
        "transformers_decode_tps": statistics.median(theirs),
        "ratio": ratio,
        "target": TARGET,
        "met": ratio >= TARGET,
        "largest_logit_difference": float(np.abs(logits - expected).max()),
        "runs": {"numadeck": ours, "transformers": theirs},
    }
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
