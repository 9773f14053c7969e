"""One measurement of each engine, in a process of its own."""

import contextlib
import json
import statistics
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks.peers.cases import DECODE, MODELS, PREFILL, Case, run_quietly
from benchmarks.peers.random_models import RANDOM_MODELS

Speeds = tuple[float, float]  # Tokens a second: prefill, decode.
# numadeck asks for huge pages, so the peers get them too, through their allocator.
HUGE_PAGES = "env", "GLIBC_TUNABLES=glibc.malloc.hugetlb=1"


def measure_numadeck(case: Case, file: Path, threads: int) -> tuple[Speeds, float]:
    """The speeds, and the GB/s that decoding read."""
    model = [file] if case.reads_peers_file else [MODELS[case.model], "--quant", case.quant]
    options = f"--device cpu --kv fp16 --threads {threads} --repeats {case.repeats} --json"
    workload = f"--prefill {PREFILL} --decode {DECODE} --depth {case.depth}"
    command = sys.executable, "-m", "numadeck", "bench", *model
    report = json.loads(run_quietly(*command, *options.split(), *workload.split()))
    return (report["prefill_tps"], report["decode_tps"]), report["read_gbps"]


@dataclass(frozen=True)
class LlamaCpp:
    programs: Path
    threads: int
    name: str = "llama.cpp"

    def variants(self, case: Case) -> list[str]:
        return ["-fa on -lm none", "-fa off -lm none", "-fa on -lm mmap"]

    def measure(self, case: Case, file: Path, variant: str) -> Speeds:
        return self._bench(case, file, f"{variant} -d {case.depth}")

    def _bench(self, case: Case, file: Path, flags: str) -> Speeds:
        flags += f" -p {PREFILL} -n {DECODE} -t {self.threads} -r {case.repeats} -o json"
        output = run_quietly(*HUGE_PAGES, self.programs / "llama-bench", "-m", file, *flags.split())
        # ik_llama.cpp prints notices between its JSON rows.
        lines = [line for line in output.splitlines() if '"samples_ts"' in line]
        samples = [json.loads(line[line.index("[") : line.index("]") + 1]) for line in lines]
        prefill, decode = map(statistics.median, samples)
        return prefill, decode


@dataclass(frozen=True)
class IkLlamaCpp(LlamaCpp):
    name: str = "ik_llama.cpp"

    def variants(self, case: Case) -> list[str]:
        merged = "-mqkv 1 -muge 1" if case.model in ("granite", *RANDOM_MODELS) else "-mqkv 1"
        repacking = "-mmp 0" if case.peer_type == "f16" and not case.peer_may_narrow else "-rtr 1"
        loads = repacking, f"{repacking} {merged}"
        options = (f"-fa {flash} {load}" for flash in (1, 0) for load in loads)
        return list(dict.fromkeys(("-fa 1 -mmp 0", *options)))

    def measure(self, case: Case, file: Path, variant: str) -> Speeds:
        if not case.depth:
            return self._bench(case, file, variant)
        # Its llama-bench cannot prefill at a depth. The sweep spells the same options as switches.
        switches = variant.replace("-fa 0", "-no-fa").replace("-fa 1", "")
        switches = switches.replace("-mmp 0", "--no-mmap").replace(" 1", "")
        flags = (
            f"{switches} -c {case.depth + PREFILL} -ub {PREFILL} -n {DECODE} -t {self.threads} "
            f"-nrep {case.repeats} --sweep-stride {case.depth // PREFILL} --output-format jsonl"
        )
        sweep = self.programs / "llama-sweep-bench"
        with contextlib.chdir(file.parent):  # It leaves a log where it runs.
            output = run_quietly(*HUGE_PAGES, sweep, "-m", file, *flags.split(), with_stderr=True)
        rows = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
        row = next(row for row in rows if row["n_kv"] == case.depth)
        return row["speed_pp"], row["speed_tg"]
