"""Runs on whichever accelerator Auto finds, and skips without one."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from numadeck import accelerator
from numadeck.errors import FitError
from numadeck.hardware import device_report
from numadeck.hardware.devices import choose_device
from tests.devices.running import PROMPT, TOKENS, load, logits_of, relative_error
from tests.support.tiny_cases import CASES
from tests.support.tiny_models import tiny_model

DEVICE = choose_device().name
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(DEVICE == "cpu", reason="no accelerator")]
needs_cuda = pytest.mark.skipif(not DEVICE.startswith("cuda"), reason="no CUDA")


@pytest.mark.parametrize("case", CASES)
def test_families_match_the_oracle(case):
    model = tiny_model(case)
    logits = logits_of(load(model, device=DEVICE, dtype="fp32"))
    assert_allclose(logits, model.logits(TOKENS, PROMPT), atol=1e-3, rtol=0)


@pytest.mark.parametrize("kv", ["fp16", "q8_0"])
@pytest.mark.parametrize("quant", ["bf16", "q8_0", "q8align", "q4_0"])
def test_formats_match_the_cpu(quant, kv):
    model = tiny_model("llama")
    logits = logits_of(load(model, device=DEVICE, quant=quant, kv=kv))
    assert relative_error(logits, logits_of(load(model, quant=quant, kv=kv))) < 0.05


@needs_cuda
@pytest.mark.slow
def test_cuda_graphs_give_the_eager_result():
    model = tiny_model("llama")
    backend = load(model, device=DEVICE, dtype="fp32", compile="on")
    assert_allclose(logits_of(backend), model.logits(TOKENS), atol=1e-3)
    assert "CUDA graphs" in backend.fast_paths


@needs_cuda
def test_running_out_under_a_cap_frees_everything():
    model = tiny_model("llama", intermediate_size=1 << 16)
    load(model, device=DEVICE).close()  # cuBLAS keeps a work space for good.
    before, total = accelerator.memory_allocated(DEVICE), choose_device().facts.total_bytes
    fraction = (accelerator.memory_reserved(DEVICE) + (48 << 20)) / total
    with pytest.raises(FitError, match="ran out of memory"):
        load(model, device=DEVICE, quant="fp32", memory_fraction=fraction)
    assert accelerator.memory_allocated(DEVICE) == before


def test_samples_follow_allocations():
    before = device_report.sample_device(DEVICE)
    held = torch.ones(1 << 24, device=DEVICE)
    assert device_report.sample_device(DEVICE).allocated_bytes >= before.allocated_bytes + (1 << 26)
    del held
    accelerator.synchronize(DEVICE)
    device_report.free_cache(DEVICE)
    assert accelerator.memory_allocated(DEVICE) <= before.allocated_bytes


@needs_cuda
def test_peaks_snapshots_streams_and_events(tmp_path):
    stream = accelerator.new_stream(DEVICE)
    start, stop = (accelerator.new_event(DEVICE, timing=True) for _ in range(2))
    with accelerator.use_stream(stream):
        assert accelerator.current_stream(DEVICE) == stream
        start.record()
        torch.ones(1 << 24, device=DEVICE).sum()
        stop.record()
    accelerator.synchronize(DEVICE)
    assert start.elapsed_time(stop) > 0
    assert accelerator.max_memory_allocated(DEVICE) > accelerator.memory_allocated(DEVICE)
    device_report.reset_peak(DEVICE)
    assert accelerator.max_memory_allocated(DEVICE) == accelerator.memory_allocated(DEVICE)
    assert accelerator.memory_stats(DEVICE)["allocation.all.allocated"] > 0
    device_report.save_snapshot(DEVICE, tmp_path / "memory.json")
    assert "total_size" in (tmp_path / "memory.json").read_text()


def test_rng_state_repeats_numbers():
    accelerator.manual_seed(3, DEVICE)
    state = accelerator.get_rng_state(DEVICE)
    first = torch.rand(4, device=DEVICE).cpu()
    accelerator.set_rng_state(state, DEVICE)
    assert np.array_equal(torch.rand(4, device=DEVICE).cpu(), first)
