"""What a caller asks of a reply beyond sampling, in OpenAI's shapes."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict, get_args

import msgspec

from numadeck.errors import SettingsError

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Json = dict[str, Any]

MAX_TOOLS = 512
MAX_SHAPE_BYTES = 256 << 10  # Of one schema, pattern or grammar that is to be enforced.
_TOOL_NAME = re.compile(r"[\w./-]{1,128}", re.ASCII)
_SET_BY_NUMADECK = ("messages", "tools", "add_generation_prompt")
_SHAPE_KINDS = {"json_schema": dict, "regex": str, "grammar": str}


class ToolCall(msgspec.Struct, frozen=True):
    """A call that the model asks for. numadeck never runs it."""

    id: str
    name: str
    arguments: Json


class Shape(msgspec.Struct, frozen=True):
    """What a reply's text must match."""

    kind: str  # "json_schema", "regex" or "grammar".
    source: Any


class ChatKeywords(TypedDict, total=False):
    """`ChatOptions` as keywords of `Model.chat`, for type checkers."""

    tools: Sequence[Mapping[str, Any]]
    tool_choice: str | Mapping[str, Any]
    parallel_tool_calls: bool
    response_format: Mapping[str, Any] | None
    reasoning_effort: Effort | None
    chat_template_kwargs: Mapping[str, Any]
    continue_final_message: bool
    separate_reasoning: bool


class ChatOptions(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    tools: tuple[Json, ...] = ()
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    response_format: Json | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: Json = {}
    continue_final_message: bool = False
    separate_reasoning: bool = False

    def __post_init__(self) -> None:
        _check_tools(self.tools)
        self.called_tools()
        read_shape(self.response_format)
        if self.reasoning_effort not in (None, *get_args(Effort)):
            raise _wrong("reasoning_effort", f"Give one of {', '.join(get_args(Effort))}.")
        if taken := [name for name in _SET_BY_NUMADECK if name in self.chat_template_kwargs]:
            raise _wrong("chat_template_kwargs", f"Leave out {taken[0]}, which has its own place.")
        if self.continue_final_message and (self.shape or self.requires_call):
            remedy = "Leave out response_format and tool_choice, which need a whole reply."
            raise _wrong("continue_final_message", remedy)

    @property
    def shape(self) -> Shape | None:
        return read_shape(self.response_format)

    @property
    def requires_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def needs_grammar(self) -> bool:
        is_bound = self.requires_call or not self.parallel_tool_calls
        return bool(self.shape) or any(is_bound or f.get("strict") for f in self.called_tools())

    @property
    def divides_reply(self) -> bool:
        """Without any of these options, reasoning stays in the text, with its marks."""
        asked = self.tools, self.shape, self.reasoning_effort, self.chat_template_kwargs
        return any(asked) or self.continue_final_message or self.separate_reasoning

    def called_tools(self) -> list[Json]:
        """The functions that the reply may call."""
        functions, choice = [tool["function"] for tool in self.tools], self.tool_choice
        if choice in ("auto", "none") or (choice == "required" and functions):
            return [] if choice == "none" else functions
        named = choice.get("function") if isinstance(choice, dict) else None
        name = named.get("name") if isinstance(named, dict) else choice
        if chosen := [each for each in functions if each["name"] == name]:
            return chosen
        raise _wrong("tool_choice", "Give auto or none, or with tools required or the name of one.")


def parse_chat_options(keywords: Mapping[str, Any]) -> ChatOptions:
    """None changes nothing."""
    given = {name: value for name, value in keywords.items() if value is not None}
    try:
        return msgspec.convert(msgspec.to_builtins(given), ChatOptions)
    except (msgspec.ValidationError, TypeError, RecursionError) as error:
        named = re.search(r"\$\.(\w+)", str(error))
        raise SettingsError(
            f"{error}.", "Give plain JSON values.", setting=named and named[1]
        ) from None


def read_shape(response_format: Mapping[str, Any] | None) -> Shape | None:
    if response_format is None or (kind := response_format.get("type")) == "text":
        return None
    source = response_format.get(str(kind))
    if kind == "json_object":
        kind, source = "json_schema", response_format.get("schema", {"type": "object"})
    elif kind == "json_schema":
        holder = source if isinstance(source, dict) else response_format
        source = holder.get("schema")
    if not isinstance(source, _SHAPE_KINDS.get(str(kind), ())):
        remedy = "Give the type text, json_object, json_schema with its schema, regex or grammar."
        raise _wrong("response_format", remedy)
    check_size(source, "response_format")
    return Shape(str(kind), source)


def check_size(source: object, option: str) -> None:
    if (size := len(msgspec.json.encode(source))) > MAX_SHAPE_BYTES:
        cause = f"{option} has {size:,} bytes to enforce; the limit is {MAX_SHAPE_BYTES:,}."
        raise SettingsError(cause, "Make it smaller.", setting=option)


def _check_tools(tools: Sequence[Json]) -> None:
    if len(tools) > MAX_TOOLS:
        raise _wrong("tools", f"Give at most {MAX_TOOLS}.")
    names = set()
    for at, tool in enumerate(tools):
        function = tool.get("function")
        if tool.get("type", "function") != "function" or not isinstance(function, dict):
            raise _wrong(
                "tools", f"Tool {at} is of the type {tool.get('type')!r:.80}; only functions are."
            )
        if not isinstance(name := function.get("name"), str) or not _TOOL_NAME.fullmatch(name):
            raise _wrong("tools", f"Name tool {at} with up to 128 letters, digits and _ . / -.")
        if name in names or not isinstance(function.get("parameters") or {}, dict):
            raise _wrong("tools", f"Give {name} once, with a JSON schema as its parameters.")
        names.add(name)


def _wrong(option: str, remedy: str) -> SettingsError:
    return SettingsError(f"{option} cannot be used.", remedy, setting=option)
