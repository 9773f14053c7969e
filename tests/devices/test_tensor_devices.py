"""torch's meta device stands in for an accelerator, to find tensors left behind on the CPU."""

import dataclasses

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from torch.overrides import TorchFunctionMode

from numadeck.backends.batch import Batch, Span, StopFlag
from numadeck.backends.torch import loading
from numadeck.backends.torch.network import Network
from tests.devices.running import Strict, request_for
from tests.support.tiny_models import tiny_model


class OneDevice(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        given = (*args, *kwargs.values())
        flat = [x for item in given for x in (item if isinstance(item, list | tuple) else (item,))]
        devices = {x.device for x in flat if isinstance(x, torch.Tensor)}
        assert len(devices) <= 1, function
        return function(*args, **kwargs)


# Routing experts needs real values, which the meta device lacks.
@pytest.mark.parametrize(
    ("case", "changes", "choices"),
    [
        ("gpt2", {}, {}),
        ("falcon-alibi", {}, {"dtype": "fp16"}),
        ("gemma3", {}, {"quant": "q4_0", "kv": "q8_0"}),
        ("deepseek_v3", {"first_k_dense_replace": 2}, {"quant": "q8align"}),
    ],
)
def test_no_operation_mixes_devices(case, changes, choices, monkeypatch):
    monkeypatch.setattr(loading, "checked_fast_paths", lambda names, *_: tuple(names))
    monkeypatch.setattr(loading, "_require_sound", lambda *_: None)
    request = request_for(tiny_model(case, **changes), cache_tokens=256, **choices)
    segments = (replace(request.plan.segments[0], device="meta"),)
    request = dataclasses.replace(request, plan=replace(request.plan, segments=segments))
    ropes, pools = request.program.ropes, request.plan.cache.pools
    with OneDevice():
        model = Network(request, Strict())
        model.allocate_pools()
        for start, stop, graph_length in ((0, 5, None), (5, 6, None), (6, 7, 32)):
            tokens = np.zeros(stop - start, np.int32)
            spans = [Span(tokens, start, [[page]] * len(pools), [], stop, 5) for page in (0, 1)]
            angles = [np.tile(rope.angles(start, stop, stop, 5), (2, 1)) for rope in ropes]
            batch = Batch(spans, np.tile(tokens, 2), angles, tokens[:0], None, None, StopFlag())
            hidden = model.run(model.prepare(batch, graph_length), Strict().check)
            assert model.head(hidden)[0].is_meta
