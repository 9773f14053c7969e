"""From messages and options to a prompt, and to what is needed for reading its reply."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from numadeck.errors import PromptError
from numadeck.monitor import Monitor
from numadeck.settings.chat import ChatOptions, Json
from numadeck.text.chat_formats import Prefaced
from numadeck.text.messages import Message, for_template
from numadeck.text.model_text import ModelText
from numadeck.text.replies.call_formats import HERMES, CallFormat
from numadeck.text.replies.declaration import Declaration
from numadeck.text.replies.parser import ReplyParser
from numadeck.text.replies.style import ReplyStyle
from numadeck.text.replies.thoughts import THINK
from numadeck.text.template import TemplateChat
from numadeck.text.tool_support import ToolSupport, as_listed

# Whether a prompt has begun the model's reasoning, has ended it, or leaves it to the model.
Thinking = Literal["begun", "over", "free"]

_HELLO = [{"role": "user", "content": "Hi"}]
_END_OF_TEXT = "NUMADECK_END_OF_TEXT"
_HAS_SWITCH = re.compile("thinking|reasoning_effort").search
_PROBED_EFFORTS = ("none", "low", "medium", "high")


@dataclass(frozen=True)
class ChatPrompt:
    text: str | list[int]  # A format that is written in code gives its tokens at once.
    thinking: Thinking = "free"
    calls: CallFormat | None = None
    declaration: Declaration | None = None  # None leaves the reply in one piece.
    lead: str = ""
    tools: Json | None = None

    def parser(self) -> ReplyParser | None:
        if self.declaration is None:
            return None
        return ReplyParser(self.declaration, self.lead, self.tools or {})


class Prompter:
    def __init__(self, text: ModelText) -> None:
        self._text, self._tokenizer = text, text.require_tokenizer()
        chat = text.chat_format
        self._preface = chat if isinstance(chat, Prefaced) else None
        chat = self._preface.inner if self._preface else chat
        self._template = chat if isinstance(chat, TemplateChat) else None
        self._has_told = False

    @cached_property
    def style(self) -> ReplyStyle:
        def has_token(spelling: str) -> bool:
            tokens = self._tokenizer.encode(spelling, add_special=False)
            return any(self._tokenizer.spelling(token) == spelling for token in tokens)

        source = self._template.source if self._template else ""
        return ReplyStyle.of(source, has_token, self._text.response_template)

    @cached_property
    def _support(self) -> ToolSupport:
        template, style = self._template, self.style
        if template is None:
            return ToolSupport()

        def can_read(call: str) -> bool:
            return bool(style.stated or (style.calls and (not call or style.calls.is_in(call))))

        return ToolSupport.probe(
            lambda said, tools: template.render(said, True, Monitor(), {"tools": tools}), can_read
        )

    def efforts(self, monitor: Monitor) -> tuple[tuple[str, ...], str | None]:
        """The degrees of reasoning that the template tells apart, and its own choice."""
        template, prompts = self._template, dict[str, str]()
        if template is None or not _HAS_SWITCH(template.source):
            return (), None
        for effort in (*_PROBED_EFFORTS, None):
            try:
                prompt = template.render(_HELLO, True, monitor, self._effort_variables(effort))
            except PromptError:
                prompt = ""
            if effort and prompt:
                prompts[prompt] = effort
        return (tuple(prompts.values()), prompts.get(prompt)) if len(prompts) > 1 else ((), None)

    def prompt(
        self,
        messages: Sequence[Message],
        options: ChatOptions,
        monitor: Monitor,
        context: int | None,
    ) -> ChatPrompt:
        said, style = for_template(messages), self.style
        if self._preface and self._template:
            said = for_template(self._preface.prefaced(said))
        if context is not None:
            self._tokenizer.check_room("".join(each["content"] for each in said), context)
        tools = [as_listed(each) for each in options.tools if options.tool_choice != "none"]
        variables = self._effort_variables(options.reasoning_effort) | options.chat_template_kwargs
        asked: CallFormat | None = None
        if tools or any(each.get("tool_calls") for each in said):
            support = self._support
            said = support.adapt(said, tools, style.calls or HERMES)
            if support.lists_tools:
                variables |= {"tools": tools or None}
            elif tools:
                asked = style.calls or HERMES
                self._tell_of_generic_format(monitor)
        prompt = (
            self._continuation(said, variables, monitor)
            if options.continue_final_message
            else self._opening(said, variables, monitor)
        )
        if not options.divides_reply:
            return replace(prompt, lead="")
        shape = options.shape
        declaration = style.declaration(asked, strips=shape is None or shape.kind == "json_schema")
        return replace(
            prompt,
            calls=asked or style.calls,
            declaration=declaration,
            lead=_after_anchor(declaration, prompt),
            tools={each["function"]["name"]: each["function"]["parameters"] for each in tools},
        )

    def tokens(self, prompt: ChatPrompt) -> list[int]:
        if isinstance(prompt.text, str):  # The template writes BOS where the model wants one.
            return self._tokenizer.encode(prompt.text, add_special=False)
        return prompt.text

    def _opening(self, said: list[Json], variables: Json, monitor: Monitor) -> ChatPrompt:
        if self._template is None:
            return ChatPrompt(self._text.encode_chat(said, monitor=monitor))
        text = self._template.render(said, True, monitor, variables)
        marks = self.style.thoughts or THINK
        if text.rstrip().endswith(marks.open):
            return ChatPrompt(text, "begun", lead=text[text.rindex(marks.open) :])
        is_closed = text.rstrip().endswith(marks.close) and not marks.can_recur
        is_off = variables.get("enable_thinking") is False
        return ChatPrompt(text, "over" if is_closed or is_off else "free")

    def _continuation(self, said: list[Json], variables: Json, monitor: Monitor) -> ChatPrompt:
        *earlier, last = said
        if last["role"] != "assistant" or last.get("tool_calls") or not earlier:
            raise PromptError(
                "There is no reply to continue.", "End the conversation with the assistant's text."
            )
        content, reasoning = last["content"], last.get("reasoning_content")
        marks = self.style.thoughts or THINK
        if self._template and content and not reasoning:
            marked = [*earlier, last | {"content": content + _END_OF_TEXT}]
            text, found, _ = self._template.render(marked, False, monitor, variables).rpartition(
                _END_OF_TEXT
            )
            if found:
                return ChatPrompt(text, "over", lead=content)
        # Templates drop or close a message's reasoning, so it is written as the model wrote it.
        opening, written = self._opening(earlier, variables, monitor), ""
        if reasoning and opening.thinking != "over":
            written = reasoning if opening.thinking == "begun" else f"{marks.open}\n{reasoning}"
        if content:
            is_open = bool(written) or opening.thinking == "begun"
            written += (
                (marks.close if is_open else "") + (marks.answer or "\n\n" * is_open) + content
            )
        if isinstance(opening.text, str):
            return replace(opening, text=opening.text + written, lead=opening.lead + written)
        more = self._tokenizer.encode(written, add_special=False)
        return replace(opening, text=[*opening.text, *more], lead=written)

    def _effort_variables(self, effort: str | None) -> Json:
        """Under each of the names that templates use."""
        if effort is None:
            return {}
        source, is_on = self._template.source if self._template else "", effort != "none"
        if effort not in ("low", "medium", "high") and not re.search(f"['\"]{effort}['\"]", source):
            effort = "low" if effort in ("none", "minimal") else "high"
        return {"enable_thinking": is_on, "thinking": is_on, "reasoning_effort": effort}

    def _tell_of_generic_format(self, monitor: Monitor) -> None:
        if not self._has_told:
            self._has_told = True
            monitor.warn(
                "This model's chat template has no tool format that numadeck knows, so tools are "
                "described to it in a plain generic one."
            )


def _after_anchor(declaration: Declaration, prompt: ChatPrompt) -> str:
    if declaration.anchor is None or not isinstance(prompt.text, str):
        return prompt.lead
    return declaration.anchor.after_last(prompt.text) or prompt.lead
