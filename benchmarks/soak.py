"""Whether long use makes the window or its engine grow, or slow down. Prints JSON.

Memory is Linux's count of anonymous and shared pages, resident or swapped. A leak adds to it, and
unlike resident memory it does not fall when the kernel reclaims a file's pages or swaps.

Run it on a desktop, or under `xvfb-run -s "-screen 0 1920x1080x24"`.
"""

import argparse
import itertools
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil
from conversations import conversation_of
from msgspec.structs import replace
from PySide6.QtCore import QEventLoop, QTimer
from PySide6.QtWidgets import QApplication
from window import PROMPT, finish_work

from numadeck.protocol.bench_report import Workload
from numadeck.protocol.commands import AskTogether, Bench
from numadeck.protocol.events import Benched, Event, Replied, Voices
from numadeck.protocol.results import ReplyStats
from numadeck.records.history import History
from numadeck.settings import DEFAULT_MODEL, Settings
from numadeck.settings.parser import parse_settings
from numadeck.settings.sampling import Sampling
from numadeck_gui.link.worker import Worker
from numadeck_gui.model.prompts import PROMPTS
from numadeck_gui.shell.window import Window, open_window

BOUND_MB = 30
REPLY_TOKENS, REPLIES_IN_A_CHAT, SOAK_CONTEXT, USERS = 192, 3, 1024, 8
SCALING_CONTEXT, PROMPT_WORDS, CHAT_TURNS, RUNS = 4096, 300, 15, 200
NOISE = 1.25  # How far a measured ratio may exceed that of the work.

Figures = dict[str, float]


class Operator:
    """Works the real window's controls."""

    def __init__(self, window: Window, other_model: str) -> None:
        self.window, self.session = window, window.session
        self._models = other_model, self.session.state.settings.model
        self.tokens = 0
        self._stats: ReplyStats | None = None
        self._tabs = itertools.cycle(range(window.tabs.count()))
        self.session.requests.worker.delivered.connect(self._overhear)

    def load(self) -> None:
        self.window.toolbar.load.click()
        finish_work(self.window)

    def unload(self) -> None:
        self.window.toolbar.unload.click()
        finish_work(self.window)

    def cycle(self) -> None:
        self.window.tabs.setCurrentIndex(next(self._tabs))
        for model in self._models:  # The second replaces the first.
            self.session.edit(model=model)
            finish_work(self.window)
            self.load()
            assert self.session.state.model_settings == self.session.state.settings
        self.unload()

    def ask(self, text: str, max_tokens: int) -> ReplyStats:
        self.session.preferences.sampling = Sampling(max_tokens, temperature=0.8)
        self.window.tabs.setCurrentIndex(0)
        self.window.tasks.chat.ask(text)
        finish_work(self.window)
        QApplication.processEvents()  # The window hears of a reply first.
        stats, self._stats = self._stats, None
        assert stats is not None
        self.tokens += stats.generated_tokens
        return stats

    def chat(self) -> None:
        self.window.tasks.chat.dialogue.start()
        for _ in range(REPLIES_IN_A_CHAT):
            self.ask(PROMPT, REPLY_TOKENS)

    def crowd(self) -> None:
        """Eight users, whose replies together overflow the cache and are set back."""
        ended: dict[int, ReplyStats] = {}
        self.session.send(
            AskTogether(PROMPTS[:USERS], REPLY_TOKENS),
            lambda _: None,
            title="Serving",
            on_event=lambda event: ended.update(event.ended if isinstance(event, Voices) else {}),
        )
        finish_work(self.window)
        assert len(ended) == USERS
        self.tokens += sum(stats.generated_tokens for stats in ended.values())

    def bench(self, workload: Workload) -> Benched:
        results: list[Benched] = []
        self.session.send(Bench(workload), results.append, title="Measuring")
        finish_work(self.window)
        return results[0]

    def open_history(self) -> None:
        tabs, workbench = self.window.tabs, self.window.workbench
        tabs.setCurrentIndex(0)
        tabs.setCurrentWidget(workbench.pages["History"])
        while workbench.disk.pending:
            QApplication.processEvents(QEventLoop.ProcessEventsFlag.WaitForMoreEvents)
        self.window.repaint()

    def megabytes(self) -> Figures:
        """The engine's figure includes its helper processes."""
        loop = QEventLoop()
        QTimer.singleShot(1200, loop.quit)  # Lets the charts catch up, and helpers end.
        loop.exec()
        own = psutil.Process()
        engine = sum(anonymous_bytes(child.pid) for child in own.children(recursive=True))
        return {"window": anonymous_bytes(own.pid) / 1e6, "engine": engine / 1e6}

    def _overhear(self, _: Worker, events: list[Event]) -> None:
        if isinstance(events[-1], Replied):
            self._stats = events[-1].stats


def anonymous_bytes(pid: int) -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    counted = ("RssAnon:", "RssShmem:", "VmSwap:")
    return sum(1024 * int(line.split()[1]) for line in lines if line.startswith(counted))


def growth(before: Figures, after: Figures) -> Figures:
    return {name: round(after[name] - before[name], 1) for name in before}


def soak(operator: Operator, cycles: int, minutes: float) -> dict[str, object]:
    tabs = operator.window.tabs.count()
    for _ in range(tabs):
        operator.cycle()
    operator.load()
    operator.chat()
    operator.crowd()
    operator.unload()
    start = operator.megabytes()
    for _ in range(cycles):
        operator.cycle()
    after_cycles = operator.megabytes()

    operator.load()
    operator.bench(Workload(prefill=SOAK_CONTEXT, decode=0, repeats=1, warm_up=False))
    loaded, operator.tokens = operator.megabytes(), 0
    deadline = time.monotonic() + 60 * minutes
    while time.monotonic() < deadline:
        operator.chat()
        operator.crowd()
    after_generation = operator.megabytes()
    operator.unload()
    grown = {
        "cycles": growth(start, after_cycles),
        "generation": growth(loaded, after_generation),
        "both": growth(start, operator.megabytes()),
    }
    return {
        "warm_up": f"one cycle for each of the {tabs} tabs, then one chat and one crowd; "
        "the KV cache is filled once before generation",
        "counted": "anonymous and shared memory, resident or swapped",
        "cycles": cycles,
        "minutes": minutes,
        "generated_tokens": operator.tokens,
        "start_mb": start,
        "growth_mb": grown,
        "target_met": all(size <= BOUND_MB for each in grown.values() for size in each.values()),
    }


def tenfold(measure: Callable[[int], Figures], size: int) -> tuple[Figures, dict[str, object]]:
    """How each figure changes with ten times the size, and a report of both measurements."""
    small, large = measure(size), measure(10 * size)
    ratios = {name: large[name] / small[name] for name in small}
    return ratios, {"small": small, "large": large, "ratios": ratios}


def scale_prompt(operator: Operator) -> dict[str, object]:
    """The work required is the bare forward pass, whose attention grows with the square."""

    def measure(words: int) -> Figures:
        seconds = []
        for first in ("Count", "Read", "List"):  # Nothing of the last prompt is reused.
            operator.window.tasks.chat.dialogue.start()
            started = time.perf_counter()
            stats = operator.ask(first + " one two three four five" * (words // 5), 1)
            seconds.append(time.perf_counter() - started)
        tokens = stats.prompt_tokens - stats.cached_tokens
        workload = Workload(tokens, decode=0, depth=stats.cached_tokens, warm_up=False)
        rate = operator.bench(workload).report.prefill_tps
        assert rate
        return {"tokens": tokens, "reply_s": statistics.median(seconds), "bare_s": tokens / rate}

    ratios, report = tenfold(measure, PROMPT_WORDS)
    return {**report, "target_met": ratios["reply_s"] <= NOISE * ratios["bare_s"]}


def scale_chat(operator: Operator) -> dict[str, object]:
    """A new message must send the history along, but must not make the model read it again."""
    chat = operator.window.tasks.chat

    def measure(turns: int) -> Figures:
        chat.dialogue.start()
        said = ((f"Say {number}", f"{number}.") for number in range(turns))
        chat.dialogue.conversation.turns += conversation_of(said).turns
        operator.ask("Say more", 1)
        cpu = time.process_time()
        replies = [operator.ask("Say more", 1) for _ in range(9)]
        return {
            "history_tokens": replies[0].cached_tokens,
            "tokens_read": statistics.median(r.prompt_tokens - r.cached_tokens for r in replies),
            "first_token_s": statistics.median(reply.first_token_s for reply in replies),
            "window_cpu_s": (time.process_time() - cpu) / len(replies),
        }

    ratios, report = tenfold(measure, CHAT_TURNS)
    is_linear = max(ratios["first_token_s"], ratios["window_cpu_s"]) <= ratios["history_tokens"]
    return {**report, "target_met": is_linear and ratios["tokens_read"] <= NOISE}


def scale_runs(operator: Operator) -> dict[str, object]:
    """Saving a run and opening the History tab are constant work; reading every run is linear."""
    history, numbers = History(), itertools.count()
    [template] = history.runs(kind="generate", limit=1)
    history.path.unlink()

    def save() -> None:
        history.save(replace(template, id=f"{(at := next(numbers)):08x}", time_s=at))

    def cpu_seconds(action: Callable[[], object]) -> float:
        samples = []
        for _ in range(40):
            started = time.process_time()
            action()
            samples.append(time.process_time() - started)
        return min(samples)  # At a millisecond, anything above the least is noise.

    def measure(runs: int) -> Figures:
        for _ in range(runs - len(history.runs())):
            save()
        return {
            "runs": runs,
            "read_all_s": cpu_seconds(history.runs),
            "open_tab_s": cpu_seconds(operator.open_history),
            "save_s": cpu_seconds(save),
        }

    ratios, report = tenfold(measure, RUNS)
    is_constant = max(ratios["save_s"], ratios["open_tab_s"]) <= NOISE
    return {**report, "target_met": is_constant and ratios["read_all_s"] <= NOISE * ratios["runs"]}


def measure(settings: Settings, options: argparse.Namespace) -> dict[str, object]:
    application = QApplication([])
    window = open_window(settings)
    report: dict[str, object] = {"model": settings.model, "platform": application.platformName()}
    try:
        window.resize(1366, 768)
        finish_work(window)
        operator = Operator(window, options.other_model)
        if options.only != "scaling":
            report["memory"] = soak(operator, options.cycles, options.minutes)
        if options.only != "memory":
            window.session.edit(context=SCALING_CONTEXT)
            operator.load()
            report["prompt"] = scale_prompt(operator)
            report["chat_history"] = scale_chat(operator)
            report["run_history"] = scale_runs(operator)
    finally:
        window.close()
        window.session.requests.join()
    return report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--other-model", default="random:small", help="to swap with")
    parser.add_argument("--quant", default="q8_0")
    parser.add_argument("--threads", default="auto")
    parser.add_argument("--cycles", type=int, default=50, help="of a load, a swap and an unload")
    parser.add_argument("--minutes", type=float, default=20, help="of generation")
    parser.add_argument("--only", choices=("memory", "scaling"))
    options = parser.parse_args()
    given = {name: getattr(options, name) for name in ("model", "quant", "threads")}
    settings = parse_settings({**given, "context": SOAK_CONTEXT})
    with tempfile.TemporaryDirectory() as home:
        os.environ["NUMADECK_HOME"] = home
        print(json.dumps(measure(settings, options), indent=2))


if __name__ == "__main__":
    main()
