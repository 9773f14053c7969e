"""A request that gives each token of a prompt its log-probability."""

from collections.abc import Sequence

from numadeck.backends.batch import Output
from numadeck.protocol.results import TokenLogprob
from numadeck.runtime.requests import Request
from numadeck.runtime.streaming import describe_token
from numadeck.text.tokenizer import Tokenizer


class Scoring(Request[list[TokenLogprob]]):
    """From the second token on. It keeps no logits, which for a long prompt take gigabytes."""

    def __init__(self, tokens: Sequence[int], tokenizer: Tokenizer, alternatives: int) -> None:
        super().__init__(tokens)
        self._tokenizer, self._alternatives = tokenizer, alternatives
        self._scored: list[TokenLogprob] = []

    @property
    def skippable(self) -> int:
        return len(self._scored)

    def logit_rows(self, position: int, count: int) -> Sequence[int]:
        return range(max(self.skippable - position, 0), min(count, len(self.tokens) - 1 - position))

    def absorb(self, position: int, inputs: list[int], output: Output) -> int:
        for row in output.logits:
            token = self.tokens[len(self._scored) + 1]
            scores = row[: max(self._tokenizer.size, token + 1)]
            self._scored.append(describe_token(self._tokenizer, token, scores, self._alternatives))
        self.is_done = position + len(inputs) == len(self.tokens)
        return len(inputs)

    def deliver(self) -> None:
        if self.is_done:
            self._send(self._scored)
