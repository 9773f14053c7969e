"""What the window costs: time to appear, the longest stall, and decode speed. Prints JSON.

Run it on a desktop, or under `xvfb-run -s "-screen 0 1920x1080x24"`.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import pairwise

from PySide6.QtCore import QEventLoop, Qt, QTimer
from PySide6.QtWidgets import QApplication

from numadeck.protocol.client import EngineClient
from numadeck.protocol.commands import Chat, Load
from numadeck.protocol.events import Replied
from numadeck.settings import DEFAULT_MODEL, Settings
from numadeck.settings.parser import parse_settings
from numadeck.settings.sampling import Sampling
from numadeck_gui.shell.window import Window, open_window

PROMPT = "Write a long story about a lighthouse keeper and the storm of the century."
# The real command, with a timer that reports when the window is on screen and then closes it.
FIRST_PAINT = """
import sys
from PySide6.QtCore import QTimer
from PySide6.QtWidgets import QApplication
from numadeck.cli.main import main

def look():
    for window in application.topLevelWidgets():
        if window.isVisible() and window.windowHandle().isExposed():
            timer.stop()
            window.repaint()
            window.close()
            print("painted", flush=True)

application = QApplication([])
timer = QTimer(interval=5, timeout=look)
timer.start()
sys.argv = ["numadeck"]
main()
"""


def seconds_to_appear() -> float:
    started = time.perf_counter()
    with subprocess.Popen([sys.executable, "-c", FIRST_PAINT], stdout=subprocess.PIPE) as child:
        assert child.stdout is not None
        if child.stdout.readline() != b"painted\n":
            raise SystemExit("The window did not open.")
        return time.perf_counter() - started


def finish_work(window: Window) -> None:
    """Run the event loop, without polling, until the engine has nothing left to do."""
    session, loop = window.session, QEventLoop()
    signals = session.changed, session.requests.work_changed
    for signal in signals:
        signal.connect(loop.quit)
    while session.requests.work or session.state.is_planning:
        loop.exec()
    for signal in signals:
        signal.disconnect(loop.quit)
    if errors := [entry.text for entry in session.state.log if entry.tone == "bad"]:
        raise SystemExit("\n".join(errors))


def reply_in(window: Window) -> float:
    window.tasks.chat.dialogue.start()
    window.tasks.chat.ask(PROMPT)
    finish_work(window)
    assert window.session.state.decode_tps
    return window.session.state.decode_tps


def longest_stall_ms(window: Window, action: Callable[[], object]) -> float:
    ticks = [time.perf_counter()]
    timer = QTimer(interval=2, timerType=Qt.TimerType.PreciseTimer)
    timer.timeout.connect(lambda: ticks.append(time.perf_counter()))
    timer.start()
    action()
    finish_work(window)
    QApplication.processEvents()
    timer.stop()
    return 1000 * max(later - earlier for earlier, later in pairwise(ticks))


def decode_cost(window: Window, settings: Settings, rounds: int) -> dict[str, float]:
    """The same reply in turns from the window's engine, and from one that has no window."""
    chat = Chat(({"role": "user", "content": PROMPT},), window.session.preferences.sampling)
    with_window, without, cpu_shares = [], [], []
    with EngineClient() as client:
        client.call(Load(settings))
        client.call(chat)
        for _ in range(rounds):
            # No event loop runs during this call, so the window takes no part in it.
            reply = client.call(chat)
            assert isinstance(reply, Replied)
            without.append(reply.stats.decode_tps)
            cpu, wall = time.process_time(), time.perf_counter()
            with_window.append(reply_in(window))
            cpu_shares.append((time.process_time() - cpu) / (time.perf_counter() - wall))
    ratios = [ours / bare for ours, bare in zip(with_window, without, strict=True)]
    return {
        "decode_tps_with_window": statistics.median(with_window),
        "decode_tps_without_window": statistics.median(without),
        "decode_cost": 1 - statistics.median(ratios),
        "window_share_of_one_core": statistics.median(cpu_shares),
    }


def measure(settings: Settings, tokens: int, rounds: int) -> dict[str, object]:
    appear_s = statistics.median(seconds_to_appear() for _ in range(3))
    application = QApplication([])
    window = open_window(settings)
    try:
        window.resize(1366, 768)
        window.session.preferences.sampling = Sampling(tokens, temperature=0)
        finish_work(window)
        window.tabs.setCurrentWidget(window.placement)  # The busiest view during a load.
        load_stall = longest_stall_ms(window, window.toolbar.load.click)
        window.tabs.setCurrentWidget(window.tasks)
        run_stall = longest_stall_ms(window, lambda: reply_in(window))
        cost = decode_cost(window, settings, rounds)
        window.tabs.setCurrentWidget(window.placement)
        live_cost = decode_cost(window, settings, rounds)["decode_cost"]
    finally:
        window.close()
        window.session.requests.worker.wait()
    return {
        "model": settings.model,
        "quant": settings.quant,
        "platform": application.platformName(),
        "appear_s": appear_s,
        "longest_stall_ms": {"load": load_stall, "run": run_stall},
        **cost,
        "decode_cost_with_the_live_view": live_cost,
        "targets_met": {
            "appear_under_2_s": appear_s < 2,
            "stall_under_100_ms": max(load_stall, run_stall) < 100,
            "decode_cost_under_10_percent": max(cost["decode_cost"], live_cost) < 0.1,
        },
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--quant", default="q8_0")
    parser.add_argument("--tokens", type=int, default=384)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    settings = parse_settings({"model": options.model, "quant": options.quant})
    with tempfile.TemporaryDirectory() as home:
        os.environ["NUMADECK_HOME"] = home
        print(json.dumps(measure(settings, options.tokens, options.rounds), indent=2))


if __name__ == "__main__":
    main()
