"""The text that calibration reads."""

from contextlib import suppress
from pathlib import Path

import msgspec
import numpy as np

from numadeck.arrays import TokenIds
from numadeck.bundled import resource
from numadeck.errors import NumadeckError, PromptError, SettingsError
from numadeck.loading.sections import WINDOW, cut_windows
from numadeck.monitor import Monitor, WarningCollector
from numadeck.text.model_text import ModelText
from numadeck.text_files import read_text_file

MOST_TOKENS = 16_384
_ENOUGH_TOKENS = 2_000


def read_sample(path: str | None, monitor: Monitor) -> tuple[str, list[list[str]]]:
    """Plain text, and conversations as their turns."""
    if path is None:
        chats = msgspec.json.decode(resource("texts", "calibration-chats.json").read_bytes())
        return resource("texts", "calibration.txt").read_text(encoding="utf-8"), chats
    try:
        text, guessed = read_text_file(Path(path))
    except NumadeckError as error:
        raise SettingsError(error.cause, error.remedy, setting="calibration_text") from None
    if guessed:
        monitor.warn(f"{path} is read as {guessed}, which is a guess. UTF-8 needs none.")
    return text, []


def sample_windows(
    sample: tuple[str, list[list[str]]], text: ModelText, context: int, monitor: Monitor
) -> list[TokenIds]:
    """Each window starts as a prompt does: the huge values of a first token must be seen."""
    (prose, chats), roles = sample, ("user", "assistant")
    windows = cut_windows(text.require_tokenizer(), prose, MOST_TOKENS, context)
    with suppress(PromptError):  # Without a working template, chats are not this model's use.
        for turns in chats:
            messages = [{"role": roles[at % 2], "content": each} for at, each in enumerate(turns)]
            tokens = text.encode_chat(messages, reply=False, monitor=WarningCollector())
            windows.append(np.array(tokens[: min(WINDOW, context)], np.int32))
    if (count := sum(map(len, windows))) < _ENOUGH_TOKENS:
        monitor.warn(f"The calibration text has only {count:,} tokens; 5,000 or more do better.")
    return windows


def spread(windows: list[TokenIds], count: int, tokens: int) -> list[TokenIds]:
    """The starts of a few windows from all over the text."""
    places = np.unique(np.linspace(0, len(windows) - 1, count).round().astype(int))
    return [windows[at][:tokens] for at in places]
