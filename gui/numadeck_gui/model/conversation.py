"""The chat, as plain data. It outlives models and engines."""

from dataclasses import dataclass

from numadeck.protocol.commands import ChatMessage
from numadeck.protocol.results import ReplyStats
from numadeck_gui.formatting import duration, rate


@dataclass(eq=False)
class Turn:
    prompt: str
    reply: str = ""
    footnote: str = ""  # Set when the reply has ended, however it ended.


def as_messages(system_prompt: str, turns: list[Turn]) -> tuple[ChatMessage, ...]:
    """The turns for a chat template. Earlier prompts that got no reply are left out."""
    messages = [ChatMessage("system", system_prompt)] if system_prompt.strip() else []
    for turn in turns[:-1]:
        if turn.reply:
            messages += [ChatMessage("user", turn.prompt), ChatMessage("assistant", turn.reply)]
    return (*messages, ChatMessage("user", turns[-1].prompt))


def describe_reply(stats: ReplyStats, model: str) -> str:
    cached = f" ({stats.cached_tokens:,} cached)" if stats.cached_tokens else ""
    parts = [
        rate(stats.decode_tps),
        f"{stats.generated_tokens:,} tokens",
        f"first after {duration(stats.first_token_s)}",
        f"prompt {stats.prompt_tokens:,}{cached}",
    ]
    if stats.drafted_tokens:
        parts.append(f"{stats.accepted_tokens:,} of {stats.drafted_tokens:,} drafts accepted")
    if stats.finish_reason == "length":
        parts.append("reached the length limit")
    return "  ·  ".join(part for part in (*parts, model) if part)
