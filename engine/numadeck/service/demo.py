"""The commands behind the demo: a race, and many replies at once."""

import time

from msgspec.structs import replace

from numadeck.errors import CancelledError, NumadeckError, SettingsError
from numadeck.protocol import commands, events
from numadeck.protocol.events import Result
from numadeck.protocol.race_report import Lane
from numadeck.service.job import Job
from numadeck.service.state import EngineState
from numadeck.service.workbench import recorder_for
from numadeck.tuning.race import record_lane
from numadeck.tuning.replies import whole_sentences

_COALESCE_S = 0.1


def record_race(state: EngineState, job: Job, command: commands.RecordRace) -> Result:
    if not command.entrants:
        raise SettingsError("The race has no entrants.", "Choose at least one.")
    lanes: list[Lane] = []
    for entrant in command.entrants:
        job.emit(events.LaneStarted(entrant.name))
        try:
            runner = state.load_unlisted(replace(entrant.settings, overcommit=False), job)
        except NumadeckError as error:
            if isinstance(error, CancelledError) or (not lanes and entrant is command.entrants[-1]):
                raise
            job.warn(f"{entrant.name} is left out of the race. {error.cause}")
            continue
        try:
            lane = record_lane(
                runner,
                entrant.name,
                command.prompt,
                command.tokens,
                recorder_for(job),
                job.text,
                job,
            )
        finally:
            state.close(runner, job)
        lanes.append(lane)
        job.emit(events.LaneRecorded(lane))
    return events.RaceRecorded(tuple(lanes))


def ask_together(state: EngineState, job: Job, command: commands.AskTogether) -> Result:
    runner = state.models.require(command.model)
    sampling = replace(runner.facts.sampling, max_tokens=command.tokens)
    replies = [whole_sentences(runner, prompt, sampling, job) for prompt in command.prompts]
    news, due = events.Voices({}, {}, {}), 0.0
    for at, piece in runner.run(replies, job):
        news.texts[at] = news.texts.get(at, "") + piece.text
        news.tokens[at] = news.tokens.get(at, 0) + len(piece.tokens)
        if piece.stats:
            news.ended[at] = piece.stats
        if piece.stats or time.monotonic() >= due:
            job.emit(news)
            news, due = events.Voices({}, {}, {}), time.monotonic() + _COALESCE_S
    return events.Done()
