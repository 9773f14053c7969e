"""Keeps a reply within a grammar, with llguidance."""

from collections.abc import Callable, Collection, Sequence
from functools import partial

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from numadeck.errors import PromptError
from numadeck.runtime.decoding import Constraint
from numadeck.runtime.sampling import TokenMask
from numadeck.settings.chat import ChatOptions, Json, Shape
from numadeck.text.prompting import ChatPrompt
from numadeck.text.replies.grammar import reply_grammar, shaped
from numadeck.text.replies.lark import Lark, cannot_enforce
from numadeck.text.replies.thoughts import Thoughts
from numadeck.text.tokenizer import Tokenizer

_LIMITS = LLParserLimits(verbose_errors=False)
_SHAPE_NAMES = {"json_schema": "The schema", "regex": "The pattern", "grammar": "The grammar"}


class _Vocabulary:
    """A tokenizer, as llguidance wants to see it."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, stop_tokens: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = min(stop_tokens)
        self.tokens = [tokenizer.token_bytes(token) for token in range(tokenizer.size)]
        self._special = tokenizer.special_ids.union(stop_tokens)
        self.special_token_ids = sorted(self._special)
        self._plain = {data: at for at, data in enumerate(self.tokens) if at not in self._special}

    def __call__(self, data: bytes) -> list[int]:
        """Tokens for exactly these bytes, though a tokenizer may add a space or normalize."""
        for lead in ("", "\n"):
            tokens = self._tokenizer.encode(lead + data.decode(), add_special=False)
            for skipped in range(3):
                rest = tokens[skipped:]
                spelled = b"".join(self.tokens[at] for at in rest)
                if spelled == data and self._special.isdisjoint(rest):
                    return rest
        return [
            self._plain[byte]
            for at in range(len(data))
            if (byte := data[at : at + 1]) in self._plain
        ]


class Masker:
    """Grammars are compiled on the caller's thread. The scheduler's only computes masks."""

    def __init__(self, tokenizer: Tokenizer, stop_tokens: Collection[int]) -> None:
        stops = sorted(token for token in stop_tokens if token < tokenizer.size)
        if not stops:
            raise PromptError(
                "This model has no token that ends a reply.", "Leave the format free."
            )
        self._tokenizer = tokenizer
        self._own = LLTokenizer(TokenizerWrapper(_Vocabulary(tokenizer, stops)), eos_token=stops)

    def for_chat(
        self, prompt: ChatPrompt, options: ChatOptions, thoughts: Thoughts | None
    ) -> Callable[[], Constraint]:
        grammar = reply_grammar(Lark(self._tokenizer), prompt, options, thoughts, self._fault)
        return self._compile(grammar, options.shape)

    def for_text(self, shape: Shape) -> Callable[[], Constraint]:
        lark = Lark(self._tokenizer)
        return self._compile(lark.finish(shaped(lark, shape)), shape)

    def _fault(self, schema: Json) -> str:
        lark = Lark(self._tokenizer)
        return LLMatcher.validate_grammar(lark.finish(lark.json(schema)), limits=_LIMITS)

    def _compile(self, grammar: str, shape: Shape | None) -> Callable[[], Constraint]:
        matcher = LLMatcher(self._own, grammar, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # The first is the slowest, and may show a limit.
        if reason := matcher.get_error() or "; ".join(matcher.get_grammar_warnings()):
            if shape is None:
                raise cannot_enforce("A tool's schema", reason, "tools")
            raise cannot_enforce(_SHAPE_NAMES[shape.kind], reason, "response_format")
        return partial(_Mask, matcher)


class _Mask:
    """Only tokens that were really drawn reach it, so drafts need no rollback."""

    def __init__(self, fresh: LLMatcher) -> None:
        self._matcher, self._count = fresh.deep_copy(), 0

    def __call__(self, reply: Sequence[int]) -> TokenMask:
        self._matcher.consume_tokens(list(reply[self._count :]))
        self._count = len(reply)
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.int32)
        if reason := self._matcher.get_error():
            raise cannot_enforce("The reply's format", reason, "response_format")
        return mask
