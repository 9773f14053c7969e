"""What can be told of the Triton kernels without running them: syncs, memory and code."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from numadeck.architectures.sparse import AttendSparse, Choose
from numadeck.backends.torch import walk
from numadeck.backends.torch.kernels import (
    operations,
    products,
)
from numadeck.backends.torch.walk import TorchWalk
from numadeck.planning.parts import with_programs
from numadeck.planning.torch_footprint import sparse_kernel_bytes
from tests.devices import compile_kernels
from tests.devices.running import (
    request_for,
)
from tests.devices.test_torch_storage import RandomBlocks
from tests.devices.weightless import META, step_batch, weightless_network
from tests.support.tiny_cases import CASES
from tests.support.tiny_models import tiny_model

KERNELS = operations.__package__
CAPABILITIES = (80, 89, 90, 120)
_MOST_SHARED = 99 << 10  # Of one program, on sm_89 and sm_120.


def _without_launches(monkeypatch):
    launches = []
    for module in [each for name, each in sys.modules.items() if name.startswith(KERNELS)]:
        for name, kernel in vars(module).items():
            if name.startswith("_") and hasattr(kernel, "fn"):
                monkeypatch.setattr(kernel, "run", lambda *a, **k: launches.append(1))
    return launches


@pytest.mark.parametrize("case", [*CASES, "act-order"])
def test_a_decoding_step_makes_no_host_sync_between_crossings(case, monkeypatch):
    """Reading a value of the meta device raises, and so would a copy from unpinned memory here."""
    launches = _without_launches(monkeypatch)
    monkeypatch.setattr(walk, "download", lambda values, buffer: None)
    source = RandomBlocks("mixtral", "q4_0", True) if case == "act-order" else tiny_model(case)
    request = request_for(source, on_kernels=True, quant="q4_0", cpu_experts=1)
    plan, part = list(with_programs(request.plan, request.program))[-1]
    own = type(request)(request.checkpoint, part.program, plan, request.settings)
    model = weightless_network(own)
    assert model.reads_spans_on_device
    mailboxes = {
        name: torch.zeros(16, width, device=META) for name, width in part.program.buffers.items()
    }
    for rows in (1, 12):
        step = TorchWalk(model, step_batch(own, rows, 30), lambda: None, None, mailboxes)
        with _OnlyOn(META):
            for leg in range(len(model.legs)):
                step.run_leg(leg)
        assert launches


class _OnlyOn(torch.utils._python_dispatch.TorchDispatchMode):
    def __init__(self, device):
        super().__init__()
        self._device, self.made_bytes = device, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        tensors = [
            x
            for x in torch.utils._pytree.tree_leaves((args, result))
            if isinstance(x, torch.Tensor)
        ]
        assert all(each.device == self._device for each in tensors), function
        if not function.is_view:
            self.made_bytes += result.nbytes if isinstance(result, torch.Tensor) else 0
        return result


@pytest.mark.parametrize("shape", ["POOLED", "BLOCKS"])
@pytest.mark.parametrize(("rows", "context"), [(1, 4096), (40, 4096), (512, 32768)])
def test_the_plan_has_room_for_the_sparse_kernels(shape, rows, context, monkeypatch):
    _without_launches(monkeypatch)
    config, sizes = getattr(compile_kernels, shape), {"context": context, "batch": rows}
    request, model = compile_kernels.weightless(config, sizes)
    values, taken = compile_kernels.made_up_values(request, model, rows), {}
    for each in (each for each in model.loaded if isinstance(each.op, Choose | AttendSparse)):
        with _OnlyOn(META) as seen:
            each.fused(values)
        taken[type(each.op)] = max(seen.made_bytes, taken.get(type(each.op), 0))
    planned = sparse_kernel_bytes(request.program, rows, context, "bf16")
    assert planned / 3 < sum(taken.values()) <= planned


@pytest.mark.slow
def test_every_kernel_compiles_for_each_gpu_without_spills():
    """The rarer variants take turns among the GPUs, unless ALL_KERNEL_CASES is set."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}

    def compiled(at):
        share = "1/1" if os.environ.get("ALL_KERNEL_CASES") else f"{at + 1}/{len(CAPABILITIES)}"
        command = [
            sys.executable,
            "-m",
            "tests.devices.compile_kernels",
            str(CAPABILITIES[at]),
            share,
        ]
        result = subprocess.run(
            command, env=environment, capture_output=True, text=True, cwd=Path(__file__).parents[2]
        )
        assert result.returncode == 0, result.stderr[-4000:]
        return json.loads(result.stdout)

    source = "".join(path.read_text() for path in Path(products.__file__).parent.glob("*.py"))
    launched = {
        line.split("[")[0].strip()
        for line in source.splitlines()
        if re.match(r"\s+_[a-z_]+\[", line)
    }
    with ThreadPoolExecutor(2) as pool:
        for capability, kernels in zip(CAPABILITIES, pool.map(compiled, range(4)), strict=True):
            assert {each["name"] for each in kernels} == launched
            faulty = [each for each in kernels if each["spilled"] or each["shared"] > _MOST_SHARED]
            assert not faulty, capability
