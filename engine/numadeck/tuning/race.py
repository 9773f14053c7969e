"""Records a reply with its timing, for the demo to replay."""

import time

from numadeck.monitor import Monitor
from numadeck.protocol.race_report import Lane, Moment
from numadeck.runtime.meter import ReplyMeter
from numadeck.runtime.runner import Runner
from numadeck.settings import Quant
from numadeck.settings.sampling import Sampling
from numadeck.tuning.recording import Recorder


def record_lane(
    runner: Runner,
    quant: Quant,
    prompt: str,
    sampling: Sampling,
    recorder: Recorder,
    monitor: Monitor,
) -> Lane:
    runner.warm_up(monitor)
    meter = ReplyMeter()
    reply = runner.chat([{"role": "user", "content": prompt}], sampling, monitor, meter)
    moments: list[Moment] = []
    started = time.perf_counter()
    for piece in reply:
        tokens = len(piece.tokens) + (moments[-1].tokens if moments else 0)
        moments.append(Moment(time.perf_counter() - started, piece.text, tokens))
        monitor.progress(f"Recording {quant}", tokens, sampling.max_tokens or 0, "steps")
    assert piece.stats is not None
    recorder.finished_reply(runner, piece.stats, meter)
    preview = runner.preview
    weight_bytes = preview.review.fit.weight_bytes
    return Lane(preview.name, quant, weight_bytes, runner.facts.load_s, piece.stats, tuple(moments))
