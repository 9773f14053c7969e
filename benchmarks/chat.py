"""The chat under a heavy day's load: its longest stalls, and what streaming costs. Prints JSON.

Run it on a desktop, or under `xvfb-run -s "-screen 0 1920x1080x24"`.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

from conversations import conversation_of
from msgspec.structs import replace
from PySide6.QtCore import QEventLoop, Qt, QTimer
from PySide6.QtTest import QTest
from PySide6.QtWidgets import QApplication
from window import PROMPT, finish_work, longest_stall_ms

from numadeck.protocol.client import EngineClient
from numadeck.protocol.commands import Chat, Command, Load
from numadeck.protocol.events import Replied
from numadeck.records.chat_store import ChatStore
from numadeck.settings import DEFAULT_MODEL, Settings
from numadeck.settings.sampling import Sampling
from numadeck_gui.model.conversation import name_and_formats
from numadeck_gui.shell.window import Window, open_window

CONVERSATIONS, TURNS, REPLY_TOKENS, PASTE_BYTES = 2000, 500, 30_000, 1 << 20
PARAGRAPH = "A **cache** keeps what was *just used* near the core, as `L1` does. " * 5 + "\n\n"
CODE_LINE = "    total = sum(row[at] * 2.5 for row in rows if row)  # Rows lie together.\n"
SECTION = (
    f"## Caches\n\n{PARAGRAPH}1. Read in order\n2. Keep it small\n\n"
    f"```python\ndef total(rows):\n{CODE_LINE * 6}```\n\n"
    "| Level | Size |\n|---|--:|\n| L1 | 32 KiB |\n| L2 | 512 KiB |\n\n"
)
# What a long reply begins with, and what it then repeats.
LONG_REPLIES = {
    "mixed": ("", SECTION),
    "one block of code": ("```python\n", CODE_LINE),
    "one paragraph": ("", PARAGRAPH.strip() + " "),
}
STORY = {"role": "user", "content": PROMPT}, {"role": "assistant", "content": "Once"}


def pause(seconds: float) -> None:
    QTimer.singleShot(round(seconds * 1000), (loop := QEventLoop()).quit)
    loop.exec()


def rest(window: Window) -> None:
    chat = window.tasks.chat
    while True:
        pause(0.3)
        busy = chat.transcript.is_drawing, chat.archive.disk.pending, chat.tray.is_counting
        if not (any(busy) or chat.meter.is_counting):
            return


def long_reply(start: str, repeated: str) -> str:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(DEFAULT_MODEL, "tokenizer.json"))
    return start + repeated * -(-REPLY_TOKENS * 8 // len(tokenizer.encode(repeated * 8).ids))


def continue_only_a_story(window: Window) -> None:
    """The model's context holds no such conversation, so it is asked for less than is on show."""
    send = window.session.send

    def shortened(command: Command, *more: Any, **named: Any) -> int:
        is_chat = isinstance(command, Chat)
        return send(replace(command, messages=STORY) if is_chat else command, *more, **named)

    window.session.send = shortened  # type: ignore[method-assign]


def typing(window: Window, box: Any, action: Callable[[], object]) -> Callable[[], None]:
    def run() -> None:
        keys = QTimer(interval=80)
        keys.timeout.connect(lambda: QTest.keyClick(box, Qt.Key.Key_A))
        keys.start()
        action()
        finish_work(window)
        keys.stop()

    return run


def stream(window: Window) -> float:
    chat = window.tasks.chat
    chat.dialogue.resume(chat.turns[-1])
    finish_work(window)
    assert window.session.state.decode_tps
    return window.session.state.decode_tps


def measure_reply(window: Window, client: EngineClient, text: str, rounds: int) -> dict[str, float]:
    chat, state = window.tasks.chat, window.session.state
    said = [(f"Question {at}", SECTION) for at in range(TURNS - 1)]
    conversation = conversation_of([*said, (PROMPT, text)], "Long")
    assert state.model
    last = conversation.turns[-1].reply
    (last.model, last.formats), last.ending = name_and_formats(state.model), "stopped"
    conversation.time_s = time.time()
    ChatStore().save(conversation, [], {})
    opening = longest_stall_ms(window, lambda: (chat.dialogue.open(conversation.id), rest(window)))
    streaming = longest_stall_ms(window, typing(window, chat.composer, lambda: stream(window)))
    chat.composer.clear()
    bare = Chat(
        STORY,
        window.session.preferences.sampling,
        replace(chat.dialogue.options, continue_final_message=True),
    )
    ratios = []
    for _ in range(rounds):
        rest(window)
        reply = client.call(bare)
        assert isinstance(reply, Replied)
        ratios.append(stream(window) / reply.stats.decode_tps)
    return {
        "opening_stall_ms": opening,
        "streaming_and_typing_stall_ms": streaming,
        "decode_cost": 1 - statistics.median(ratios),
    }


def measure(tokens: int, rounds: int) -> dict[str, object]:
    for at in range(CONVERSATIONS):
        ChatStore().save(conversation_of([(f"Question {at}", SECTION)] * 4, f"Chat {at}"), [], {})
    application, settings = QApplication([]), Settings(DEFAULT_MODEL, quant="q8_0")
    window = open_window(settings)
    chat = window.tasks.chat
    try:
        window.resize(1366, 768)
        window.session.preferences.sampling = Sampling(
            tokens, temperature=0, repetition_penalty=1.1
        )
        chat.chats.setChecked(True)
        finish_work(window)
        window.session.load()
        finish_work(window)
        continue_only_a_story(window)
        with EngineClient() as client:
            client.call(Load(settings))
            replies = {
                name: measure_reply(window, client, long_reply(*texts), rounds)
                for name, texts in LONG_REPLIES.items()
            }
        application.clipboard().setText((PARAGRAPH * 4000)[:PASTE_BYTES])
        paste = typing(window, chat.composer, lambda: (chat.composer.paste(), pause(3)))
        search = typing(window, chat.shelf.search, lambda: pause(3))
        others = {
            "paste": longest_stall_ms(window, paste),
            "search": longest_stall_ms(window, search),
        }
    finally:
        window.close()
        window.session.requests.worker.wait()
    stalls = [
        *others.values(),
        *(each["streaming_and_typing_stall_ms"] for each in replies.values()),
    ]
    return {
        "platform": application.platformName(),
        "replies": replies,
        "typing_stall_ms": others,
        "targets_met": {
            "stall_under_100_ms": max(stalls) < 100,
            "decode_cost_under_10_percent": all(r["decode_cost"] < 0.1 for r in replies.values()),
        },
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=384)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        os.environ["NUMADECK_HOME"] = home
        print(json.dumps(measure(options.tokens, options.rounds), indent=2))


if __name__ == "__main__":
    main()
