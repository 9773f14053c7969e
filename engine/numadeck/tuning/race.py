"""Records a reply with its timing, for the demo to replay."""

import time
from collections.abc import Callable

from numadeck.monitor import Monitor
from numadeck.protocol.race_report import Lane, Moment
from numadeck.runtime.meter import ReplyMeter
from numadeck.runtime.runner import Runner
from numadeck.settings.sampling import Sampling
from numadeck.tuning.recording import Recorder
from numadeck.tuning.replies import whole_sentences


def record_lane(
    runner: Runner,
    name: str,
    prompt: str,
    tokens: int,
    recorder: Recorder,
    on_text: Callable[[str, int], None],
    monitor: Monitor,
) -> Lane:
    runner.warm_up(monitor)
    reply = whole_sentences(runner, prompt, Sampling(tokens, temperature=0), monitor)
    reply.meter = meter = ReplyMeter()
    moments: list[Moment] = []
    started = time.perf_counter()
    for _, piece in runner.run([reply], monitor):
        count = len(piece.tokens) + (moments[-1].tokens if moments else 0)
        moments.append(Moment(time.perf_counter() - started, piece.text, count))
        on_text(piece.text, len(piece.tokens))
    assert piece.stats is not None
    recorder.finished_reply(runner, piece.stats, meter)
    preview, load_s = runner.preview, runner.facts.load_s
    size = preview.review.fit.weight_bytes
    return Lane(name, preview.name, size, load_s, piece.stats, tuple(moments))
