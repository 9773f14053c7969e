"""Total decode speed for several users, beside the peers' llama-batched-bench."""

import contextlib
import json
import statistics
import sys
from pathlib import Path
from typing import Any

from benchmarks.peers.cases import MODELS, Converter, run_quietly
from benchmarks.peers.engines import HUGE_PAGES, LlamaCpp

USERS, PROMPT, DECODE = 8, 64, 32
_VARIANTS = {
    "llama.cpp": ["-fa on -lm none", "-fa off -lm none", "-fa on -lm none -kvu"],
    "ik_llama.cpp": ["-rtr", "-rtr -no-fa", "-rtr -mqkv", "--no-mmap"],
}


def measure_users(converter: Converter, peers: list[LlamaCpp], rounds: int) -> dict[str, Any]:
    """Every user has a prompt of their own in the cache."""
    file, threads = converter.file("1.7b", "q4_0"), converter.threads
    best = {
        peer: max(_VARIANTS[peer.name], key=lambda each: _theirs(peer, file, each))
        for peer in peers
    }
    turns = [
        {"one user": _ours(1, threads), "numadeck": _ours(USERS, threads)}
        | {peer.name: _theirs(peer, file, variant) for peer, variant in best.items()}
        for _ in range(rounds)
    ]
    return {
        "settings": {peer.name: variant for peer, variant in best.items()},
        "rounds": turns,
        "medians": {name: statistics.median(turn[name] for turn in turns) for name in turns[0]},
        "against_one_user": statistics.median(t["numadeck"] / t["one user"] for t in turns),
        "against_faster_peer": statistics.median(
            turn["numadeck"] / max(turn[peer.name] for peer in peers) for turn in turns
        ),
    }


def _ours(users: int, threads: int) -> float:
    flags = (
        f"--quant q4_0 --device cpu --kv fp16 --threads {threads} --users {users} "
        f"--depth {PROMPT} --prefill 0 --decode {DECODE} --repeats 1 --json"
    )
    command = sys.executable, "-m", "numadeck", "bench", MODELS["1.7b"]
    return float(json.loads(run_quietly(*command, *flags.split()))["decode_tps"])


def _theirs(peer: LlamaCpp, file: Path, variant: str) -> float:
    flags = (
        f"{variant} -c {USERS * 256} -npp {PROMPT} -ntg {DECODE} -npl {USERS} "
        f"-t {peer.threads} -tb {peer.threads}"
    )
    program = peer.programs / "llama-batched-bench"
    with contextlib.chdir(file.parent):  # It may leave a log where it runs.
        output = run_quietly(*HUGE_PAGES, program, "-m", file, *flags.split(), with_stderr=True)
    rows = [line.replace("|", " ").split() for line in output.splitlines() if line.startswith("|")]
    # The columns: PP, TG, B, N_KV, T_PP, S_PP, T_TG, S_TG.
    return next(float(row[7]) for row in rows if row[:3] == [*map(str, (PROMPT, DECODE, USERS))])
