"""Everything that a checkpoint says about text."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from numadeck.errors import PromptError
from numadeck.monitor import Monitor
from numadeck.text.messages import Message, for_template
from numadeck.text.replies.declaration import Declaration
from numadeck.text.tokenizer import Tokenizer


class ChatFormat(ABC):
    stop_strings: tuple[str, ...] = ()  # Text that ends a reply in this format.

    @abstractmethod
    def encode(self, messages: Sequence[Message], reply: bool, monitor: Monitor) -> list[int]:
        """Ids for a conversation, ending with the opening of a `reply` if asked."""


@dataclass(frozen=True, slots=True)
class ModelText:
    tokenizer: Tokenizer | None = None
    chat_format: ChatFormat | None = None  # Present whenever the tokenizer is.
    stop_ids: frozenset[int] = frozenset()
    stop_strings: tuple[str, ...] = ()
    # Those of temperature, top_k, top_p, min_p, repetition_penalty, max_tokens and seed given.
    sampling_defaults: Mapping[str, float] = field(default_factory=dict)
    tokenizer_problem: str = "This model has no tokenizer."
    suppressed_ids: frozenset[int] = frozenset()  # Never chosen.
    response_template: Declaration | None = None

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise self._no_tokenizer()
        return self.tokenizer

    def encode_chat(
        self,
        messages: Sequence[Message],
        reply: bool = True,
        monitor: Monitor | None = None,
    ) -> list[int]:
        if self.chat_format is None:
            raise self._no_tokenizer()
        return self.chat_format.encode(for_template(messages), reply, monitor or Monitor())

    def _no_tokenizer(self) -> PromptError:
        return PromptError(
            self.tokenizer_problem,
            "Put its tokenizer files beside the weights. Benchmarks and logits work without them.",
        )
