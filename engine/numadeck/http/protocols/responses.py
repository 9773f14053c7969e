"""OpenAI's Responses. Nothing is stored, so each request brings its whole conversation."""

import itertools
import secrets
import time
from collections.abc import Iterator
from typing import Any, ClassVar

from numadeck.http.bodies import Body, Count, as_body, text_of
from numadeck.http.call import Call
from numadeck.http.dialects import Json
from numadeck.http.failures import unsupported
from numadeck.http.protocols.asking import ChatBody
from numadeck.http.protocols.blocks import Block, BlockReply, Change

_TEXT_PARTS = "input_text", "output_text", "text", "reasoning_text", "summary_text"
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENT_NAMES = {
    "reasoning": "reasoning_text",
    "text": "output_text",
    "call": "function_call_arguments",
}


class ResponseBody(Body, kw_only=True):
    # A prompt is never clipped, whatever `truncation` allows.
    ignored: ClassVar[frozenset[str]] = frozenset({"truncation", "max_tool_calls"})
    input: str | list[Json]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    temperature: float | None = None
    top_p: float | None = None
    tools: list[Json] = []
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    reasoning: Json = {}
    text: Json = {}
    include: list[str] = []
    stream: bool = False

    def as_chat(self) -> ChatBody:
        if any("logprobs" in each for each in self.include):
            raise unsupported("include of logprobs")
        if self.text.get("verbosity") not in (None, "medium"):
            raise unsupported("text.verbosity")
        choice = self.tool_choice
        values = {
            "messages": self._messages(),
            "max_tokens": self.max_output_tokens,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "tools": [_tool(each) for each in self.tools],
            "tool_choice": {"function": choice} if isinstance(choice, dict) else choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": self.reasoning.get("effort"),
            "response_format": self.text.get("format"),
            "separate_reasoning": True,
        }
        return as_body(values, ChatBody)

    def _messages(self) -> list[Json]:
        messages: list[Json] = (
            [{"role": "system", "content": self.instructions}] if self.instructions else []
        )
        items = (
            [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        )

        def speaking(role: str) -> Json:
            """The message that more is added to: a turn comes as several items."""
            if not messages or messages[-1]["role"] != role:
                messages.append({"role": role, "content": ""})
            return messages[-1]

        for at, item in enumerate(items):
            place, role = f"input[{at}]", item.get("role")
            match item.get("type") or "message":
                case "message":
                    text = text_of(item.get("content"), f"{place}.content", _TEXT_PARTS)
                    if role in ("assistant", "system", "developer"):
                        message = speaking("assistant" if role == "assistant" else "system")
                        message["content"] = "\n\n".join(filter(None, (message["content"], text)))
                    else:
                        messages.append({"role": role, "content": text})
                case "reasoning":
                    parts = item.get("content") or item.get("summary") or []
                    speaking("assistant")["reasoning_content"] = text_of(parts, place, _TEXT_PARTS)
                case "function_call":
                    call = {"id": item.get("call_id"), "function": item}
                    speaking("assistant").setdefault("tool_calls", []).append(call)
                case "function_call_output":
                    text = text_of(item.get("output"), f"{place}.output", _TEXT_PARTS)
                    messages.append(
                        {"role": "tool", "tool_call_id": item.get("call_id"), "content": text}
                    )
                case kind:
                    raise unsupported(f"{place} of the type {kind!s:.80}")
        return messages


def _tool(given: Json) -> Json:
    return {"type": given.get("type"), "function": {k: v for k, v in given.items() if k != "type"}}


def respond(call: Call, body: ResponseBody) -> Iterator[Json]:
    return _Response(call, body).objects()


class _Response:
    def __init__(self, call: Call, body: ResponseBody) -> None:
        chat = body.as_chat()
        self._call, self._body, self._reply = call, body, BlockReply(call, chat)
        self._id, self._created = secrets.token_hex(12), int(time.time())
        self._numbers = itertools.count()

    def objects(self) -> Iterator[Json]:
        events = self._events()
        return (
            events
            if self._body.stream
            else (each["response"] for each in events if self._is_last(each))
        )

    def _is_last(self, event: Json) -> bool:
        return event["type"] in ("response.completed", "response.incomplete")

    def _events(self) -> Iterator[Json]:
        for name in ("created", "in_progress"):
            yield self._event(name, response=self._whole("in_progress"))
        for change, block in self._reply.changes():
            yield from self._block_events(change, block)
        status = "incomplete" if self._reply.is_cut else "completed"
        yield self._event(status, response=self._whole(status))

    def _block_events(self, change: Change, block: Block) -> Iterator[Json]:
        item = self._item(block, "completed" if change == "closed" else "in_progress")
        name, where = _EVENT_NAMES[block.kind], {"item_id": item["id"], "output_index": block.index}
        if not block.call:
            where["content_index"] = 0
        more: Json = {"logprobs": []} if block.kind == "text" else {}
        if change == "opened":
            empty = item if block.call else item | {"content": []}
            yield self._event("output_item.added", output_index=block.index, item=empty)
            if not block.call:
                yield self._event("content_part.added", **where, part=item["content"][0])
        elif change == "grew":
            yield self._event(f"{name}.delta", **where, **more, delta=block.added)
        else:
            whole = (
                {"arguments": block.text, "name": block.call.name}
                if block.call
                else {"text": block.text}
            )
            yield self._event(f"{name}.done", **where, **more, **whole)
            if not block.call:
                yield self._event("content_part.done", **where, part=item["content"][0])
            yield self._event("output_item.done", output_index=block.index, item=item)

    def _event(self, kind: str, /, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _item(self, block: Block, status: str) -> Json:
        item = {"id": f"{_ID_PREFIXES[block.kind]}_{self._id}{block.index}", "status": status}
        if call := block.call:
            return item | {
                "type": "function_call",
                "call_id": call.id,
                "name": call.name,
                "arguments": block.text,
            }
        if block.kind == "reasoning":
            content = [{"type": "reasoning_text", "text": block.text}]
            return {**item, "type": "reasoning", "summary": [], "content": content}
        part = {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
        return {**item, "type": "message", "role": "assistant", "content": [part]}

    def _whole(self, status: str) -> Json:
        body, record = self._body, self._call.record
        usage = {
            "input_tokens": record.prompt_tokens,
            "input_tokens_details": {"cached_tokens": record.cached_tokens},
            "output_tokens": record.generated_tokens,
            "output_tokens_details": {"reasoning_tokens": self._reply.reasoning_tokens},
            "total_tokens": record.prompt_tokens + record.generated_tokens,
        }
        echoed = "instructions", "max_output_tokens", "temperature", "top_p", "tools", "tool_choice"
        return {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self._created,
            "model": self._call.runner.name,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"}
            if status == "incomplete"
            else None,
            "output": [self._item(block, "completed") for block in self._reply.blocks],
            "usage": None if status == "in_progress" else usage,
            "parallel_tool_calls": body.parallel_tool_calls,
            "text": {"format": body.text.get("format") or {"type": "text"}},
            "store": False,
            **{name: getattr(body, name) for name in echoed},
        }
