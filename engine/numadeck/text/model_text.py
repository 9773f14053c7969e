"""Everything that a checkpoint says about text."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from numadeck.errors import PromptError
from numadeck.monitor import Monitor
from numadeck.text.tokenizer import Tokenizer

Message = Mapping[str, Any]  # At least "role" and "content".

_MEDIA = {"image": "an image", "video": "a video", "audio": "sound"}


def refuse_media(message: Message, subject: str) -> None:
    """Multimodal checkpoints load, so people will try."""
    content = message.get("content")
    parts = (
        [part for part in content if isinstance(part, Mapping)] if isinstance(content, list) else []
    )
    kinds = [str(part.get("type")) for part in parts] + [key for key in message if message[key]]
    for mark, medium in _MEDIA.items():
        if any(mark in str(kind) for kind in kinds):
            raise PromptError(
                f"{subject} holds {medium}, but numadeck runs only the text side of a model.",
                "Leave it out, or describe it in words.",
            )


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

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise self._no_tokenizer()
        return self.tokenizer

    def encode_chat(
        self,
        messages: Sequence[Message],
        reply: bool = True,
        monitor: Monitor | None = None,
        context: int | None = None,
    ) -> list[int]:
        if self.chat_format is None:
            raise self._no_tokenizer()
        if not messages:
            raise PromptError("The conversation is empty.", "Give at least one message.")
        for number, message in enumerate(messages, 1):
            if isinstance(message, Mapping):
                refuse_media(message, f"Message {number}")
            if not isinstance(message, Mapping) or not all(
                isinstance(message.get(key), str) for key in ("role", "content")
            ):
                raise PromptError(
                    f"Message {number} is malformed.", 'Give each a "role" and a "content" as text.'
                )
        if context is not None:
            contents = "".join(message["content"] for message in messages)
            self.require_tokenizer().check_room(contents, context)
        return self.chat_format.encode(messages, reply, monitor or Monitor())

    def _no_tokenizer(self) -> PromptError:
        return PromptError(
            self.tokenizer_problem,
            "Put its tokenizer files beside the weights. Benchmarks and logits work without them.",
        )
