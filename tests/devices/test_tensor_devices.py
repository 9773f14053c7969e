"""torch's meta device stands in for an accelerator, to find tensors left behind on the CPU."""

import dataclasses

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from torch.overrides import TorchFunctionMode

from numadeck.backends.backend import Step
from numadeck.backends.torch import loading
from numadeck.backends.torch.model import Model
from tests.devices.running import Strict, request_for
from tests.support.tiny_models import tiny_model


class OneDevice(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        given = (*args, *kwargs.values())
        flat = [x for item in given for x in (item if isinstance(item, list | tuple) else (item,))]
        assert len({x.device for x in flat if isinstance(x, torch.Tensor)}) <= 1, function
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
    request = request_for(tiny_model(case, **changes), **choices)
    request = dataclasses.replace(request, plan=replace(request.plan, device="meta"))
    with OneDevice():
        model = Model(request, Strict())
        cache = model.new_cache(64)
        for start, stop, graph_length in ((0, 5, None), (5, 6, None), (6, 7, 32)):
            angles = [rope.angles(start, stop, stop, 5) for rope in request.program.ropes]
            step = Step(np.zeros(stop - start, np.int32), angles, None, None, None)
            hidden = model.run(model.prepare(step, start, graph_length), cache, Strict())
            assert model.head(hidden)[0].is_meta
