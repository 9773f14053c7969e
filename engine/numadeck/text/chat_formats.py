"""Chat formats of the families that define theirs in code, and one for models without any."""

from collections.abc import Sequence
from dataclasses import dataclass

from numadeck.errors import PromptError
from numadeck.monitor import Monitor
from numadeck.text.messages import Message
from numadeck.text.model_text import ChatFormat
from numadeck.text.piece_tokenizers import PieceTokenizer
from numadeck.text.tokenizer import Tokenizer


class Transcript(ChatFormat):
    """Lines of "User: …" and "Assistant: …", which a base model can continue."""

    stop_strings = ("\nUser:",)

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._warned = False

    def encode(self, messages: Sequence[Message], reply: bool, monitor: Monitor) -> list[int]:
        if not self._warned:
            monitor.warn("This model has no chat template, so it continues a plain transcript.")
            self._warned = True
        lines = [f"{turn['role'].capitalize()}: {turn['content'].strip()}\n" for turn in messages]
        text = "".join(lines) + ("Assistant:" if reply else "")
        return [*self._tokenizer.prefix_ids, *self._tokenizer.encode(text, add_special=False)]


@dataclass
class QwenChat(ChatFormat):
    tokenizer: PieceTokenizer

    def encode(self, messages: Sequence[Message], reply: bool, monitor: Monitor) -> list[int]:
        if messages[0]["role"] != "system":
            messages = [{"role": "system", "content": "You are a helpful assistant."}, *messages]
        plain, marked = self.tokenizer.encode_plain, self.tokenizer.encode
        ids: list[int] = []
        for turn in messages:
            ids += marked("<|im_start|>") + plain(turn["role"]) + plain("\n")
            ids += plain(turn["content"]) + marked("<|im_end|>\n")
        return ids + (marked("<|im_start|>assistant\n") if reply else [])


@dataclass
class GlmRounds(ChatFormat):
    """ChatGLM2. It has no system role, so such text goes before the first round."""

    tokenizer: PieceTokenizer

    def encode(self, messages: Sequence[Message], reply: bool, monitor: Monitor) -> list[int]:
        text, rounds = "", 0
        for turn in messages:
            if _role(turn, "system", "user", "assistant") == "user":
                rounds += 1
                text += f"[Round {rounds}]\n\n问：{turn['content']}\n\n答："
            else:
                text += f"{turn['content']}\n\n"
        return [*self.tokenizer.prefix_ids, *self.tokenizer.encode_plain(text)]


@dataclass
class GlmRoles(ChatFormat):
    """ChatGLM3 and GLM-4."""

    tokenizer: PieceTokenizer

    def encode(self, messages: Sequence[Message], reply: bool, monitor: Monitor) -> list[int]:
        plain = self.tokenizer.encode_plain
        ids = list(self.tokenizer.prefix_ids)
        for turn in messages:
            role = _role(turn, "system", "user", "assistant", "observation")
            ids += self._mark(role) + plain("\n") + plain(turn["content"])
        return ids + (self._mark("assistant") if reply else [])

    def _mark(self, role: str) -> list[int]:
        return self.tokenizer.encode(f"<|{role}|>", add_special=False)


@dataclass
class BaichuanChat(ChatFormat):
    tokenizer: Tokenizer
    user_id: int
    assistant_id: int

    def encode(self, messages: Sequence[Message], reply: bool, monitor: Monitor) -> list[int]:
        marks = {"system": [], "user": [self.user_id], "assistant": [self.assistant_id]}
        ids: list[int] = []
        for turn in messages:
            ids += marks[_role(turn, *marks)]
            ids += self.tokenizer.encode(turn["content"], add_special=False)
        return ids + (marks["assistant"] if reply else [])


def _role(message: Message, *known: str) -> str:
    role: str = message["role"]
    if role not in known:
        raise PromptError(f"This model has no role {role!r}.", f"Use {', '.join(known)}.")
    return role


@dataclass
class Prefaced(ChatFormat):
    """Puts example messages before a conversation, and a system prompt if it has none."""

    inner: ChatFormat
    system: str
    examples: Sequence[Message]

    def __post_init__(self) -> None:
        self.stop_strings = self.inner.stop_strings

    def prefaced(self, messages: Sequence[Message]) -> list[Message]:
        is_wanted = self.system and messages[0]["role"] != "system"
        system = [{"role": "system", "content": self.system}] if is_wanted else []
        return [*system, *self.examples, *messages]

    def encode(self, messages: Sequence[Message], reply: bool, monitor: Monitor) -> list[int]:
        return self.inner.encode(self.prefaced(messages), reply, monitor)
