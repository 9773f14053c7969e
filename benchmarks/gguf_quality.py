"""GGUF quality against llama.cpp, on the same files and tokens. Prints one JSON object.

WORK holds files made by llama.cpp's converter and quantizer: 135m-{f16,q8_0,q4_0,q4_k_m}.gguf and
1.7b-{f16,q4_k_m}.gguf, from the SmolLM2 Instruct models. Both engines are compared with
llama.cpp's own run of the F16 file. No figure depends on the machine's load.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import numadeck
from numadeck.arrays import Floats
from numadeck.bundled import resource
from numadeck.checkpoints.opening import open_checkpoint
from numadeck.export.writing import load_and_export
from numadeck.monitor import Monitor
from numadeck.runtime.sampling import log_softmax
from numadeck.settings.parser import parse_settings

MODELS = {
    "135m": ("HuggingFaceTB/SmolLM2-135M-Instruct", ("f16", "q8_0", "q4_0", "q4_k_m")),
    "1.7b": ("HuggingFaceTB/SmolLM2-1.7B-Instruct", ("q4_k_m",)),
}
EXPORTS: dict[str, dict[str, object]] = {
    "q8_0": {"quant": "q8_0"},
    "q8align": {"quant": "q8align"},
    "q4_0": {"quant": "q4_0"},
    "q4_0 calibrated": {"quant": "q4_0", "calibrate": True},
    **{name: {"quant": name} for name in ("q5_0", "iq4_nl", "mxfp4")},
    **{name: {"quant": name} for name in ("q6_k", "q5_k", "q4_k", "iq4_xs", "q3_k")},
    "mixed": {"weight_budget": "110MB"},
}
TEXT = resource("texts", "evaluation.txt")
ATTEMPTS = 3  # llama-perplexity can exit before its logging thread has printed the result.
CONTEXT = 256
SCORED = slice(CONTEXT // 2, CONTEXT - 1)  # llama-perplexity scores a chunk's second half.
LOWEST_LOGPROB = -16  # Its file of reference distributions holds nothing less likely.


@dataclass
class Reference:
    path: Path
    tokens: Any  # [chunks, CONTEXT]
    logprobs: Floats  # [chunks, scored, vocabulary]


@dataclass
class Comparison:
    tree: Path
    scratch: Path
    chunks: int
    threads: int

    def theirs(self, model: Path, pattern: str, *flags: object) -> float:
        """A figure that llama-perplexity prints."""
        program = self.tree / "build" / "bin" / "llama-perplexity"
        sizes = ("-c", CONTEXT, "-b", CONTEXT, "--chunks", self.chunks, "-t", self.threads)
        command = [str(word) for word in (program, "-m", model, "-f", TEXT, *sizes, *flags)]
        for _ in range(ATTEMPTS):
            result = subprocess.run(command, capture_output=True, text=True, errors="replace")
            if result.returncode:
                break
            if found := re.search(pattern + r"\s*(-?[\d.]+)", result.stdout + result.stderr):
                return float(found[1])
        sys.exit(f"llama-perplexity failed on {model}:\n{result.stderr[-2000:]}")

    def ours(self, model: object, reference: Reference, **settings: Any) -> Floats:
        with numadeck.load(str(model), device="cpu", threads=self.threads, **settings) as loaded:
            chunks = [loaded.logits(tokens)[SCORED] for tokens in reference.tokens.tolist()]
        return np.array([[log_softmax(row) for row in chunk] for chunk in chunks], np.float32)

    def reference(self, model: Path) -> Reference:
        path = self.scratch / "reference.bin"
        self.theirs(model, "Final estimate: PPL =", "--kl-divergence-base", path)
        with path.open("rb") as file:
            _, vocabulary, chunks = np.frombuffer(file.read(20)[8:], "<i4").tolist()
            tokens = np.fromfile(file, "<i4", chunks * CONTEXT).reshape(chunks, CONTEXT)
            steps = ("steps", "<u2", vocabulary + vocabulary % 2)
            rows = np.fromfile(file, [("scale", "<f4", 1), ("lowest", "<f4", 1), steps])
        logprobs = rows["lowest"] + rows["scale"] * rows["steps"][:, :vocabulary]
        return Reference(path, tokens, logprobs.reshape(chunks, -1, vocabulary))

    def read_file(self, path: Path, source: str, reference: Reference) -> dict[str, object]:
        flags = ("--kl-divergence-base", reference.path, "--kl-divergence")
        theirs, base = self.theirs(path, r"Mean\s+KLD:", *flags), reference.logprobs
        terms = np.exp(base) * (base - self.ours(path, reference)) * (base > LOWEST_LOGPROB)
        ours, bound = float(terms.sum(axis=-1, dtype=np.float64).mean()), 1.1 * theirs + 0.002
        ids = token_ids(str(path))
        scored = reference.tokens.ravel().tolist()
        same_ids = ids == token_ids(source) and ids[: len(scored)] == scored
        figures = {"kl": ours, "llama_cpp_kl": theirs, "bound": bound, "same_ids": same_ids}
        return figures | {"passes": same_ids and ours <= bound}

    def export(
        self, source: str, settings: dict[str, object], base: Reference
    ) -> dict[str, object]:
        path = self.scratch / "export.gguf"
        given = parse_settings({"model": source, "threads": self.threads, **settings})
        report = load_and_export(given, str(path), True, Monitor())
        theirs = self.theirs(path, "Final estimate: PPL =")
        following = base.tokens[:, SCORED.start + 1 :, None]
        chosen = np.take_along_axis(self.ours(source, base, **settings), following, -1)
        ours = float(np.exp(-chosen.mean(dtype=np.float64)))
        figures = {"types": report.types, "perplexity": ours, "llama_cpp_perplexity": theirs}
        return figures | {"passes": abs(theirs / ours - 1) <= 0.02}


def token_ids(model: str) -> list[int]:
    text = open_checkpoint(model, Monitor()).load_text(Monitor())
    return text.require_tokenizer().encode(TEXT.read_text(encoding="utf-8"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path, help="a built llama.cpp tree")
    parser.add_argument("work", type=Path, metavar="WORK")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--only-exports", action="store_true")
    parser.add_argument("--chunks", type=int, default=4, help=f"of {CONTEXT} tokens each")
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    results = {}
    with tempfile.TemporaryDirectory(dir=arguments.work) as scratch:
        compare = Comparison(
            arguments.llama_cpp, Path(scratch), arguments.chunks, arguments.threads
        )
        for size in arguments.models:
            source, kinds = MODELS[size]
            reference = compare.reference(arguments.work / f"{size}-f16.gguf")
            for name in (f"{size}-{kind}.gguf" for kind in kinds if not arguments.only_exports):
                results[name] = compare.read_file(arguments.work / name, source, reference)
                print(name, results[name], file=sys.stderr)
            for name, settings in EXPORTS.items() if size == "135m" else ():
                results[f"export {name}"] = compare.export(source, settings, reference)
                print(name, results[f"export {name}"], file=sys.stderr)
    print(json.dumps(results, indent=1))
    sys.exit(not all(result["passes"] for result in results.values()))


if __name__ == "__main__":
    main()
