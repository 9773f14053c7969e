"""Decides by measurement from how many rows on the host's experts had better visit the GPU."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor

from numadeck.architectures.dividing import Divided, Visit
from numadeck.architectures.operations import RouteExperts
from numadeck.backends.backend import LoadRequest
from numadeck.backends.native.backend import NativeBackend
from numadeck.backends.solo import trial_batch
from numadeck.backends.torch.backend import TorchBackend
from numadeck.backends.torch.bandwidth import least_seconds
from numadeck.backends.torch.experts import listing_of
from numadeck.backends.torch.memory import freeing_on_failure
from numadeck.backends.torch.operations import Values
from numadeck.backends.torch.span_tables import MOST_REPLAYED
from numadeck.backends.torch.transfers import current, upload
from numadeck.backends.torch.visitors import Visitors
from numadeck.backends.torch.walk import Mailboxes
from numadeck.monitor import Monitor
from numadeck.planning.footprint import round_up

_TRIAL_ROWS = (64, 256)


def break_even(link_s: float, few_s: float, many_s: float) -> int:
    """The rows for which the host takes as long as the link, from its times at `_TRIAL_ROWS`."""
    few, many = _TRIAL_ROWS
    row_s = max((many_s - few_s) / (many - few), many_s / many / 4)
    rows = many + (link_s - many_s) / row_s
    return round_up(max(int(rows), MOST_REPLAYED + 1), MOST_REPLAYED)


class Streaming:
    def __init__(
        self,
        divided: Divided,
        host: NativeBackend,
        request: LoadRequest,
        devices: Mapping[int, TorchBackend],
        mailboxes: Mailboxes,
        monitor: Monitor,
    ) -> None:
        self._host, self._devices = host, devices
        away = [visit for visit in divided.visits if visit.home is not None]
        staying = (visit for visit in divided.visits if visit.home is None)
        legs = (divided.parts[visit.part].program.legs[visit.leg] for visit in staying)
        crossing = {name for leg in legs for name in leg.arrivals}
        crossing -= {self._experts(visit).target for visit in away}
        crossing |= {self._experts(visit).routing.chosen or "" for visit in away}
        # What still crosses while the experts visit.
        self.mailboxes = {name: rows for name, rows in mailboxes.items() if name in crossing}
        self._visitors: dict[int | None, Visitors] = {}
        remedy = "Choose a batch of 256, which leaves the experts on the host."
        for home, device in devices.items():
            if own := [self._experts(visit) for visit in away if visit.home == home]:
                with (
                    torch.inference_mode(),
                    freeing_on_failure(device.model.device, "making room for experts", remedy),
                ):
                    self._visitors[home] = Visitors(
                        device.model, device.plan, request, own, host.read_stack, monitor
                    )
        with torch.inference_mode():
            self.least_rows = self._measure(away[0], mailboxes)

    @property
    def label(self) -> str:
        return f"streamed experts from {self.least_rows:,} tokens"

    def run(self, visit: Visit, values: Values) -> Tensor:
        """Returns the experts that were chosen."""
        op = self._experts(visit)
        if name := op.routing.chosen:
            source = values[op.source]
            values[name] = upload(self.mailboxes[name][: len(source)], source.device).long()
        self._visitors[visit.home].run(op, values)
        return values[listing_of(op)]

    def _experts(self, visit: Visit) -> RouteExperts:
        program = self._host.program
        op = program.operations[program.legs[visit.leg].start]
        assert isinstance(op, RouteExperts)
        return op

    def _measure(self, visit: Visit, mailboxes: Mailboxes) -> int:
        host, op, random = self._host, self._experts(visit), np.random.default_rng(0)
        leg = host.program.legs[visit.leg]
        arrivals, departures = (
            [mailboxes[n].numpy() for n in own] for own in (leg.arrivals, leg.departures)
        )
        for name, rows in zip(leg.arrivals, arrivals, strict=True):
            is_chosen = name == op.routing.chosen
            rows[:] = (
                random.integers(op.count, size=rows.shape)
                if is_chosen
                else random.normal(size=rows.shape)
            )
        batches = [trial_batch(host.program, host.plan, 0, rows, 0) for rows in _TRIAL_ROWS]
        on_host = [
            partial(host.run_leg, each, None, visit.leg, arrivals, departures) for each in batches
        ]
        assert visit.home is not None
        with current(self._devices[visit.home].model.device):
            link_s = least_seconds(lambda: self._visitors[visit.home].fetch(op).wait())
        return break_even(link_s, *map(least_seconds, on_host))
