"""Divides a reply into reasoning, text and tool calls while it streams."""

import json
import secrets
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import regex

from numadeck import limits
from numadeck.settings.chat import ToolCall
from numadeck.text.replies import contents
from numadeck.text.replies.declaration import Declaration, Mark, Region, too_slow

CALLS, TEXT = "tool_calls", "content"
_MOST_EMPTY_MATCHES = 2


class Parsed(NamedTuple):
    text: str
    reasoning: str
    calls: tuple[ToolCall, ...]


@dataclass
class _Stream:
    """Text that is passed on without the white space at its very start and end."""

    ready: str = ""
    has_begun: bool = False
    _held: str = field(default="", repr=False)

    def add(self, text: str, *, strips: bool = True, is_muted: bool = False) -> None:
        text = self._held + text
        text = text if self.has_begun or not strips else text.lstrip()
        shown = text.rstrip() if strips and not is_muted else text
        self._held, self.has_begun = text[len(shown) :], self.has_begun or bool(shown)
        self.ready += "" if is_muted else shown

    def take(self) -> str:
        ready, self.ready = self.ready, ""
        return ready


class ReplyParser:
    """However the text is cut, the result is the same. A call that cannot be read stays text.

    `lead` is what the prompt has already written of the reply, and `tools` has each tool's schema.
    """

    def __init__(self, declaration: Declaration, lead: str, tools: Mapping[str, Any]) -> None:
        self._declaration, self._tools = declaration, tools
        self._regions = [each for each in declaration.regions if tools or each.name != CALLS]
        self._rest = next((each for each in self._regions if each.open is None), None)
        self._region = self._rest
        self._buffer, self._at, self._lead_end = lead, 0, len(lead)
        self._opened_at = self._body_at = 0
        self._captures: dict[str, str] = {}
        self._text, self._reasoning = _Stream(), _Stream()
        self._calls: list[ToolCall] = []

    def feed(self, text: str, *, is_last: bool = False) -> Parsed:
        self._buffer += text
        try:
            self._scan(is_last)
        except TimeoutError:
            raise too_slow() from None
        calls, self._calls = tuple(self._calls), []
        return Parsed(self._text.take(), self._reasoning.take(), calls)

    def _scan(self, is_last: bool) -> None:
        empty_matches = 0
        while True:
            found, opened, safe_end = self._next_mark(is_last)
            if found is None:
                self._pass(safe_end)
                break
            empty_matches = empty_matches + 1 if found.end() == self._at else 0
            if empty_matches <= _MOST_EMPTY_MATCHES:
                self._pass(found.start())
                self._cross(found, opened)
            elif self._at < len(self._buffer):
                self._pass(self._at + 1)
            else:
                break
        if is_last and not self._close(len(self._buffer)):
            self._give_up(len(self._buffer))

    def _watched(self) -> Iterator[tuple[Mark | None, Region | None]]:
        """Each mark that could come next, with the region that it leads into."""
        if self._region is self._rest:
            for each in self._regions:
                if not (each.only_leads and self._text.has_begun):
                    yield each.open, each
            yield self._declaration.skipped, self._rest
        if self._region:
            yield self._region.close, self._rest

    def _next_mark(self, is_last: bool) -> tuple[regex.Match[str] | None, Region | None, int]:
        """The first mark that is certain, or else how far the text is free of possible ones."""
        buffer, certain = self._buffer, []
        safe_end = end = len(buffer)
        for mark, region in self._watched():
            if mark is None:
                continue
            seconds = limits.TEMPLATE_SECONDS
            found = mark.pattern.search(buffer, self._at, partial=not is_last, timeout=seconds)
            if found is None:
                continue
            if region and region.only_leads and buffer[self._at : found.start()].strip():
                continue
            # "$" also matches before a last line break.
            is_at_edge = found.end() >= end - buffer.endswith("\n")
            if not is_last and (found.partial or (mark.can_grow and is_at_edge)):
                safe_end = min(safe_end, found.start())
            else:
                certain.append((found, region))
        if certain:
            found, region = min(certain, key=lambda each: (each[0].start(), -each[0].end()))
            if is_last or found.start() < safe_end:
                return found, region, safe_end
        return None, None, safe_end

    def _cross(self, found: regex.Match[str], opened: Region | None) -> None:
        captures = {key: value for key, value in found.groupdict().items() if value is not None}
        if opened is self._rest:
            self._captures |= captures
        self._at = found.end()
        if not self._close(found.start()):
            if self._region is not self._rest:
                return  # The mark may lie within a string, so the region goes on.
            self._give_up(found.start())
        self._region, self._captures = opened, captures
        self._opened_at, self._body_at = found.start(), found.end()
        if opened and opened.spec.join and (stream := self._stream(opened)).has_begun:
            stream.add(opened.spec.join)

    def _stream(self, region: Region) -> _Stream:
        """A field that has no place in a message is kept apart from the answer."""
        return self._text if region.name in (TEXT, CALLS) else self._reasoning

    def _pass(self, end: int) -> None:
        start, self._at = self._at, end
        if (region := self._region) and _streams(region):
            stream, strips = self._stream(region), region.spec.content_args.get("strip", True)
            if start < self._lead_end:
                lead = self._buffer[start : min(end, self._lead_end)]
                stream.add(lead, strips=strips, is_muted=True)
            stream.add(self._buffer[max(start, self._lead_end) : end], strips=strips)

    def _close(self, end: int) -> bool:
        """False if the region's text cannot be read."""
        region, body = self._region, self._buffer[self._body_at : end]
        if region is None or _streams(region) or (region is self._rest and not body.strip()):
            return True
        try:
            value = self._value(region, body)
            if region.name == CALLS:
                listed = value if isinstance(value, list) else [value]
                self._calls += [self._call(region, each) for each in listed]
            else:
                self._stream(region).add(value if isinstance(value, str) else json.dumps(value))
        except ValueError:
            return False
        return True

    def _give_up(self, end: int) -> None:
        self._text.add(self._buffer[max(self._opened_at, self._lead_end) : end])

    def _value(self, region: Region, body: str) -> Any:
        spec = region.spec
        is_cut = self._at == len(self._buffer) == self._body_at + len(body)
        if is_cut and region.close and spec.content in ("xml-inline", "kv-lines"):
            raise ValueError("it would pass for a call with fewer arguments")
        value = contents.parse(body, spec.content, spec.content_args)
        if spec.transform is None:
            return value
        if not spec.transform_each:
            return contents.transformed(spec.transform, self._captures | {"content": value})
        if not isinstance(value, list) or not all(isinstance(each, dict) for each in value):
            raise ValueError("not a list of objects")
        return [contents.transformed(spec.transform, self._captures | each) for each in value]

    def _call(self, region: Region, value: Any) -> ToolCall:
        function = value.get("function", value) if isinstance(value, dict) else None
        if not isinstance(function, dict) or not isinstance(name := function.get("name"), str):
            raise ValueError("no name")
        arguments = function.get("arguments", function.get("parameters")) or {}
        arguments = contents.load_json(arguments) if isinstance(arguments, str) else arguments
        if not isinstance(arguments, dict):
            raise ValueError("the arguments are no object")
        if "value_parser_by" not in region.spec.content_args:
            arguments = {
                key: self._typed(region, name, key, each) for key, each in arguments.items()
            }
        return ToolCall(f"call_{secrets.token_hex(12)}", name, arguments)

    def _typed(self, region: Region, name: str, key: str, value: Any) -> Any:
        schema = self._tools.get(name, {})
        properties = schema.get("properties")
        types = (
            contents.types_of(properties.get(key), schema)
            if isinstance(properties, dict)
            else set()
        )
        is_quoted = region.spec.content in ("json", "python-call-list")
        if not isinstance(value, str) or (is_quoted and "string" in types):
            return value
        return contents.as_typed(value, types)


def _streams(region: Region) -> bool:
    spec = region.spec
    return region.name != CALLS and spec.content == "text" and spec.transform is None
