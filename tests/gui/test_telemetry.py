"""The charts' series, without a window."""

import pytest

from numadeck.protocol.events import Sample
from numadeck_gui.model.telemetry import Telemetry


@pytest.mark.parametrize("ticks_a_token", [1, 6])
def test_the_work_clock_keeps_time_with_tokens_of_any_length(ticks_a_token):
    telemetry, token_s = Telemetry(), ticks_a_token / 4
    for tick in range(61):
        has_token = tick and tick % ticks_a_token == 0
        work = {"decode_tps": 1 / token_s, "work_s": token_s} if has_token else {}
        telemetry.add(Sample(tick / 4, 0, {}, 1, **work))
    telemetry.add(Sample(600, 0, {}, 1))
    assert telemetry.work[-1].end_s == pytest.approx(15)
