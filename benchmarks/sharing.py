"""What users of one model gain and suffer from each other, through the Python API.

Prints one JSON object. Takes about four minutes, on an otherwise idle machine.
"""

import argparse
import asyncio
import json
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import pairwise
from pathlib import Path
from typing import Any

import psutil

import numadeck
from benchmarks.peers.cases import MODELS, Converter
from numadeck.monitor import Monitor
from numadeck.runtime.starting import load_runner
from numadeck.settings import Settings
from numadeck.settings.sampling import Sampling

USERS = 8
ROOM: dict[str, Any] = {"device": "cpu", "quant": "q4_0", "context": 4096, "cache_tokens": 8192}


def noise(count: int) -> list[int]:
    """A prompt that no cache holds."""
    return [random.randrange(100, 40_000) for _ in range(count)]


def counting(
    model: numadeck.Model, tokens: int, temperature: float = 0.3
) -> Iterator[numadeck.Piece]:
    """A reply of at least 200 tokens, nearly always: the model stops counting at 100."""
    start = random.randrange(10, 45)
    prompt = "".join(f"{start + at}, " for at in range(4)).strip()
    return model.generate(prompt, max_tokens=tokens, temperature=temperature, top_p=0.9)


def speed_of(work: Callable[[], int]) -> float:
    started = time.perf_counter()
    return work() / (time.perf_counter() - started)


def decode_together(model: numadeck.Model, rounds: int) -> dict[str, float]:
    def total(users: int) -> float:
        def rate(_: int) -> float:
            *_pieces, last = counting(model, 48)
            assert last.stats
            return last.stats.decode_tps

        with ThreadPoolExecutor(users) as pool:
            return sum(pool.map(rate, range(users)))

    return {"against_one_user": statistics.median(total(USERS) / total(1) for _ in range(rounds))}


def few_reader_threads(model: numadeck.Model, rounds: int) -> dict[str, float]:
    """As an asyncio program reads replies: each `next` on whichever of two threads is free."""

    async def read(pool: ThreadPoolExecutor) -> int:
        reply, tokens = counting(model, 16), 0
        while piece := await asyncio.get_running_loop().run_in_executor(pool, next, reply, None):
            tokens += len(piece.tokens)
        return tokens

    async def read_all() -> int:
        with ThreadPoolExecutor(2) as pool:
            return sum(await asyncio.gather(*(read(pool) for _ in range(USERS))))

    def in_turn() -> int:
        return sum(len(piece.tokens) for _ in range(USERS) for piece in counting(model, 16))

    ratios = (speed_of(lambda: asyncio.run(read_all())) / speed_of(in_turn) for _ in range(rounds))
    return {"against_in_turn": statistics.median(ratios)}


def wait_behind_a_prompt(model: numadeck.Model, rounds: int) -> dict[str, Any]:
    longest, prompt_times = [], []
    for _ in range(rounds):
        reply = counting(model, 1000, temperature=0)
        plain = [time.perf_counter() for _ in zip(range(24), reply, strict=False)]
        usual_s = statistics.median(later - earlier for earlier, later in pairwise(plain))
        with ThreadPoolExecutor(1) as pool:
            reading = pool.submit(list, model.generate(noise(2048), max_tokens=1))
            times = [plain[-1]]
            while not reading.done():
                next(reply)
                times.append(time.perf_counter())
        del reply
        longest.append(max(later - earlier for earlier, later in pairwise(times)) / usual_s)
        prompt_times.append(times[-1] - times[0])
    return {"longest_in_token_times": longest, "prompt_s": statistics.median(prompt_times)}


def time_to_end(name: str, rounds: int) -> dict[str, float]:
    """With 8 replies running and 8 queued, while prompts are read and while they decode."""
    slowest = {"cancel_ms": 0.0, "close_ms": 0.0}
    for way in slowest:
        for prompt_tokens in [500, 2] * rounds:
            runner, monitor = load_runner(Settings(name, **ROOM), Monitor()), Monitor()
            with ThreadPoolExecutor(2 * USERS) as pool:
                replies = [
                    pool.submit(list, runner.generate(noise(prompt_tokens), Sampling(), monitor))
                    for _ in range(2 * USERS)
                ]
                time.sleep(1 + random.random())
                started = time.perf_counter()
                monitor.cancel() if way == "cancel_ms" else runner.close()
                wait(replies)
                while runner.running:
                    time.sleep(0.001)
                slowest[way] = max(slowest[way], 1e3 * (time.perf_counter() - started))
            runner.close()
    return slowest


def windowed_growth(source: Path) -> dict[str, float]:
    """The 135M model's weights, given a window of 512 and decoded to eight times that."""
    with tempfile.TemporaryDirectory() as folder:
        for file in source.iterdir():
            if file.name not in ("config.json", "generation_config.json"):
                Path(folder, file.name).symlink_to(file.resolve())
        config = json.loads((source / "config.json").read_text()) | {
            "model_type": "mistral",
            "architectures": ["MistralForCausalLM"],
            "sliding_window": 512,
            "max_position_embeddings": 131072,
        }
        Path(folder, "config.json").write_text(json.dumps(config))
        with numadeck.load(folder, device="cpu", quant="q4_0", context=131072) as model:
            reply = model.generate("1, 2, 3, 4, 5, 6,", max_tokens=4096, temperature=0)
            sizes = [psutil.Process().memory_info().rss for _ in reply]
    return {"tokens": len(sizes), "growth_mb_from_token_1024": (sizes[-1] - sizes[1023]) / 1e6}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.sharing", description=__doc__)
    parser.add_argument("model", nargs="?", default=MODELS["1.7b"])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    name, rounds = arguments.model, arguments.rounds
    results = {"window": windowed_growth(Converter.source_folder("135m"))}
    with numadeck.load(name, **ROOM) as model:
        for measure in (decode_together, few_reader_threads, wait_behind_a_prompt):
            results[measure.__name__] = measure(model, rounds)
    print(json.dumps(results | {"time_to_end": time_to_end(name, rounds)}, indent=2))


main()
