"""What is compared, and the GGUF files that give the peers the same formats."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import hf_hub_download

from benchmarks.peers.random_models import RANDOM_MODELS, write_random
from numadeck.bundled import resource
from numadeck.checkpoints.opening import open_checkpoint
from numadeck.monitor import Monitor

MODELS = {
    "135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "1.7b": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
PREFILL, DECODE = 256, 64

# numadeck keeps a 4-bit model's tied embedding in q8_0, and every other matrix in the named format.
_QUANTIZER_FLAGS = {
    "q4_0": ["--pure", "--token-embedding-type", "q8_0"],
    "q8_0": ["--pure"],
}
_NEED_IMPORTANCE = ("iq3_xxs", "iq2_xxs")


@dataclass(frozen=True)
class Case:
    model: str
    quant: str
    peer_type: str
    targets: tuple[float | None, float | None]  # The least ratios for prefill and decode.
    depth: int = 0
    # On CPUs with bf16 instructions, ik_llama.cpp's repacking turns fp16 weights into bf16.
    peer_may_narrow: bool = False

    @property
    def repeats(self) -> int:
        """Within one run of an engine. A large model's single pass is long enough."""
        return 3 if self.model == "135m" and not self.depth else 1

    @property
    def reads_peers_file(self) -> bool:
        return self.peer_type not in ("f16", *_QUANTIZER_FLAGS) or self.model in RANDOM_MODELS

    @property
    def name(self) -> str:
        depth = f"-depth{self.depth}" if self.depth else ""
        return f"{self.model}-{self.quant}{depth}" + "-vs-bf16" * self.peer_may_narrow


CASES = [
    Case("135m", "q4_0", "q4_0", (1.2, 1.1)),
    Case("135m", "q8_0", "q8_0", (1.05, 1.05)),
    Case("135m", "q8align", "q8_0", (1.05, 1.05)),
    Case("135m", "fp16", "f16", (1.0, 1.05)),
    Case("135m", "fp16", "f16", (None, None), peer_may_narrow=True),
    Case("135m", "q4_0", "q4_0", (1.1, 1.2), depth=4096),
    Case("1.7b", "q4_0", "q4_0", (1.2, 1.1)),
    Case("1.7b", "q8_0", "q8_0", (1.05, 1.05)),
    Case("1.7b", "q8align", "q8_0", (1.05, 1.05)),
    Case("1.7b", "q4_k_m", "q4_k_m", (1.0, 1.0)),
    *(Case("1.7b", kind, kind, (1.2, 1.15)) for kind in ("q5_k_m", "iq4_xs", "q3_k_m", "q2_k")),
    *(Case("1.7b", kind, kind, (1.0, 1.0)) for kind in _NEED_IMPORTANCE),
    Case("granite", "q4_0", "q4_0", (1.05, 1.05)),
    Case("delta-net", "q4_0", "q4_0", (1.3, 1.1)),
    Case("gpt-oss", "mxfp4", "mxfp4", (1.3, 1.1)),
]


def run_quietly(*command: object, with_stderr: bool = False) -> str:
    parts = [str(part) for part in command]
    result = subprocess.run(parts, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode:
        sys.exit(f"{' '.join(parts)[:200]} failed:\n{result.stderr[-2000:]}")
    return result.stdout + result.stderr if with_stderr else result.stdout


@dataclass(frozen=True)
class Converter:
    """llama.cpp's own converter and quantizer."""

    tree: Path
    folder: Path
    threads: int

    @staticmethod
    def source_folder(model: str) -> Path:
        open_checkpoint(MODELS[model], Monitor()).fetch(Monitor())
        return Path(hf_hub_download(MODELS[model], "config.json")).parent

    def convert(self, source: Path, target: Path) -> None:
        script = self.tree / "convert_hf_to_gguf.py"
        run_quietly(sys.executable, script, source, "--outtype", "f16", "--outfile", target)

    def quantize(self, source: Path, target: Path, kind: str, *flags: object) -> None:
        program, usual = self.tree / "build/bin/llama-quantize", _QUANTIZER_FLAGS.get(kind, [])
        run_quietly(program, *usual, *flags, source, target, kind, self.threads)

    def importance(self, source: Path, text: Path, chunks: int = -1) -> Path:
        """llama.cpp's importance matrix, from that many windows of the text or from all."""
        target = self.folder / f"{source.stem}-{text.stem}{chunks}.imatrix.gguf"
        if not target.exists():
            flags = "-m", source, "-f", text, "-o", target, "-c", 512, "--chunks", chunks
            run_quietly(self.tree / "build/bin/llama-imatrix", *flags, "-t", self.threads)
        return target

    def file(self, model: str, kind: str) -> Path:
        target = self.folder / f"{model}-{kind}.gguf"
        if not target.exists():
            partial = target.with_suffix(".partial")
            if model in RANDOM_MODELS:
                write_random(model, partial)
            elif kind == "f16":
                self.convert(self.source_folder(model), partial)
            elif kind in _NEED_IMPORTANCE:
                source = self.file(model, "f16")
                importance = self.importance(source, resource("texts", "evaluation.txt"), 1)
                self.quantize(source, partial, kind, "--imatrix", importance)
            else:
                self.quantize(self.file(model, "f16"), partial, kind)
            partial.rename(target)
        return target
