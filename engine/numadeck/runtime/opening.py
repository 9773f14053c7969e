"""Checks prompts, and makes them ready for any number of replies."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from numadeck.errors import PromptError
from numadeck.monitor import Monitor
from numadeck.runtime.decoding import Constraint, require_room_for_reply
from numadeck.runtime.sequences import common_prefix
from numadeck.settings.chat import ChatOptions, Shape
from numadeck.text.marks import infill_marks
from numadeck.text.messages import Message
from numadeck.text.model_text import ModelText
from numadeck.text.prompting import ChatPrompt, Prompter

if TYPE_CHECKING:
    from numadeck.runtime.masking import Masker

_NEXT_TURN = ({"role": "assistant", "content": "Yes."}, {"role": "user", "content": "And?"})


class Opening(NamedTuple):
    tokens: list[int]
    chat: ChatPrompt | None = None
    constrain: Callable[[], Constraint] | None = None
    branch_at: int = 0  # How many of the tokens the next turn's prompt will begin with.


class Opener:
    def __init__(self, text: ModelText, context: int, is_recurrent: bool) -> None:
        self._text, self._context, self._is_recurrent = text, context, is_recurrent
        self.prompter = Prompter(text)

    @cached_property
    def _masker(self) -> "Masker":
        from numadeck.runtime.masking import Masker

        return Masker(self._text.require_tokenizer(), self._text.stop_ids)

    def chat(self, messages: Sequence[Message], options: ChatOptions, monitor: Monitor) -> Opening:
        prompter = self.prompter
        prompt = prompter.prompt(messages, options, monitor, self._context)
        if isinstance(prompt.text, str):  # Tools and their calls can be the larger part.
            self._text.require_tokenizer().check_room(prompt.text, self._context)
        require_room_for_reply(tokens := prompter.tokens(prompt), self._context)
        constrain, branch_at = None, 0
        if options.needs_grammar:
            constrain = self._masker.for_chat(prompt, options, prompter.style.thoughts)
        # A template may drop a reply's reasoning, and the marks that open it, from later turns.
        # Recurrent state cannot go back there, so it needs a snapshot.
        if self._is_recurrent and not options.continue_final_message:
            with suppress(PromptError):
                later = prompter.prompt([*messages, *_NEXT_TURN], options, monitor, None)
                branch_at = common_prefix(tokens, prompter.tokens(later), len(tokens))
        return Opening(tokens, prompt, constrain, branch_at)

    def text(self, tokens: list[int], shape: Shape | None, suffix: str) -> Opening:
        tokens = self._around(tokens, suffix) if suffix else tokens
        require_room_for_reply(tokens, self._context)
        return Opening(tokens, constrain=self._masker.for_text(shape) if shape else None)

    def count(
        self, messages: Sequence[Message], options: ChatOptions, monitor: Monitor
    ) -> tuple[int, bool]:
        """The tokens of a prompt that may be too long, and whether the count is exact."""
        text = self.prompter.prompt(messages, options, monitor, None).text
        return (
            self._text.require_tokenizer().count(text)
            if isinstance(text, str)
            else (len(text), True)
        )

    def _around(self, tokens: list[int], suffix: str) -> list[int]:
        tokenizer = self._text.require_tokenizer()

        def token_id(spelling: str) -> int | None:
            spelled = tokenizer.encode(spelling, add_special=False)  # Qwen's are not special.
            is_one = len(spelled) == 1 and tokenizer.spelling(spelled[0]) == spelling
            return spelled[0] if is_one else tokenizer.token_id(spelling)

        if (marks := infill_marks(token_id)) is None:
            raise PromptError(
                "This model has no tokens for filling in between a prompt and a suffix.",
                "Leave the suffix out, or load a code model.",
            )
        tokenizer.check_room(suffix, self._context)
        start = common_prefix(tokens, list(tokenizer.prefix_ids), len(tokens))
        after = tokenizer.encode(suffix, add_special=False)
        return [*tokens[:start], marks[0], *tokens[start:], marks[1], *after, marks[2]]
