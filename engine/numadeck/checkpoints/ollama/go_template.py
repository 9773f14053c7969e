"""Translates Ollama's Go templates to jinja, so that they run in the same sandbox and limits."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from numadeck import limits

_STRING = r'"(?:[^"\\\n]|\\.)*+"|`[^`]*+`'
_ACTION = re.compile(rf"\{{\{{(-\s)?(\s*+/\*.*?\*/|(?:{_STRING}|[^\"`])*?)(\s-)?\}}\}}", re.DOTALL)
_WORD = re.compile(rf"{_STRING}|:=|-?\d+|[$.\w]+|\)[.\w]*|\S", re.ASCII)
_SPACES = " \t\r\n"
_CONSTANTS = {"true": "true", "false": "false", "nil": "none"}
_OPERATORS = {"ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "and": "and", "or": "or"}
_UNARY = {"not": "(not {})", "len": "({}|length)", "json": "({}|tojson(separators=(',', ':')))"}
# These only run for tools, which a translated template is never given.
_FOR_TOOLS = ("toTypeScriptType",)

# Ollama joins the messages that follow one another in a role, and all the system prompts.
_PROLOGUE = """\
{% set go = namespace(all=[]) %}
{% for each in messages %}
{% set joins = go.all and go.all[-1].Role == each.role %}
{% set before = go.all[-1].Content ~ '\\n\\n' if joins else '' %}
{% set joined = {'Role': each.role, 'Content': before ~ each.content} %}
{% set go.all = (go.all[:-1] if joins else go.all) + [joined] %}
{% endfor %}
{% set system = messages|selectattr('role', 'eq', 'system')|join('\\n\\n', 'content') %}
{{ bos_token -}}
"""
_WITH_MESSAGES = "{% set root = {'System': system, 'Messages': go.all, 'Tools': []} %}"
# A template that knows no .Messages runs once for each exchange, the last time up to .Response.
_FOR_EACH_EXCHANGE = """\
{% set go.turn = {} %}
{% for each in go.all %}
{% if go.turn.Response and each.Role != 'assistant' or go.turn.Prompt and each.Role == 'system' %}
{% set root = go.turn %}
WHOLE
{% set go.turn = {} %}
{% endif %}
{% set key = {'system': 'System', 'user': 'Prompt', 'assistant': 'Response'}.get(each.Role, '') %}
{% set go.turn = dict(go.turn, **{key: each.Content}) %}
{% endfor %}
{% set root = go.turn %}
"""


class GoTemplateError(Exception):
    """Says what the template uses that cannot be translated."""


def translate(source: str) -> str:
    if re.search(r"\.Messages\b", source):
        return _PROLOGUE + _WITH_MESSAGES + _Translation().run(source)
    if not re.search(r"\.Response\b", source):
        source += "{{ .Response }}"
    before, after = _FOR_EACH_EXCHANGE.split("WHOLE\n")
    whole, last = _Translation().run(source), _Translation(ends_at_response=True).run(source)
    return _PROLOGUE + before + whole + after + last


def _divide(source: str) -> Iterator[tuple[str, str | None]]:
    """Each stretch of text, less the spaces that "{{-" and "-}}" remove, and its action."""
    position, trimmed = 0, ""
    while (start := source.find("{{", position)) >= 0:
        if not (action := _ACTION.match(source, start)):
            raise GoTemplateError("an action that is not closed")
        text = source[position:start].lstrip(trimmed)
        yield text.rstrip(_SPACES if action[1] else ""), action[2].strip()
        position, trimmed = action.end(), _SPACES if action[3] else ""
    yield source[position:].lstrip(trimmed), None


@dataclass
class _Block:
    kind: str
    dot: str
    variables: dict[str, str] = field(default_factory=dict)
    endings: int = 1  # Each "else if" opens a block that the same "end" closes.


class _Translation:
    """Go's variables become attributes of `go`, since jinja's own end with each pass of a loop."""

    def __init__(self, ends_at_response: bool = False) -> None:
        self._ends_at_response = ends_at_response
        self._blocks = [_Block("root", "root", {"$": "root"})]
        self._words: list[str] = []
        self._names = 0
        self._depth = 0

    def run(self, source: str) -> str:
        output = []
        for text, body in _divide(source):
            output += [f"{{{{ {_quoted(text)} }}}}"] if text else []
            if body is None or body.startswith("/*"):
                continue
            output.append(self._action(body))
            is_printed = output[-1].startswith("{{")
            if self._ends_at_response and is_printed and re.search(r"\.Response\b", body):
                output += [self._end() for _ in self._blocks[1:]]
                break
        if len(self._blocks) > 1:
            raise GoTemplateError(f"{self._blocks[-1].kind} without an end")
        return "".join(output)

    def _action(self, body: str) -> str:
        self._words = _WORD.findall(body)
        match self._words:
            case ["if" | "with" | "range", *_]:
                translated = self._open(self._words.pop(0))
            case ["else", *_] if len(self._blocks) > 1:
                del self._words[0]
                translated = self._otherwise()
            case ["end"] if len(self._blocks) > 1:
                return self._end()
            case ["break" | "continue" as jump]:
                return f"{{% {jump} %}}"
            case [name, ":=" | "=" as sign, *_]:
                del self._words[:2]
                value = self._pipeline()
                target = self._declare(name) if sign == ":=" else self._variable(name)
                translated = f"{{% set {target} = {value} %}}"
            case _:
                translated = f"{{{{ {self._pipeline()} }}}}"
        if self._words:
            raise GoTemplateError(f"the action {body!r:.80}")
        return translated

    def _open(self, kind: str) -> str:
        names: list[str] = []
        if ":=" in self._words[:4]:
            place = self._words.index(":=")
            names, self._words = self._words[:place:2], self._words[place + 1 :]
        value, own = self._pipeline(), self._new_name()
        self._blocks.append(_Block(kind, self._blocks[-1].dot))
        if len(self._blocks) > limits.NESTING:
            raise GoTemplateError(f"more than {limits.NESTING} levels")
        if kind == "range":
            self._blocks[-1].dot = own
            pairs = zip(reversed(names), (own, "loop.index0"), strict=False)
            bound = (f"{{% set {self._declare(name)} = {each} %}}" for name, each in pairs)
            return f"{{% for {own} in {value} or [] %}}{''.join(bound)}"
        target = self._declare(names[0]) if names else f"go.{own}"
        if kind == "with":
            self._blocks[-1].dot = target
        return f"{{% set {target} = {value} %}}{{% if {target} %}}"

    def _otherwise(self) -> str:
        block = self._blocks[-1]
        block.dot = self._blocks[-2].dot
        if block.kind == "range" or self._words[:1] not in (["if"], ["with"]):
            return "{% else %}"
        opening = self._open(self._words.pop(0))
        inner = self._blocks.pop()
        block.dot, block.endings = inner.dot, block.endings + 1
        block.variables |= inner.variables
        return "{% else %}" + opening

    def _end(self) -> str:
        block = self._blocks.pop()
        return "{% endfor %}" if block.kind == "range" else "{% endif %}" * block.endings

    def _pipeline(self) -> str:
        value = self._command([])
        while self._words[:1] == ["|"]:
            del self._words[0]
            value = self._command([value])
        return value

    def _command(self, piped: list[str]) -> str:
        is_call = self._words and self._words[0].isidentifier() and self._words[0] not in _CONSTANTS
        function = self._words.pop(0) if is_call else None
        arguments = []
        while self._words and self._words[0][0] not in "|)":
            arguments.append(self._operand())
        if function:
            return _call(function, [*arguments, *piped])
        if len(arguments) != 1 or piped:
            raise GoTemplateError("a value where a function belongs")
        return arguments[0]

    def _operand(self) -> str:
        word = self._words.pop(0)
        if word == "(":
            return self._parenthesis()
        if word[0] in '"`' and len(word) > 1:
            return _quoted(word[1:-1] if word[0] == "`" else _unescaped(word))
        if word in _CONSTANTS or re.fullmatch(r"-?\d+", word, re.ASCII):
            return _CONSTANTS.get(word, f"({word})")
        if word.isidentifier():
            return _call(word, [])
        name, _, fields = word.partition(".")
        return _member(self._variable(name) if name else self._blocks[-1].dot, fields)

    def _parenthesis(self) -> str:
        self._depth += 1
        if self._depth > limits.NESTING:
            raise GoTemplateError(f"more than {limits.NESTING} levels")
        value = self._pipeline()
        self._depth -= 1
        if not self._words:
            raise GoTemplateError("a parenthesis that is not closed")
        return _member(value, self._words.pop(0).removeprefix(")"))

    def _declare(self, name: str) -> str:
        self._blocks[-1].variables[name] = variable = f"go.{self._new_name()}"
        return variable

    def _variable(self, name: str) -> str:
        for block in reversed(self._blocks):
            if name in block.variables:
                return block.variables[name]
        raise GoTemplateError(f"{name!r:.80}, which it does not define")

    def _new_name(self) -> str:
        self._names += 1
        return f"v{self._names}"


def _call(function: str, arguments: list[str]) -> str:
    match function, arguments:
        case "eq", [first, *others] if others:
            return f"({first} in [{', '.join(others)}])"
        case (("and" | "or"), [_, *_]) | (_, [_, _]) if function in _OPERATORS:
            return f"({f' {_OPERATORS[function]} '.join(arguments)})"
        case _, [only] if function in _UNARY:
            return _UNARY[function].format(only)
        case "index", [first, *keys]:
            return first + "".join(f"[{key}]" for key in keys)
        case "slice", [first, *bounds] if len(bounds) < 3:
            return f"{first}[{':'.join([*bounds, '', ''][:2])}]"
        case "print", _:
            return f"([{', '.join(arguments)}]|join)"
        case "printf", [pattern, *values]:
            return f"({pattern}|replace('%v', '%s')|format({', '.join(values)}))"
        case "currentDate", _:
            return "strftime_now('%Y-%m-%d')"
        case _ if function in _FOR_TOOLS:
            return f"raise_exception('It needs {function}.')"
    raise GoTemplateError(f"{function!r:.80} with {len(arguments)} arguments")


def _member(value: str, fields: str) -> str:
    """A field that is missing counts as empty, as in Go."""
    for name in filter(None, fields.split(".")):
        value = f"({value}[{_quoted(name)}]|default(''))"
    return value


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _unescaped(literal: str) -> str:
    try:
        return str(json.loads(literal, strict=False))
    except ValueError:
        raise GoTemplateError(f"the string {literal:.80}") from None
