"""The grammar of one tool's arguments, in the way that a call format writes them."""

import re
from collections.abc import Callable
from typing import Any

from numadeck.settings.chat import Json
from numadeck.text.replies.call_formats import CallFormat, Tags
from numadeck.text.replies.contents import types_of
from numadeck.text.replies.lark import Lark, as_pattern, cannot_enforce

_NOTES = {"description", "title", "default", "examples", "deprecated", "$schema", "$id", "$comment"}
_DEFINITIONS = ("$defs", "definitions")
_KNOWN_IN_OBJECT = {
    *_NOTES,
    *_DEFINITIONS,
    "type",
    "properties",
    "required",
    "additionalProperties",
}
_KNOWN_IN_TEXT = {*_NOTES, "type", "enum", "const", "pattern", "minLength", "maxLength"}
_GEMMA_QUOTE = '<|"|>'

Fault = Callable[[Json], str]  # Why a schema cannot be enforced, or nothing.


class Arguments:
    """Unless the tool is strict, what cannot be enforced of its schema is left free."""

    def __init__(self, lark: Lark, calls: CallFormat, function: Json, fault: Fault) -> None:
        self._lark, self._kind, self._fault = lark, calls.arguments, fault
        self._name, self._is_strict = function["name"], bool(function.get("strict"))
        self._schema: Json = {"type": "object"} | (function.get("parameters") or {"properties": {}})
        if "properties" in self._schema:
            self._schema = {"additionalProperties": False} | self._schema
        self._definitions = {key: self._schema[key] for key in _DEFINITIONS if key in self._schema}

    def rule(self) -> str:
        lark, schema = self._lark, self._schema
        if self._kind == "json":
            return lark.json(self._enforced(schema))
        self._enforced(schema, _KNOWN_IN_OBJECT)
        properties, required = schema.get("properties"), schema.get("required")
        separator = lark.literal({"python": ", ", "gemma": ","}.get(str(self._kind), ""))
        # In their order, with separators between those that come.
        first = later = ""
        for key, own in reversed(properties.items()) if isinstance(properties, dict) else ():
            pair = self._pair(key, self._looked_up(own))
            is_required = isinstance(required, list) and key in required
            rest = f"{pair} {later}"
            first = lark.rule(
                rest if is_required else f"{rest} | {first}" if first else f"({rest})?"
            )
            later = lark.rule(f"({separator} {pair}){'' if is_required else '?'} {later}")
        return f'"{{" {first} "}}"' if self._kind == "gemma" else first

    def _enforced(self, schema: Json, known: set[str] | None = None) -> Json:
        unknown = ", ".join(sorted(schema.keys() - known)) if known else ""
        reason = f"this model's call format has no place for {unknown}" if unknown else ""
        if not (reason := reason or self._fault(schema | self._definitions)):
            return schema | self._definitions
        if self._is_strict:
            raise cannot_enforce(f"The schema of {self._name}", reason, "tools")
        types = types_of(schema, self._schema)
        return {"type": sorted(types)} if types else {}

    def _pair(self, key: str, schema: Json) -> str:
        lark = self._lark
        if self._kind == "python":
            return f"{lark.literal(f'{key}=')} {lark.json(self._enforced(schema))}"
        tags, quote = (
            (self._kind, "") if isinstance(self._kind, Tags) else (Tags("{key}:", ""), _GEMMA_QUOTE)
        )
        types, choices = types_of(schema, self._schema), []
        if not types and (values := _values(schema)) and all(isinstance(v, str) for v in values):
            types = {"string"}
        if "string" in types:
            text = self._enforced(self._only(schema, {"string"}), _KNOWN_IN_TEXT)
            head = lark.literal(tags.head_for(key, is_string=True) + quote)
            choices.append(f"{head} {self._text(text, quote + tags.tail)}")
        if types != {"string"}:
            other = self._only(schema, types - {"string"}) if "string" in types else schema
            head = lark.literal(tags.head_for(key, is_string=False))
            choices.append(f"{head} {lark.json(self._enforced(other))} {lark.literal(tags.tail)}")
        return lark.rule(" | ".join(choices))

    def _text(self, schema: Json, end: str) -> str:
        if (values := _values(schema)) is not None:
            texts = (self._lark.literal(each + end) for each in values if isinstance(each, str))
            return f"({' | '.join(texts)})"
        patterns = []
        if "minLength" in schema or "maxLength" in schema:
            patterns.append(f"(?s:.){{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}")
        if pattern := schema.get("pattern"):
            starts, ends = pattern.startswith("^"), bool(re.search(r"(?<!\\)\$\Z", pattern))
            before, after = ("" if is_tied else "(?s:.*)" for is_tied in (starts, ends))
            patterns.append(f"{before}(?:{pattern[starts : len(pattern) - ends]}){after}")
        if not patterns:
            return self._lark.until(end)
        mark = re.sub(r"([\\.+*?()|\[\]{}^$])", r"\\\1", end.strip())
        without_mark = "~" + as_pattern(f"(?s:.*){mark}(?s:.*)")
        return self._lark.until(end, " & ".join([*map(as_pattern, patterns), without_mark]))

    def _looked_up(self, schema: object) -> Json:
        """A plain reference is followed, as for the enums that pydantic writes."""
        if not isinstance(schema, dict):
            return {}
        _, kind, name, *_ = (*str(schema.get("$ref")).split("/"), "", "")
        known = self._definitions.get(kind)
        target = known.get(name) if isinstance(known, dict) else None
        return target if schema.keys() - _NOTES == {"$ref"} and isinstance(target, dict) else schema

    def _only(self, schema: Json, types: set[str]) -> Json:
        """What a schema says of some of its types."""
        if schema.keys() - _NOTES == {"anyOf"}:
            kept = [each for each in schema["anyOf"] if types_of(each, self._schema) & types]
            return self._looked_up(kept[0]) if len(kept) == 1 else {"anyOf": kept}
        return schema | {"type": sorted(types)}


def _values(schema: Json) -> list[Any] | None:
    listed = [schema["const"]] if "const" in schema else schema.get("enum")
    return listed if isinstance(listed, list) else None
