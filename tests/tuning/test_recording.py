"""What the history keeps of a reply's speed."""

from contextlib import closing

import pytest

from numadeck.monitor import Monitor
from numadeck.records.history import History
from numadeck.runtime.meter import ReplyMeter
from numadeck.runtime.starting import load_runner
from numadeck.settings.sampling import Sampling
from numadeck.tuning.recording import Recorder


def test_a_reader_that_lags_loses_no_samples_of_speed(tiny):
    meter = ReplyMeter()
    with closing(load_runner(tiny, Monitor())) as runner:
        pieces = list(runner.generate("Hi", Sampling(max_tokens=23, seed=1), Monitor(), meter))
        list(Recorder(Monitor()).reply(runner, pieces, meter))
    (run,) = History().runs()
    assert run.metrics["generated_tokens"] == 23
    counts = [4, 4, 4, 4, 4, 2]  # The first token comes from the prompt's step.
    seconds = sum(n / rate for n, rate in zip(counts, run.samples["decode_tps"], strict=True))
    assert sum(counts) / seconds == pytest.approx(run.metrics["decode_tps"], rel=1e-4)
