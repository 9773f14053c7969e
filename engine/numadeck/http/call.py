"""What a route's function is given, on its request's own thread."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cached_property

from msgspec.structs import replace

from numadeck.http.request_log import RequestLog
from numadeck.http.switchboard import Switchboard
from numadeck.monitor import Monitor
from numadeck.protocol.results import Piece
from numadeck.protocol.server_report import ServedRequest
from numadeck.runtime.opening import Opening
from numadeck.runtime.runner import Runner
from numadeck.settings.chat import ChatOptions
from numadeck.settings.sampling import Sampling
from numadeck.text.messages import Message


@dataclass
class Call:
    model: str
    switchboard: Switchboard
    record: ServedRequest
    log: RequestLog
    monitor: Monitor
    separates_reasoning: bool
    leases: ExitStack

    @cached_property
    def runner(self) -> Runner:
        """Waits for the model if it has to be loaded."""
        runner = self.leases.enter_context(self.switchboard.lease(self.model, self.monitor))
        self.record.model = runner.name
        return runner

    @property
    def leased(self) -> Runner | None:
        return self.runner if "runner" in vars(self) else None

    def open_chat(self, messages: Sequence[Message], options: ChatOptions) -> Opening:
        if self.separates_reasoning:
            options = replace(options, separate_reasoning=True)
        return self.runner.open_chat(messages, self.monitor, options)

    def pieces(
        self, openings: Sequence[Opening], sampling: Sampling, repeats: int = 1
    ) -> Iterator[tuple[int, Piece]]:
        """Each reply's index with its next piece. Bad options fail here, before the first."""
        asked = [(each, _reseeded(sampling, at)) for each in openings for at in range(repeats)]
        replies, record = self.runner.replies(asked, self.monitor), self.record

        def counted() -> Iterator[tuple[int, Piece]]:
            with closing(replies):
                for index, piece in replies:
                    if piece.tokens and not record.generated_tokens:
                        self.log.note_first_token(record)
                    record.generated_tokens += len(piece.tokens)
                    if (stats := piece.stats) and index % repeats == 0:
                        record.prompt_tokens += stats.prompt_tokens
                        record.cached_tokens += stats.cached_tokens
                        record.first_token_s = stats.first_token_s
                        record.decode_tps = stats.decode_tps
                    yield index, piece

        return counted()


def _reseeded(sampling: Sampling, repeat: int) -> Sampling:
    """With one seed, all the choices for a prompt would be the same."""
    if sampling.seed is None:
        return sampling
    return replace(sampling, seed=(sampling.seed + repeat) % (1 << 64))
