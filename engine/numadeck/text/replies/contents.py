"""How the text of a region becomes a value. Every failure is a `ValueError`."""

import ast
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NoReturn

import regex

from numadeck import limits

Options = Mapping[str, Any]
_JSON_STRING = r'"(?:[^"\\]|\\.)*"'
_PLACEHOLDER = regex.compile(r"\{(\w+(?:\.\w+)*)\}")
_JSON_TYPES: dict[str, type | tuple[type, ...]] = {
    "integer": int,
    "number": (int, float),
    "boolean": bool,
    "null": type(None),
    "object": dict,
    "array": list,
}
_CONSTANTS = {"true": True, "false": False, "null": None}


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


def load_json(text: str) -> Any:
    """Models put raw line breaks into strings, which is let pass."""
    value = json.loads(text, strict=False, parse_constant=_refuse_constant)
    json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # No half characters.
    return value


def _text(text: str, options: Options) -> str:
    return text.strip() if options.get("strip", True) else text


def _json(text: str, options: Options) -> Any:
    quoted = [
        f"{regex.escape(start)}(?P<quoted>.*?){regex.escape(end)}"
        for start, end in options.get("string_delims", ())
    ]
    bare = [r"(?<=[{,]\s*)(?P<quoted>\w[\w.-]*)(?=\s*:)"] if options.get("unquoted_keys") else []

    def as_json(found: regex.Match[str]) -> str:
        return found[0] if found["quoted"] is None else json.dumps(found["quoted"])

    dialect = "|".join([*quoted, _JSON_STRING, *bare])
    try:
        return load_json(
            regex.sub(dialect, as_json, text, flags=regex.DOTALL) if quoted or bare else text
        )
    except ValueError:
        if options.get("allow_non_json"):
            return _text(text, options)
        raise


def _inner(text: str, parser: Options | None) -> Any:
    return (
        text if parser is None else parse(text, parser.get("name", "text"), parser.get("args", {}))
    )


def _tags(text: str, options: Options) -> dict[str, Any]:
    values: dict[str, list[Any]] = {}
    chooser = options.get("value_parser_by")
    pattern, seconds = options["tag_pattern"], limits.TEMPLATE_SECONDS
    for found in regex.finditer(pattern, text, regex.DOTALL, timeout=seconds):
        parser = options.get("value_parser")
        if chooser:
            parser = chooser["parsers"].get(found[chooser["group"]], parser)
        value = _inner(found.groupdict().get("value") or "", parser)
        values.setdefault(found["key"], []).append(value)
    merges = options.get("merge_duplicates")
    return {key: each if merges and len(each) > 1 else each[-1] for key, each in values.items()}


def _lines(text: str, options: Options) -> dict[str, Any]:
    lines = (_text(line, options) for line in text.split(options.get("line_sep", "\n")))
    pairs = (line.partition(options.get("kv_sep", ":")) for line in lines)
    return {
        _text(key, options): _inner(_text(value, options), options.get("value_parser"))
        for key, separator, value in pairs
        if separator
    }


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_CONSTANTS[node.id]) if node.id in _CONSTANTS else node


def _literal(node: ast.expr) -> Any:
    return load_json(json.dumps(ast.literal_eval(_JsonConstants().visit(node))))


def _python_calls(text: str, options: Options) -> list[dict[str, Any]]:
    """Read, never run. Names are hidden first, since `from` and `get-time` are not Python."""
    names: list[str] = []

    def hide(found: regex.Match[str]) -> str:
        if found["name"] is None:
            return found[0].replace("\n", "\\n")
        names.append(found["name"])
        return f"_{len(names) - 1}"

    pattern = rf"{_JSON_STRING}|'(?:[^'\\]|\\.)*'|(?P<name>[A-Za-z_][\w.-]*)(?=\s*[(=])"
    listed = ast.parse(regex.sub(pattern, hide, text.strip()), mode="eval").body
    calls = []
    for call in listed.elts if isinstance(listed, ast.List) else [listed]:
        if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name) or call.args:
            raise ValueError("not a call with keywords")
        arguments = {
            names[int((each.arg or "")[1:])]: _literal(each.value) for each in call.keywords
        }
        calls.append({"name": names[int(call.func.id[1:])], "arguments": arguments})
    return calls


PARSERS: dict[str, Callable[[str, Options], Any]] = {
    "text": _text,
    "int": lambda text, _: int(text),
    "float": lambda text, _: float(text),
    "bool": lambda text, _: text.strip().lower() in ("true", "1"),
    "json": _json,
    "xml-inline": _tags,
    "kv-lines": _lines,
    "python-call-list": _python_calls,
}
# Whatever a model's reply or a checkpoint's options can cause in the readers above.
_FAILURES = (
    LookupError,
    TypeError,
    AttributeError,
    SyntaxError,
    RecursionError,
    MemoryError,
    TimeoutError,
    regex.error,
)


def parse(text: str, parser: str, options: Options) -> Any:
    try:
        return PARSERS[parser](text, options)
    except _FAILURES as error:
        raise ValueError(repr(error)) from None


def transformed(shape: Any, scope: Mapping[str, Any]) -> Any:
    """The shape, with each "{name.key}" in it looked up."""
    if isinstance(shape, dict):
        return {key: transformed(value, scope) for key, value in shape.items()}
    if isinstance(shape, list):
        return [transformed(value, scope) for value in shape]
    if not isinstance(shape, str) or not (found := _PLACEHOLDER.fullmatch(shape)):
        return shape
    value: Any = scope
    for key in found[1].split("."):
        if not isinstance(value, Mapping) or key not in value:
            raise ValueError(f"{shape} is missing")
        value = value[key]
    return value


def types_of(schema: Any, root: Any = None, depth: int = 0) -> set[str]:
    """The JSON types that a schema names. `root` holds what it refers to."""
    if not isinstance(schema, dict) or depth > 8:
        return set()
    named = schema.get("type")
    types = {
        each for each in (named if isinstance(named, list) else [named]) if isinstance(each, str)
    }
    others = [
        each
        for key in ("anyOf", "oneOf", "allOf")
        if isinstance(schema.get(key), list)
        for each in schema[key]
    ]
    if isinstance(reference := schema.get("$ref"), str):
        with suppress(LookupError, TypeError):
            target = root
            for key in reference.split("/")[1:]:
                target = target[key]
            others.append(target)
    return types.union(
        *(types_of(each, root, depth + 1) for each in others),
        ["null"] if schema.get("nullable") else [],
    )


def as_typed(text: str, types: set[str]) -> Any:
    """An argument that was written as bare text, as one of the types of its schema if it can be."""
    if (
        "boolean" in types
        and text.strip().lower() in ("true", "false", "1", "0")
        and not types & {"integer", "number"}
    ):
        return text.strip().lower() in ("true", "1")
    for read in (load_json, lambda own: _literal(ast.parse(own.strip(), mode="eval").body)):
        with suppress(ValueError, *_FAILURES):
            value = read(text)
            if "integer" in types and isinstance(value, float) and value.is_integer():
                return int(value)
            named = (name for name in types if isinstance(value, _JSON_TYPES.get(name, ())))
            if any(name == "boolean" or not isinstance(value, bool) for name in named):
                return value
    return text
