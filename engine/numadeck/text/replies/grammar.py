"""The grammar of a whole reply: its reasoning, and then a shaped text or tool calls."""

import re

from llguidance.gbnf_to_lark import any_to_lark

from numadeck.settings.chat import ChatOptions, Json, Shape, check_size
from numadeck.text.prompting import ChatPrompt
from numadeck.text.replies.arguments import Arguments, Fault
from numadeck.text.replies.call_formats import CallFormat
from numadeck.text.replies.lark import Lark, as_pattern, cannot_enforce
from numadeck.text.replies.thoughts import Thoughts

_FIRST_MARK = re.compile(r"<[^>]*>|\[[^\]]*\]|.*?(?=\{name\})", re.DOTALL)


def shaped(lark: Lark, shape: Shape) -> str:
    if shape.kind == "json_schema":
        return lark.json(shape.source)
    if shape.kind == "regex":
        return lark.lark(f"start: {as_pattern(shape.source)}")
    try:
        return lark.lark(any_to_lark(shape.source))
    except Exception as error:  # The converter raises plain exceptions.
        raise cannot_enforce("The grammar", str(error), "response_format") from None


def reply_grammar(
    lark: Lark, prompt: ChatPrompt, options: ChatOptions, thoughts: Thoughts | None, fault: Fault
) -> str:
    shape, functions = options.shape, options.called_tools()
    answer = lark.literal(thoughts.answer) if thoughts else ""
    is_exact = shape is not None and shape.kind != "json_schema"
    thought = ""
    if thoughts and prompt.thinking == "begun":
        thought = lark.until(thoughts.close)
    elif thoughts and prompt.thinking == "free":
        thought = f"({lark.literal(thoughts.open)} {lark.until(thoughts.close)})?"
    space, bodies = "" if is_exact or answer else lark.SPACE, []
    if not options.requires_call:
        bodies.append(
            f"{answer} {space} {shaped(lark, shape)}" if shape else f"{answer} {lark.TEXT}"
        )
    if functions:
        if prompt.calls is None:
            raise cannot_enforce(
                "A tool call", "this model's format for it is not known", "tool_choice"
            )
        calls = _Calls(lark, prompt.calls, fault)
        follows_text = not (options.requires_call or shape or answer)
        bodies.append(calls.rule(functions, options.parallel_tool_calls, space, follows_text))
    return lark.finish(f"{thought} ({' | '.join(bodies)})")


class _Calls:
    def __init__(self, lark: Lark, calls: CallFormat, fault: Fault) -> None:
        self._lark, self._format, self._fault = lark, calls, fault

    def rule(self, functions: list[Json], repeats: bool, space: str, follows_text: bool) -> str:
        lark, own = self._lark, self._format
        check_size([each.get("parameters") for each in functions], "tools")
        head, _, after_name = own.head.partition("{name}")
        named = lark.rule(
            " | ".join(
                f"{lark.literal(f['name'] + after_name)} {self._arguments(f)}" for f in functions
            )
        )
        call = f"{named} {lark.literal(own.tail)}"
        opening = f"{space} {lark.literal(own.before + head)}"
        if follows_text and (found := _FIRST_MARK.match(own.before + own.head)):
            opening = f"{lark.until(found[0])} {lark.literal((own.before + head)[found.end() :])}"
        more = (
            f"({lark.literal(own.between + head)} {call})*"
            if repeats and own.between is not None
            else ""
        )
        return f"{opening} {call} {more} {lark.literal(own.after)}"

    def _arguments(self, function: Json) -> str:
        return Arguments(self._lark, self._format, function, self._fault).rule()
