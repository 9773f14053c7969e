"""Messages as clients write them, made into what chat templates read."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from numadeck.errors import PromptError
from numadeck.settings.chat import ToolCall

# A "role" and a "content". An assistant's may have "reasoning_content" and "tool_calls", and a
# tool's has the "tool_call_id" that it answers.
Message = Mapping[str, Any]

_MEDIA = {"image": "an image", "video": "a video", "audio": "sound"}
# Clients and templates have not agreed on one name.
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


def refuse_media(message: Message, subject: str) -> None:
    """Multimodal checkpoints load, so people will try."""
    content = message.get("content")
    parts = (
        [part for part in content if isinstance(part, Mapping)] if isinstance(content, list) else []
    )
    kinds = [str(part.get("type")) for part in parts] + [key for key in message if message[key]]
    for mark, medium in _MEDIA.items():
        if any(mark in str(kind) for kind in kinds):
            raise PromptError(
                f"{subject} holds {medium}, but numadeck runs only the text side of a model.",
                "Leave it out, or describe it in words.",
            )


def for_template(messages: Sequence[Message]) -> list[dict[str, Any]]:
    if not messages:
        raise PromptError("The conversation is empty.", "Give at least one message.")
    names: dict[str, str] = {}  # Of the calls so far, by id.
    return [_plain(message, number, names) for number, message in enumerate(messages, 1)]


def _plain(given: Message, number: int, names: dict[str, str]) -> dict[str, Any]:
    def malformed(remedy: str) -> PromptError:
        return PromptError(f"Message {number} is malformed.", remedy)

    if isinstance(given, Mapping):
        refuse_media(given, f"Message {number}")
    message = dict(given) if isinstance(given, Mapping) else {}
    calls, content = message.pop("tool_calls", None), message.get("content")
    reasoning = next(filter(None, map(message.get, REASONING_KEYS)), None)
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "\n".join(part["text"] for part in content)
    message["content"] = "" if content is None and (calls or reasoning) else content
    if not all(isinstance(message.get(key), str) for key in ("role", "content")):
        raise malformed('Give each a "role" and a "content" as text.')
    if isinstance(reasoning, str):
        message |= dict.fromkeys(REASONING_KEYS, reasoning)
    if calls:
        try:
            message["tool_calls"] = [
                _call(each, f"call_{number}_{at}") for at, each in enumerate(calls)
            ]
        except (TypeError, LookupError, AttributeError, ValueError):
            raise malformed(
                "Give each tool call a function's name, and its arguments as a JSON object."
            ) from None
        names |= {each["id"]: each["function"]["name"] for each in message["tool_calls"]}
    if message["role"] == "tool" and names:
        # Ollama's clients give no ids, and answer the calls in their order.
        id = message["tool_call_id"] = str(message.get("tool_call_id") or next(iter(names)))
        if name := names.pop(id, None):
            message.setdefault("name", name)
    return message


def _is_text_part(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and type(part.get("text")) is str


def _call(given: Any, spare_id: str) -> dict[str, Any]:
    call = msgspec.structs.asdict(given) if isinstance(given, ToolCall) else given
    function = call.get("function", call)
    name, arguments = function["name"], function.get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(RecursionError):
            arguments = json.loads(arguments)
    if not isinstance(name, str) or not isinstance(arguments, Mapping):
        raise TypeError
    function = {"name": name, "arguments": dict(arguments)}
    return {"id": str(call.get("id") or spare_id), "type": "function", "function": function}
