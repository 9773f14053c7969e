"""The commands behind the chat: replies as they grow, and counts of tokens."""

import math
import time
from bisect import bisect_left
from collections.abc import Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait

from msgspec.structs import replace

from numadeck.protocol import commands, events
from numadeck.protocol.events import Result
from numadeck.protocol.results import Piece, ReplyStats, TokenLogprob, TokenNote
from numadeck.runtime.meter import ReplyMeter
from numadeck.runtime.opening import Opening
from numadeck.runtime.runner import Runner
from numadeck.service.job import Job
from numadeck.service.state import EngineState
from numadeck.service.workbench import recorder_for
from numadeck.settings.sampling import Sampling


def chat(state: EngineState, job: Job, command: commands.Chat) -> Result:
    names = (command.model, command.rival) if command.rival else (command.model,)
    lanes = [
        _Lane(runner, runner.open_chat(command.messages, job, command.options), job, at)
        for at, runner in enumerate(map(state.models.require, names))
    ]
    arguments = command.sampling, command.alternatives, command.is_recorded
    if len(lanes) == 1:
        return lanes[0].relay(*arguments)
    with ThreadPoolExecutor(len(lanes)) as threads:
        replies = [threads.submit(lane.relay, *arguments) for lane in lanes]
        for ended in wait(replies, return_when=FIRST_EXCEPTION).done:
            if error := ended.exception():
                job.cancel()
                raise error
    return replies[0].result()


def generate(state: EngineState, job: Job, command: commands.Generate) -> Result:
    runner = state.models.require(command.model)
    return _Lane(runner, runner.open_text(command.prompt), job, 0).relay(
        command.sampling, None, True
    )


def count_text(state: EngineState, job: Job, command: commands.CountText) -> Result:
    return events.Counted(*state.models.require().text.require_tokenizer().count(command.text))


def count_tokens(state: EngineState, job: Job, command: commands.CountTokens) -> Result:
    runner, messages = state.models.require(), command.messages
    first = int(messages[0]["role"] == "system")

    def count(dropped: int) -> tuple[int, bool]:
        job.check()
        kept = (*messages[:first], *messages[first + 2 * dropped :])
        return runner.opener.count(kept, command.options, job)

    tokens, is_exact = count(0)
    turns = (len(messages) - first) // 2
    if tokens <= command.most:
        return events.Counted(tokens, is_exact)
    if not turns or count(turns)[0] > command.most:
        return events.Counted(tokens, is_exact, None)
    surplus = bisect_left(range(turns), True, lo=1, key=lambda n: count(n)[0] <= command.most)
    return events.Counted(tokens, is_exact, surplus)


class _Lane:
    def __init__(self, runner: Runner, opening: Opening, job: Job, number: int) -> None:
        self._runner, self._opening, self._job, self._number = runner, opening, job, number
        self._decoder = runner.text.require_tokenizer().stream(opening.tokens)
        self._unspelled = 0.0  # The log-probability of a character's first bytes.

    def relay(
        self, sampling: Sampling, alternatives: int | None, is_recorded: bool
    ) -> events.Replied:
        runner, job, meter = self._runner, self._job, ReplyMeter()
        noted = sampling if alternatives is None else replace(sampling, logprobs=alternatives)
        reply = runner.reply(self._opening, noted, job, meter)
        texts, logprobs = list[str](), list[TokenLogprob]()
        stats = ReplyStats("length", len(self._opening.tokens), 0, 0, 0.0, 0.0, 0.0)
        before, is_reasoning = time.perf_counter(), False
        for piece in recorder_for(job).reply(runner, reply, meter) if is_recorded else reply:
            seconds, before = time.perf_counter() - before, time.perf_counter()
            stats = piece.stats or replace(
                stats,
                generated_tokens=stats.generated_tokens + len(piece.tokens),
                first_token_s=stats.first_token_s or seconds,
                decode_tps=meter.totals.decode_tps or 0.0,
            )
            is_reasoning = bool(piece.reasoning) or (is_reasoning and not piece.text)
            job.say(
                events.Text(
                    piece.text,
                    len(piece.tokens),
                    piece.reasoning,
                    seconds if is_reasoning and texts else 0.0,
                    () if alternatives is None else tuple(self._notes(piece)),
                    self._number,
                    stats,
                    piece.stats is not None,
                )
            )
            texts.append(piece.text)
            logprobs += piece.logprobs if alternatives is None else ()
        return events.Replied("".join(texts), stats, tuple(logprobs))

    def _notes(self, piece: Piece) -> Iterator[TokenNote]:
        """A step's tokens were all drafted, except for the last."""
        for count, each in enumerate(piece.logprobs, 1):
            self._unspelled += each.logprob
            if text := self._decoder.push(each.token):
                others = tuple((other.text, _chance(other.logprob)) for other in each.alternatives)
                yield TokenNote(text, _chance(self._unspelled), count < len(piece.tokens), others)
                self._unspelled = 0.0


def _chance(logprob: float) -> float:
    return round(math.exp(logprob), 4)
