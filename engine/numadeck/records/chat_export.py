"""A conversation as a file to keep or pass on."""

import re
from collections.abc import Iterator

import msgspec

from numadeck.records.conversation import Conversation

VERSION = 1


def as_json(conversation: Conversation) -> bytes:
    """Every version of every turn. `shown` has the ids of those on show, in order."""
    shown = [turn.id for turn in conversation.path()]
    content = {"format": "numadeck chat", "version": VERSION, "shown": shown}
    return msgspec.json.format(msgspec.json.encode(content | msgspec.to_builtins(conversation)))


def as_markdown(conversation: Conversation) -> bytes:
    """The versions that are on show."""
    return ("\n\n".join(filter(None, _sections(conversation))) + "\n").encode()


def _sections(conversation: Conversation) -> Iterator[str]:
    yield f"# {_escaped(conversation.title)}"
    if conversation.system_prompt.strip():
        yield from ("## System prompt", _escaped(conversation.system_prompt))
    for turn in conversation.path():
        yield "## You"
        for file in turn.attachments:
            fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", file.text))])
            yield from (f"{_escaped(file.name)}:", f"{fence}\n{file.text}\n{fence}")
        reply = turn.reply
        yield from (_escaped(turn.prompt), f"## {_escaped(f'{reply.model} · {reply.formats}')}")
        yield "\n".join(f"> {line}" for line in reply.reasoning.splitlines())
        # A reply that was cut inside a block of code would swallow the rest of the file.
        is_cut = len(re.findall(r"(?m)^ {0,3}```", reply.text)) % 2
        yield reply.text + "\n```" * is_cut


def _escaped(text: str) -> str:
    """What the user typed is text, and must not turn into markup."""
    text = re.sub(r"([\\`*_<\[|~&#])", r"\\\1", text)
    return re.sub(r"(?m)^(\s*)([>=-])", r"\1\\\2", text).replace("\n", "  \n")
