"""The flags of `run` that ask for tools, a shape or a degree of reasoning."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from numadeck.cli.exits import UsageError, checking_flags
from numadeck.settings.chat import ChatOptions, parse_chat_options
from numadeck.text_files import read_text_file


def _flag(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help, rich_help_panel="Reply")


Tools = Annotated[Path | None, _flag("FILE", "A JSON list of tools, as OpenAI defines them.")]
ToolChoice = Annotated[str | None, _flag("CHOICE", "auto, none, required or a tool's name.")]
JsonSchema = Annotated[Path | None, _flag("FILE", "The reply is JSON that fits this schema.")]
Regex = Annotated[str | None, _flag("PATTERN", "The reply matches this regular expression.")]
Grammar = Annotated[Path | None, _flag("FILE", "The reply follows this Lark or GBNF grammar.")]
Effort = Annotated[str | None, _flag("EFFORT", "none, low, medium or high.")]
TemplateValues = Annotated[str | None, _flag("JSON", "Variables for the chat template.")]
ReplyStart = Annotated[str | None, _flag("TEXT", "The reply goes on from this text.")]
Suffix = Annotated[str, _flag("TEXT", "With --raw: fill in between the prompt and this text.")]


def read_chat_flags(
    tools: Path | None,
    shapes: tuple[Path | None, str | None, Path | None],
    template_values: str | None,
    **plain: object,
) -> ChatOptions:
    """`shapes` are a schema, a pattern and a grammar."""
    schema, regex, grammar = shapes
    if sum(each is not None for each in shapes) > 1:
        raise UsageError(
            "A reply has one shape.", "Give one of --json-schema, --regex and --grammar."
        )
    given = dict(plain)
    if tools:
        given["tools"] = _json(read_text_file(tools)[0], str(tools))
    if template_values:
        given["chat_template_kwargs"] = _json(template_values, "--chat-template-kwargs")
    if schema:
        given["response_format"] = {
            "type": "json_schema",
            "schema": _json(read_text_file(schema)[0], str(schema)),
        }
    elif grammar:
        given["response_format"] = {"type": "grammar", "grammar": read_text_file(grammar)[0]}
    elif regex is not None:
        given["response_format"] = {"type": "regex", "regex": regex}
    with checking_flags():
        return parse_chat_options(given)


def _json(text: str, source: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{source} is not JSON: {error}.", "Correct it.") from None
