"""One step through a program on torch, leg by leg."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from numadeck.architectures.dividing import EXPERT_OUTPUT
from numadeck.backends.batch import Batch
from numadeck.backends.torch.experts import listing_of
from numadeck.backends.torch.network import LOGIT_ROWS, Inputs, Network
from numadeck.backends.torch.operations import Values
from numadeck.backends.torch.replays import Replays
from numadeck.backends.torch.stopwatch import Stopwatch
from numadeck.backends.torch.transfers import Marker, current, download, to_host, upload

Mailboxes = Mapping[str, Tensor]  # On the host, the rows of each buffer that crosses.


class TorchWalk:
    """Nothing waits for the device but `settle` and `finish`."""

    def __init__(
        self,
        model: Network,
        batch: Batch,
        check: Callable[[], None],
        replays: Replays | None,
        mailboxes: Mailboxes,
    ) -> None:
        self._model, self._batch, self._check, self._mailboxes = model, batch, check, mailboxes
        seen = batch.observation
        self._timed = seen if seen and seen.is_timed else None
        self._replays, self._departed = replays, Marker(model.device)
        self._stopwatch: Stopwatch | None = None
        with current(model.device):
            recording = replays.open(batch) if replays and not self._timed else None
            self._recording = recording
            self._inputs = (
                Inputs(recording.values, {}, {}, batch) if recording else model.prepare(batch)
            )
        self.values = dict(self._inputs.values)

    def run_leg(self, leg: int) -> None:
        device, is_last = self._model.device, leg == len(self._model.legs) - 1
        self._check()
        with current(device):
            self._stopwatch = Stopwatch(self._timed, device) if self._timed else None
            if self._recording and (replay := self._recording.legs.get(leg)):
                self.values = replay()
            elif self._replays and self._recording:
                work = partial(self._after, leg, dict(self.values), lambda: None)
                names = self._mailboxes.keys() & self._model.legs[leg].arrivals
                arrivals = [self._mailboxes[name][: len(self._batch.inputs)] for name in names]
                self.values = self._replays.record(self._recording, leg, work, arrivals)
            else:
                self.values = self._after(leg, self.values, self._check)
            if self._model.legs[leg].departures:
                self._departed.place()
            if self._timed and self._stopwatch and not (is_last and self._model.program.outputs):
                self._timed.marks = self._stopwatch.marks()

    def settle(self) -> None:
        self._departed.wait()

    def finish(self) -> None:
        model, seen = self._model, self._batch.observation
        self._check()
        with current(model.device):
            if model.program.outputs:
                fill_results(
                    model, self._batch, model.hidden(self.values), self.values.get(LOGIT_ROWS)
                )
                if self._timed and self._stopwatch:
                    self._stopwatch.ended(len(model.program.operations))
                    self._timed.marks = self._stopwatch.marks()
            if seen and len(seen.choices):
                chosen = [self.values[listing_of(op)].flatten() for op in model.program.routings]
                seen.choices[:] = to_host(torch.cat([each.int() for each in chosen]))[0]

    def _after(self, index: int, before: Values, check: Callable[[], None]) -> Values:
        model, rows, values = self._model, len(self._batch.inputs), dict(before)
        leg = model.legs[index]
        for name in leg.arrivals:
            if name in self._mailboxes:
                values[name] = model.as_value(
                    name, upload(self._mailboxes[name][:rows], model.device)
                )
                if values[name].device.type == "cpu":  # It may still be the mailbox itself.
                    values[name] = values[name].clone()
            else:
                assert name.startswith(EXPERT_OUTPUT), "the experts have come here"
        model.run_leg(index, values, self._inputs, check, self._stopwatch)
        for name in leg.departures:
            if name in self._mailboxes:
                download(values[name].float().contiguous(), self._mailboxes[name][:rows])
        return values


def fill_results(model: Network, batch: Batch, hidden: Tensor, rows: Tensor | None) -> None:
    """`rows` picks those that have logits, unless all have."""
    wanted: list[NDArray[Any]] = []
    results: list[Tensor] = []
    if batch.hidden is not None:
        wanted, results = [batch.hidden], [hidden]
    if (head := model.program.head) and len(batch.logit_rows):
        states = hidden[:, : model.program.hidden_size]
        logits = model.logits(states if rows is None else states[rows]).float()
        logits = logits if head.scale == 1 else logits * head.scale
        if shortlist := batch.shortlist:
            # NaN counts as the largest, so it still shows.
            tokens = logits[:, : shortlist.vocabulary].topk(shortlist.count, sorted=False).indices
            tokens = tokens.sort().values
            logits = logits.gather(1, tokens)
            wanted, results = [*wanted, shortlist.tokens], [*results, tokens]
        wanted, results = [*wanted, batch.logits], [*results, logits]
    arrived = to_host(*results or [hidden[:0]])
    for target, values in zip(wanted, arrived, strict=False):
        np.copyto(target, values, casting="same_kind")
