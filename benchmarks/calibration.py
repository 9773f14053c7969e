"""What calibration and the mixed plan gain, on prose, code and other languages.

Prints one JSON object. Only the seconds depend on the machine's load.
"""

import argparse
import json
import os
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import gguf

from benchmarks.peers.cases import MODELS, Converter, run_quietly
from numadeck.bundled import resource
from numadeck.checkpoints.opening import open_checkpoint
from numadeck.loading.calibration.sample import read_sample, sample_windows
from numadeck.loading.sections import WINDOW
from numadeck.monitor import Monitor
from numadeck.protocol.quality_report import QualityReport
from numadeck.runtime.starting import prepare
from numadeck.settings.parser import parse_settings
from numadeck.tuning.quality import measure_quality

TEXTS = {
    "prose": resource("texts", "evaluation.txt"),
    **{name: Path(__file__).parent / "texts" / f"{name}.txt" for name in ("code", "languages")},
}
PLANS: dict[str, dict[str, Any]] = {
    "q4_0": {"quant": "q4_0"},
    "q4_0-quick": {"quant": "q4_0", "calibrate": True, "calibration": "quick"},
    "q4_0-calibrated": {"quant": "q4_0", "calibrate": True},
    "iq4_nl": {"quant": "iq4_nl"},
    "iq4_nl-calibrated": {"quant": "iq4_nl", "calibrate": True},
    "q4_k": {"quant": "q4_k"},
    "q4_k-calibrated": {"quant": "q4_k", "calibrate": True},
}
MOST_KL = {("135m", "q4_0-calibrated"): 0.085, ("135m", "iq4_nl-calibrated"): 0.055}
MOST_SECONDS = 600
MOST_OF_PEERS_KL = 0.8


def summarize(report: QualityReport) -> dict[str, float]:
    """llama-perplexity scores the second half of each full window, so that is given too."""
    figures = {"kl": report.kl.value, "kl_error": report.kl.error, "top1": report.top1.value}
    full = len(report.tokens) // WINDOW * WINDOW
    late = [each for at, each in enumerate(report.tokens[:full]) if at % WINDOW > WINDOW // 2]
    if late:
        figures["second_halves_kl"] = statistics.fmean(each.kl or 0 for each in late)
    return figures


def measure(model: str, texts: list[str], threads: int, **plan: Any) -> dict[str, Any]:
    settings = parse_settings({"model": MODELS[model], "device": "cpu", "threads": threads, **plan})
    started = time.perf_counter()
    size = prepare(settings, Monitor()).preview.review.fit.weight_bytes
    found: dict[str, Any] = {"weight_bytes": size, "seconds": time.perf_counter() - started}
    for name in texts:
        text = TEXTS[name].read_text(encoding="utf-8")
        found[name] = summarize(measure_quality(settings, Monitor(), text)[0])
    print(plan, found, file=sys.stderr)
    return found


def llama_cpp_quality(converter: Converter, model: str, scratch: Path) -> dict[str, Any]:
    """Of its Q4_K_M, with an importance matrix from the text that numadeck calibrates on."""
    text = open_checkpoint(MODELS[model], Monitor()).load_text(Monitor())
    windows = sample_windows(read_sample(None, Monitor()), text, WINDOW, Monitor())
    spelled = (text.require_tokenizer().token_bytes(int(t)) for each in windows for t in each)
    (sample := scratch / "sample.txt").write_bytes(b"".join(spelled))
    source, target = converter.file(model, "f16"), scratch / "q4_k_m.gguf"
    importance = Converter(converter.tree, scratch, converter.threads).importance(source, sample)
    converter.quantize(source, target, "q4_k_m", "--imatrix", importance)
    program = converter.tree / "build/bin/llama-perplexity"
    shared = program, "-c", WINDOW, "-b", WINDOW, "-t", converter.threads, "-f", TEXTS["prose"]
    logits = "--kl-divergence-base", scratch / "logits"
    run_quietly(*shared, *logits, "-m", source)
    output = run_quietly(*shared, *logits, "-m", target, "--kl-divergence", with_stderr=True)
    if not (kl := re.search(r"Mean\s+KLD:\s*(\S+)\s*±\s*(\S+)", output)):
        sys.exit(f"{program} printed no divergence:\n{output[-2000:]}")
    return {
        "weight_bytes": sum(int(each.n_bytes) for each in gguf.GGUFReader(target).tensors),
        "prose": {"second_halves_kl": float(kl[1]), "kl_error": float(kl[2])},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="135m")
    parser.add_argument("--plans", nargs="*", choices=PLANS, default=list(PLANS))
    parser.add_argument("--texts", nargs="+", choices=TEXTS, default=list(TEXTS))
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--llama-cpp", type=Path, help="a built tree, to compare a mixed plan")
    parser.add_argument("--work", type=Path, default=Path(), help="keeps the F16 file")
    options = parser.parse_args()
    model, shared = options.model, (options.model, options.texts, options.threads)
    with tempfile.TemporaryDirectory(dir=options.work) as scratch:
        os.environ["NUMADECK_HOME"] = scratch  # Nothing is cached yet.
        found = {name: measure(*shared, **PLANS[name]) for name in options.plans}
        met = {f"{name} seconds": each["seconds"] < MOST_SECONDS for name, each in found.items()}
        for name in (name for name in found if (model, name) in MOST_KL):
            met[f"{name} kl"] = found[name]["prose"]["kl"] <= MOST_KL[model, name]
        if options.llama_cpp:
            converter = Converter(options.llama_cpp, options.work, options.threads)
            theirs = found["llama.cpp"] = llama_cpp_quality(converter, model, Path(scratch))
            found["mixed"] = measure(*shared, calibrate=True, weight_budget=theirs["weight_bytes"])
            own, peer = (each["prose"]["second_halves_kl"] for each in (found["mixed"], theirs))
            met["mixed kl"] = own <= MOST_OF_PEERS_KL * peer
    print(json.dumps({"model": MODELS[model], "plans": found, "meets_targets": met}, indent=1))


if __name__ == "__main__":
    main()
