"""How families write tool calls. One declaration serves for reading, writing and the grammar."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from numadeck.text.replies.declaration import FieldSpec, mark


@dataclass(frozen=True)
class Tags:
    """Each argument between marks: a string as it is, and anything else as JSON."""

    head: str  # With {key}, and perhaps {is_string}.
    tail: str

    def head_for(self, key: str, is_string: bool) -> str:
        return self.head.replace("{is_string}", json.dumps(is_string)).replace("{key}", key)


@dataclass(frozen=True)
class CallFormat:
    name: str
    clues: tuple[str, ...]  # A chat template that has them all uses this format.
    field: FieldSpec
    head: str  # Of one call, with {name}.
    tail: str
    arguments: Tags | Literal["json", "gemma", "python"] = "json"
    before: str = ""  # All the calls.
    between: str | None = "\n"  # None if a reply holds only one.
    after: str = ""
    skipped: str = ""  # A pattern of marks that say nothing.

    def is_in(self, text: str) -> bool:
        """Whether a call in this format begins somewhere. Clues can mislead."""
        opening = mark(self.field.open, self.field.open_pattern)
        rest = opening.after_last(text).lstrip() if opening else ""
        return rest.startswith(("{", "[")) if self.field.content == "json" else bool(rest)

    def write(self, calls: Sequence[tuple[str, Mapping[str, Any]]]) -> str:
        written = (
            self.head.replace("{name}", name) + self._write_arguments(arguments) + self.tail
            for name, arguments in calls
        )
        return (
            self.before
            + ("\n" if self.between is None else self.between).join(written)
            + self.after
        )

    def _write_arguments(self, arguments: Mapping[str, Any]) -> str:
        if isinstance(tags := self.arguments, Tags):
            return "".join(
                tags.head_for(key, isinstance(value, str))
                + (value if isinstance(value, str) else _dump(value))
                + tags.tail
                for key, value in arguments.items()
            )
        if self.arguments == "python":
            return ", ".join(f"{key}={_dump(value)}" for key, value in arguments.items())
        return _dump(arguments)


def _dump(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


_NAMED = {"name": "{name}", "arguments": "{content}"}
_NAME = r"(?P<name>[\w.:/-]+)"
_JSON_HEAD = '{"name": "{name}", "arguments": '


def _named_json(opening: str, closing: str, **options: Any) -> FieldSpec:
    return FieldSpec(
        open_pattern=opening,
        close_pattern=closing,
        content="json",
        content_args=options,
        transform=_NAMED,
    )


def _named_tags(opening: str, closing: str, tag: str, **options: Any) -> FieldSpec:
    return FieldSpec(
        open_pattern=opening,
        close=closing,
        content="xml-inline",
        content_args={"tag_pattern": tag, **options},
        transform=_NAMED,
    )


def _listed(name: str, clues: tuple[str, ...], opening: str, closing: str = "") -> CallFormat:
    """A JSON list of objects."""
    field = FieldSpec(open=opening, close=closing or None, content="json")
    return CallFormat(
        name, clues, field, _JSON_HEAD, "}", "json", f"{opening}[", ", ", f"]{closing}"
    )


def _dsml(section: str) -> CallFormat:
    return CallFormat(
        "DeepSeek DSML",
        ("DSML", section),
        _named_tags(
            rf'<｜DSML｜invoke name="{_NAME}">',
            "</｜DSML｜invoke>",
            r'<｜DSML｜parameter name="(?P<key>[^"]+)" string="(?P<is_string>\w+)">'
            r"(?P<value>.*?)</｜DSML｜parameter>",
            value_parser_by={"group": "is_string", "parsers": {"false": {"name": "json"}}},
        ),
        '<｜DSML｜invoke name="{name}">\n',
        "</｜DSML｜invoke>",
        Tags('<｜DSML｜parameter name="{key}" string="{is_string}">', "</｜DSML｜parameter>\n"),
        f"<｜DSML｜{section}>\n",
        after=f"\n</｜DSML｜{section}>",
        skipped=r"</?｜DSML｜\w+_calls>",
    )


def _deepseek(clue: str, head: str, tail: str, between: str) -> CallFormat:
    return CallFormat(
        "DeepSeek",
        ("<｜tool▁call▁begin｜>", clue),
        _named_json(
            rf"<｜tool▁call▁begin｜>(?:function<｜tool▁sep｜>{_NAME}\n```json|"
            rf"(?!function<){_NAME}<｜tool▁sep｜>)",
            r"(?:```\s*)?<｜tool▁call▁end｜>",
        ),
        f"<｜tool▁call▁begin｜>{head}",
        f"{tail}<｜tool▁call▁end｜>",
        before="<｜tool▁calls▁begin｜>",
        between=between,
        after="<｜tool▁calls▁end｜>",
        skipped="<｜tool▁calls▁(?:begin|end)｜>",
    )


def _mistral(clue: str, after_name: str) -> CallFormat:
    opening = rf"\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\]\w+)?\[ARGS\]"
    field, head = _named_json(opening, r"(?=\[TOOL_CALLS\])"), "[TOOL_CALLS]{name}" + after_name
    return CallFormat("Mistral", ("[TOOL_CALLS]", clue), field, head, "", between="")


HERMES = CallFormat(
    "Hermes",
    ("<tool_call>",),
    FieldSpec(open="<tool_call>", close="</tool_call>", content="json"),
    f"<tool_call>\n{_JSON_HEAD}",
    "}\n</tool_call>",
)
# The first that fits is taken.
KNOWN = (
    CallFormat(
        "Harmony",
        ("<|channel|>", "functions."),
        _named_json(
            rf"(?:<\|channel\|>\w+)? to=functions\.{_NAME}"
            r"(?:[ <](?:(?!<\|message\|>).){0,80})?<\|message\|>",
            r"<\|end\|>",
        ),
        "<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>",
        "",
        between=None,
    ),
    CallFormat(
        "Gemma 4",
        ("<|tool_call>", "call:"),
        _named_json(
            rf"<\|tool_call>call:{_NAME}(?=\{{)",
            r"<tool_call\|>",
            unquoted_keys=True,
            string_delims=[['<|"|>', '<|"|>']],
        ),
        "<|tool_call>call:{name}",
        "<tool_call|>",
        "gemma",
        between="",
    ),
    _dsml("function_calls"),
    _dsml("tool_calls"),
    _deepseek("```json", "function<｜tool▁sep｜>{name}\n```json\n", "\n```", "\n"),
    _deepseek("<｜tool▁sep｜>", "{name}<｜tool▁sep｜>", "", ""),
    CallFormat(
        "Kimi",
        ("<|tool_call_argument_begin|>",),
        _named_json(
            r"<\|tool_call_begin\|>\s*(?:functions\.)?(?P<name>[\w./-]+):\d+\s*<\|tool_call_argument_begin\|>",
            r"<\|tool_call_end\|>",
        ),
        "<|tool_call_begin|>functions.{name}:0<|tool_call_argument_begin|>",
        "<|tool_call_end|>",
        before="<|tool_calls_section_begin|>",
        between="",
        after="<|tool_calls_section_end|>",
        skipped=r"<\|tool_calls_section_(?:begin|end)\|>",
    ),
    CallFormat(
        "MiniMax",
        ("<minimax:tool_call>",),
        _named_tags(
            rf'<invoke name="{_NAME}">',
            "</invoke>",
            r'<parameter name="(?P<key>[^"]+)">(?P<value>.*?)</parameter>',
        ),
        '<invoke name="{name}">\n',
        "</invoke>",
        Tags('<parameter name="{key}">', "</parameter>\n"),
        "<minimax:tool_call>\n",
        after="\n</minimax:tool_call>",
        skipped="</?minimax:tool_call>",
    ),
    CallFormat(
        "LFM",
        ("<|tool_call_start|>",),
        FieldSpec(
            open="<|tool_call_start|>", close="<|tool_call_end|>", content="python-call-list"
        ),
        "{name}(",
        ")",
        "python",
        "<|tool_call_start|>[",
        ", ",
        "]<|tool_call_end|>",
    ),
    CallFormat(
        "Qwen XML",
        ("<tool_call>", "<function=", "<parameter="),
        _named_tags(
            rf"<function={_NAME}>",
            "</function>",
            r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>",
        ),
        "<tool_call>\n<function={name}>\n",
        "</function>\n</tool_call>",
        Tags("<parameter={key}>\n", "\n</parameter>\n"),
        skipped="</?tool_call>",
    ),
    CallFormat(
        "GLM",
        ("<tool_call>", "<arg_key>"),
        _named_tags(
            rf"<tool_call>\s*{_NAME}(?=[\s<])",
            "</tool_call>",
            r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
        ),
        "<tool_call>{name}",
        "</tool_call>",
        Tags("<arg_key>{key}</arg_key><arg_value>", "</arg_value>"),
        between="",
    ),
    _mistral("[ARGS]", "[ARGS]"),
    _listed("Mistral", ("[TOOL_CALLS]",), "[TOOL_CALLS]"),
    _listed("Granite", ("<|tool_call|>",), "<|tool_call|>"),
    _listed("Nemotron", ("<TOOLCALL>",), "<TOOLCALL>", "</TOOLCALL>"),
    CallFormat(
        "Llama 3",
        ("<|start_header_id|>", '"parameters"'),
        _named_json(
            rf'\{{\s*(?:"type":\s*"function",\s*)?"name":\s*"{_NAME}",\s*"(?:parameters|arguments)":',
            r"\}",
        ),
        '{"name": "{name}", "parameters": ',
        "}",
        between=None,
        skipped=r"<\|python_tag\|>|;(?=\s*\{)",
    ),
    HERMES,  # Also Qwen 2.5 and 3, Granite 4 and SmolLM3.
)
