"""The public face of a loaded model."""

from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import Any, Self, Unpack, cast

from numadeck.arrays import Floats
from numadeck.monitor import Monitor
from numadeck.protocol.results import LabelScore, Piece, Reward
from numadeck.runtime import tasks
from numadeck.runtime.runner import Runner
from numadeck.settings import Task
from numadeck.settings.chat import ChatKeywords, ChatOptions, parse_chat_options
from numadeck.settings.sampling import SamplingKeywords, parse_sampling


class _ChatAndSampling(ChatKeywords, SamplingKeywords, total=False):
    pass


class Model:
    """A model from `numadeck.load`. Threads may share it; their replies run together."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<numadeck.Model {self._runner.preview.name!r}, task {self.task}>"

    @property
    def task(self) -> Task:
        return self._runner.preview.summary.task

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its reply can have together."""
        return self._runner.context

    def chat(
        self, messages: Sequence[Mapping[str, Any]], **options: Unpack[_ChatAndSampling]
    ) -> Generator[Piece, None, None]:
        """Stream the reply to messages, each with a "role" and a "content"."""
        runner, given = self._runner, dict[str, Any](options)
        asked = parse_chat_options(
            {key: given.pop(key, None) for key in ChatOptions.__struct_fields__}
        )
        sampling = parse_sampling(cast(SamplingKeywords, given), runner.facts.sampling)
        return runner.reply(runner.open_chat(messages, Monitor(), asked), sampling, Monitor())

    def generate(
        self,
        prompt: str | Sequence[int],
        *,
        suffix: str = "",
        response_format: Mapping[str, Any] | None = None,
        **sampling: Unpack[SamplingKeywords],
    ) -> Generator[Piece, None, None]:
        """Stream the continuation of raw text or token ids, up to `suffix` if there is one."""
        runner, options = self._runner, parse_sampling(sampling, self._runner.facts.sampling)
        shape = parse_chat_options({"response_format": response_format}).shape
        return runner.reply(runner.open_text(prompt, shape, suffix), options, Monitor())

    def tokenize(self, text: str) -> list[int]:
        """The ids that `generate` would read, with any start token."""
        return self._runner.tokenize(text)

    def logits(self, tokens: Sequence[int]) -> Floats:
        """The head's outputs at every token, from an empty cache: [tokens, vocabulary]."""
        return tasks.logits(self._runner, tokens, Monitor())

    def embed(
        self, texts: str | Iterable[str | Sequence[int]], *, dimensions: int | None = None
    ) -> Floats:
        """A unit vector for one text, or [texts, hidden size] for several."""
        if isinstance(texts, str):
            return self.embed([texts], dimensions=dimensions).reshape(-1)
        return tasks.embed(self._runner, list(texts), Monitor(), dimensions)

    def classify(self, text: str | Sequence[int]) -> tuple[LabelScore, ...]:
        """Each label with its logit and probability, in the model's order."""
        return tasks.classify(self._runner, text, Monitor())

    def rerank(self, query: str, documents: Sequence[str]) -> Floats:
        """A score for each document, in their order. The higher, the better it answers."""
        return tasks.rerank(self._runner, query, documents, Monitor())

    def reward(self, text: str | Sequence[int]) -> Reward:
        """The reward head's score at every token."""
        return tasks.reward(self._runner, text, Monitor())

    def close(self) -> None:
        """Free the weights, the KV cache and the threads."""
        self._runner.close()
