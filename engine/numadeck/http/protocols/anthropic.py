"""Anthropic's Messages."""

import secrets
from collections.abc import Iterator
from typing import Annotated, ClassVar

import msgspec

from numadeck.http.bodies import Body, Count, as_body, text_of
from numadeck.http.call import Call
from numadeck.http.dialects import Json
from numadeck.http.protocols.asking import ChatBody
from numadeck.http.protocols.blocks import Block, BlockReply

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class _Message(msgspec.Struct):
    role: str
    content: str | list[Json]


class CountBody(Body, kw_only=True):
    ignored: ClassVar[frozenset[str]] = frozenset({"context_management", "speed"})
    messages: Annotated[list[_Message], msgspec.Meta(min_length=1)]
    system: str | list[Json] = ""
    tools: list[Json] = []
    tool_choice: Json = {}
    thinking: Json = {}
    output_config: Json = {}
    output_format: Json | None = None

    def as_chat(self, **sampling: object) -> ChatBody:
        system = text_of(self.system, "system")
        messages = [{"role": "system", "content": system}] if system else []
        for at, message in enumerate(self.messages):
            messages += _translated(message, f"messages[{at}].content")
        choice, thinking = self.tool_choice.get("type", "auto"), self.thinking.get("type")
        choice = "required" if choice == "any" else choice
        effort = self.output_config.get("effort") or ("medium" if thinking else None)
        values = {
            "messages": messages,
            "tools": [_tool(each) for each in self.tools],
            "tool_choice": {"function": self.tool_choice} if choice == "tool" else choice,
            "parallel_tool_calls": not self.tool_choice.get("disable_parallel_tool_use"),
            "reasoning_effort": "none" if thinking == "disabled" else effort,
            "response_format": self.output_config.get("format") or self.output_format,
            "continue_final_message": self.messages[-1].role == "assistant",
            "separate_reasoning": True,
        }
        return as_body(values | sampling, ChatBody)


class MessageBody(CountBody, kw_only=True):
    max_tokens: Count
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    stop_sequences: list[str] = []
    stream: bool = False


def _tool(given: Json) -> Json:
    kind = given.get("type") or "custom"
    function = {key: given.get(key) for key in ("name", "description", "strict")}
    function["parameters"] = given.get("input_schema")
    return {"type": "function" if kind == "custom" else kind, "function": function}


def _translated(message: _Message, place: str) -> Iterator[Json]:
    """The results of tools are messages of their own, and come first."""
    if isinstance(message.content, str):
        yield {"role": message.role, "content": message.content}
        return
    own: Json = {"role": message.role}
    texts = []
    for block in message.content:
        match block.get("type"):
            case "thinking":
                own["reasoning_content"] = block.get("thinking")
            case "tool_use":
                function = {"name": block.get("name"), "arguments": block.get("input")}
                own.setdefault("tool_calls", []).append(
                    {"id": block.get("id"), "function": function}
                )
            case "tool_result":
                text = text_of(block.get("content") or "", place)
                text = f"Error: {text}" if block.get("is_error") else text
                yield {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": text}
            case "redacted_thinking":  # Only the model that wrote it could read it.
                pass
            case _:
                texts.append(block)
    if texts or len(own) > 1:
        yield own | {"content": text_of(texts, place)}


def count_tokens(call: Call, body: CountBody) -> list[Json]:
    chat = body.as_chat()
    return [
        {"input_tokens": call.runner.opener.count(chat.messages, chat.options(), call.monitor)[0]}
    ]


def message(call: Call, body: MessageBody) -> Iterator[Json]:
    sampling = {
        name: getattr(body, name) for name in ("max_tokens", "temperature", "top_p", "top_k")
    }
    chat = body.as_chat(**sampling, stop=body.stop_sequences)
    return _objects(call, body, BlockReply(call, chat))


def _objects(call: Call, body: MessageBody, reply: BlockReply) -> Iterator[Json]:
    whole: Json = {
        "id": f"msg_{secrets.token_hex(12)}",
        "type": "message",
        "role": "assistant",
        "model": call.runner.name,
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": {"input_tokens": reply.prompt_tokens, "output_tokens": 0},
    }
    if body.stream:
        yield {"type": "message_start", "message": whole}
    for change, block in reply.changes():
        if body.stream:
            kind, key = _DELTAS[block.kind]
            name, fields = {
                "opened": ("start", {"content_block": _content(block)}),
                "grew": ("delta", {"delta": {"type": kind, key: block.added}}),
                "closed": ("stop", {}),
            }[change]
            yield {"type": f"content_block_{name}", "index": block.index, **fields}
    record, ending = call.record, _ending(call, body, reply)
    usage = {
        "input_tokens": record.prompt_tokens - record.cached_tokens,
        "cache_read_input_tokens": record.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": record.generated_tokens,
    }
    if body.stream:
        yield {"type": "message_delta", "delta": ending, "usage": usage}
        yield {"type": "message_stop"}
    else:
        yield whole | ending | {"content": [*map(_content, reply.blocks)], "usage": usage}


def _content(block: Block) -> Json:
    if call := block.call:
        return {
            "type": "tool_use",
            "id": call.id,
            "name": call.name,
            "input": call.arguments if block.text else {},
        }
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}


def _ending(call: Call, body: MessageBody, reply: BlockReply) -> Json:
    reason, found = "tool_use" if any(block.call for block in reply.blocks) else "end_turn", []
    if reply.is_cut:
        is_full = len(reply.tokens) < body.max_tokens
        reason = "model_context_window_exceeded" if is_full else "max_tokens"
    elif body.stop_sequences:
        text = call.runner.text.require_tokenizer().decode(reply.tokens, skip_special=False)
        found = sorted((each for each in body.stop_sequences if each in text), key=text.index)
    return {
        "stop_reason": "stop_sequence" if found else reason,
        "stop_sequence": next(iter(found), None),
    }
