"""What a chat template does with tools, and plain text in place of what it does not do."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from numadeck.errors import PromptError
from numadeck.settings.chat import Json
from numadeck.text.messages import REASONING_KEYS
from numadeck.text.replies.call_formats import CallFormat

Render = Callable[[list[Json], list[Json] | None], str]

_PROBED_TOOL = {
    "type": "function",
    "function": {
        "name": "probed_tool",
        "description": "",
        "parameters": {"type": "object", "properties": {}, "required": []},
    },
}


@dataclass(frozen=True)
class ToolSupport:
    lists_tools: bool = False
    writes_calls: bool = False
    writes_results: bool = False
    has_system: bool = True

    @classmethod
    def probe(cls, render: Render, can_read: Callable[[str], bool]) -> "ToolSupport":
        """`can_read` says whether a call as it is written is in a known format. It gets no
        text if the template writes none.
        """

        def rendered(*messages: Json) -> str:
            try:
                return render(list(messages), [_PROBED_TOOL])
            except PromptError:
                return ""

        user, id = {"role": "user", "content": "Hi"}, "123456789"
        function = {"name": "probed_tool", "arguments": {"key": "probed_call"}}
        call = {"id": id, "type": "function", "function": function}
        called = {"role": "assistant", "content": "", "tool_calls": [call]}
        result = {
            "role": "tool",
            "content": "probed_result",
            "tool_call_id": id,
            "name": "probed_tool",
        }
        system = {"role": "system", "content": "probed_system"}
        has_system = "probed_system" in rendered(system, user)
        whole = rendered(user, called, result)
        writes_calls = "probed_call" in whole
        if not can_read(whole.partition("probed_call")[0] if writes_calls else ""):
            return cls(has_system=has_system)
        return cls(
            "probed_tool" in rendered(user), writes_calls, "probed_result" in whole, has_system
        )

    def adapt(self, messages: list[Json], tools: Sequence[Json], calls: CallFormat) -> list[Json]:
        adapted: list[Json] = []
        for message in messages:
            if calls.name == "Mistral":
                message = _with_short_ids(message)
            if message.get("tool_calls") and not self.writes_calls:
                message = _with_written_calls(message, calls)
            elif message.get("tool_calls") and calls.between is None:
                adapted += _one_call_each(message)
                continue
            if message["role"] == "tool" and not self.writes_results:
                text = f"<tool_response>\n{message['content']}\n</tool_response>"
                if adapted and adapted[-1]["role"] == "user":  # Roles may have to alternate.
                    text = f"{adapted.pop()['content']}\n{text}"
                message = {"role": "user", "content": text}
            adapted.append(message)
        if not tools or self.lists_tools:
            return adapted
        first, text = adapted[0], _instructions(tools, calls)
        if first["role"] == "system":
            return [first | {"content": f"{first['content']}\n\n{text}"}, *adapted[1:]]
        if self.has_system:
            return [{"role": "system", "content": text}, *adapted]
        return [first | {"content": f"{text}\n\n{first['content']}"}, *adapted[1:]]


def as_listed(tool: Json) -> Json:
    """Templates take for granted what clients may leave out."""
    function = {key: value for key, value in tool["function"].items() if key != "strict" and value}
    parameters = {"type": "object", "properties": {}} | function.get("parameters", {})
    listed = {"name": function["name"], "description": ""} | function | {"parameters": parameters}
    return {"type": "function", "function": listed}


def _instructions(tools: Sequence[Json], calls: CallFormat) -> str:
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = calls.write([("function_name", {"argument_name": "value"})])
    return (
        f"You can call these functions:\n{listed}\n\nTo call one, write:\n{example}\n\n"
        "Its result comes in the next message. If no function is needed, just answer."
    )


def _with_written_calls(message: Json, calls: CallFormat) -> Json:
    functions = (each["function"] for each in message["tool_calls"])
    written = calls.write([(each["name"], each["arguments"]) for each in functions])
    content = "\n".join(filter(None, (message["content"], written)))
    return {key: value for key, value in message.items() if key != "tool_calls"} | {
        "content": content
    }


def _one_call_each(message: Json) -> list[Json]:
    """Such a template has one place for words before a call, and refuses to be given two texts."""
    words = "\n\n".join(filter(None, (message.get("reasoning_content"), message["content"])))
    first, *rest = (
        {"role": "assistant", "content": "", "tool_calls": [each]} for each in message["tool_calls"]
    )
    return [first | dict.fromkeys(REASONING_KEYS, words) if words else first, *rest]


def _with_short_ids(message: Json) -> Json:
    """Mistral's templates refuse any id but nine letters and digits."""

    def short(id: Any) -> str:
        is_fit = isinstance(id, str) and len(id) == 9 and id.isalnum()
        return id if is_fit else hashlib.sha256(ascii(id).encode()).hexdigest()[:9]

    if calls := message.get("tool_calls"):
        return message | {"tool_calls": [each | {"id": short(each["id"])} for each in calls]}
    if message["role"] == "tool":
        return message | {"tool_call_id": short(message.get("tool_call_id"))}
    return message
