"""Models of real sizes on torch's meta device, which holds no values and so allows no sync."""

from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import numpy as np
import torch
from msgspec import structs

from numadeck.backends.solo import trial_batch
from numadeck.backends.torch.loading import Loader
from numadeck.backends.torch.matrices import PlainMatrix
from numadeck.backends.torch.network import Network
from numadeck.hardware.accelerator import torch_dtype
from tests.devices.running import Strict

META = torch.device("meta")


@contextmanager
def _nothing_read():
    def plain(loader, parts, stored):
        rows = sum(loader.stored_rows(weight) for weight, _ in parts)
        dtype = torch_dtype(stored.format)
        return PlainMatrix(torch.empty(rows, stored.columns, dtype=dtype, device=META))

    def planar(loader, parts, stored):
        return loader._unfilled(parts, partial(torch.empty, device=META))

    def vector(loader, weight):
        return torch.empty(weight.columns, device=META)

    with patch.multiple(
        Loader, _plain=plain, _planar=planar, vector=vector, _checked_fast_paths=lambda _: ()
    ):
        yield


def weightless_network(request):
    segments = (structs.replace(request.plan.segments[0], device="meta"),)
    with _nothing_read():
        model = Network(
            replace(request, plan=structs.replace(request.plan, segments=segments)), Strict()
        )
    model.allocate_pools()
    return model


def step_batch(request, rows, position=0):
    """Every row has logits, as when replies decode or a draft is verified."""
    program = request.program
    batch = trial_batch(program, request.plan, position, rows, 0)
    given = np.zeros((rows, program.width(program.given)), np.float32) if program.given else None
    return replace(batch, logit_rows=np.arange(rows, dtype=np.int32), given=given)
