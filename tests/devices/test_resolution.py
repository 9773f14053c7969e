import os
import subprocess
import sys

import msgspec
import pytest
import torch

from numadeck.errors import DeviceError, SettingsError
from numadeck.hardware.device_report import DeviceReport, TrainingSettings, describe_devices
from numadeck.hardware.devices import parse_dtype, resolve_device
from numadeck.hardware.memo import memoized
from numadeck.hardware.probe import ACCELERATOR_KINDS, Probe, enable_mps_fallback
from numadeck.settings import Settings
from tests.devices.hardware import AMPERE, APPLE, ASCEND, GIB, TURING, FakeProbe


def resolve(probe, **settings):
    return resolve_device(Settings(**settings), probe)


@pytest.mark.parametrize(
    ("kinds", "expected"),
    [
        ({"cuda": [AMPERE], "npu": [ASCEND], "mps": [APPLE]}, ("cuda:0", "bf16", "torch")),
        ({"cuda": [TURING]}, ("cuda:0", "fp16", "torch")),
        ({"npu": [ASCEND], "mps": [APPLE]}, ("npu:0", "fp16", "torch")),
        ({"npu": "no card", "mps": [APPLE]}, ("mps", "fp16", "torch")),
        ({}, ("cpu", "fp32", "native")),
    ],
)
def test_auto_prefers_cuda_then_npu_then_mps(kinds, expected):
    device = resolve(FakeProbe(**kinds))
    assert (device.name, device.dtype, device.backend) == expected
    assert all((device.device_reason, device.dtype_reason, device.backend_reason))


def test_auto_says_why_it_passed_over_a_gpu():
    device = resolve(FakeProbe(cuda="torch is CPU-only"))
    assert device.name == "cpu"
    assert "torch is CPU-only" in device.device_reason


def test_explicit_beats_the_environment_which_beats_auto(monkeypatch):
    probe = FakeProbe(cuda=[AMPERE, TURING])
    monkeypatch.setenv("NUMADECK_DEVICE", "  CUDA : 1 ")
    monkeypatch.setenv("NUMADECK_DTYPE", " Full")
    device = resolve(probe)
    assert (device.name, device.dtype, device.label) == ("cuda:1", "fp32", "CUDA 1 (Tesla T4)")
    assert "NUMADECK_DEVICE" in device.device_reason
    device = resolve(probe, device="Cuda", dtype="fp16")
    assert (device.name, device.dtype) == ("cuda:0", "fp16")


@pytest.mark.parametrize(
    ("dtype", "spellings"),
    [
        (None, ["", " ", "AUTO"]),
        ("fp16", ["float16", "fp16", " Half "]),
        ("bf16", ["bfloat16", "BF16"]),
        ("fp32", ["float32", "fp32", "full"]),
    ],
)
def test_dtype_spellings(dtype, spellings):
    assert {parse_dtype(text) for text in spellings} == {dtype}


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ("cuda:2", "cuda:2.*does not exist.*cuda:0, cuda:1"),
        ("npu", "npu.*no card"),
        ("mps", "mps.*no driver"),
        ("cpu:1", "cpu:1.*does not exist"),
    ],
)
def test_an_absent_device_is_an_error(asked, message):
    with pytest.raises(DeviceError, match=message):
        resolve(FakeProbe(cuda=[AMPERE, AMPERE], npu="no card"), device=asked)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_the_real_probe_says_why_cuda_is_absent():
    why = "driver|CUDA_VISIBLE_DEVICES" if torch.backends.cuda.is_built() else "CPU-only"
    with pytest.raises(DeviceError, match=why):
        resolve(Probe(), device="cuda")


@pytest.mark.parametrize("text", ["gpu", "cuda:", "cuda:-1", "cuda:x", "cuda:0,1", "cuda:٣"])
def test_nonsense_names_its_origin(text, monkeypatch):
    monkeypatch.setenv("NUMADECK_DEVICE", text)
    with pytest.raises(SettingsError, match="NUMADECK_DEVICE"):
        resolve(FakeProbe())
    monkeypatch.setenv("NUMADECK_DTYPE", text)
    with pytest.raises(SettingsError, match="NUMADECK_DTYPE"):
        resolve(FakeProbe(), device="cpu")


def test_the_native_backend_means_the_cpu():
    probe = FakeProbe(cuda=[AMPERE])
    assert resolve(probe, backend="native").name == "cpu"
    assert "cuda" not in probe.surveyed
    with pytest.raises(SettingsError, match="only on the CPU"):
        resolve(probe, backend="native", device="cuda")


def test_bf16_is_refused_where_it_cannot_run():
    with pytest.raises(DeviceError, match="bf16"):
        resolve(FakeProbe(npu=[ASCEND]), dtype="bf16")


def test_the_memory_cap_limits_free_memory():
    probe = FakeProbe(cuda=[AMPERE])
    assert resolve(probe).free_bytes == 39 * GIB
    assert resolve(probe, memory_fraction=0.25).free_bytes == 10 * GIB


def test_a_plain_machine_is_resolved_and_described_without_torch():
    if not all(map(Probe().rule_out, ACCELERATOR_KINDS)):
        pytest.skip("this machine may have an accelerator")
    script = """
import sys
from numadeck import accelerator
from numadeck.hardware import compiling, device_report, devices
assert devices.resolve_device(devices.Settings()).name == accelerator.current_device() == "cpu"
assert device_report.describe_devices().runtime["torch"]
assert device_report.sample_device("cpu") is None
compiling.compile_readiness("cpu")
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def test_mps_fallback_is_on_unless_the_user_decided(monkeypatch):
    monkeypatch.setenv("PYTORCH_ENABLE_MPS_FALLBACK", "0")
    enable_mps_fallback()
    assert os.environ.pop("PYTORCH_ENABLE_MPS_FALLBACK") == "0"
    enable_mps_fallback()
    assert os.environ["PYTORCH_ENABLE_MPS_FALLBACK"] == "1"


def test_mps_fallback_is_on_before_a_pickle_can_import_torch(monkeypatch):
    """A checkpoint is opened before its device is resolved."""
    monkeypatch.delenv("PYTORCH_ENABLE_MPS_FALLBACK", raising=False)
    script = """
import os, sys
from numadeck import load
assert "torch" not in sys.modules
assert os.environ["PYTORCH_ENABLE_MPS_FALLBACK"] == "1"
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def test_report_has_cards_peers_and_training_settings():
    report = describe_devices(FakeProbe(cuda=[AMPERE, AMPERE, TURING], mps=[APPLE]))
    assert msgspec.json.decode(msgspec.json.encode(report), type=DeviceReport) == report
    cards = {card.name: card for card in report.cards}
    assert list(cards) == ["cuda:0", "cuda:1", "cuda:2", "mps", "cpu"]
    assert report.absent == {"npu": "no driver"}
    assert report.peer_access == ((True, True, False), (True, True, False), (False, False, True))
    on_cuda = {"dataloader_pin_memory": True, "optim": "paged_adamw_8bit"}
    assert cards["cuda:0"].training == TrainingSettings(bf16=True, tf32=True, **on_cuda)
    assert cards["cuda:2"].training == TrainingSettings(fp16=True, **on_cuda)
    assert cards["mps"].training == cards["cpu"].training == TrainingSettings(optim="adamw_torch")
    assert (cards["cuda:2"].capability, cards["cuda:2"].lacks) == ("7.5", {})
    assert "snapshot" in cards["mps"].lacks


def test_memoisation_can_be_switched_off(monkeypatch):
    fresh = memoized(lambda key: object())
    assert fresh(1) is fresh(1) is not fresh(2)
    monkeypatch.setenv("NUMADECK_CACHE", "0")
    assert fresh(1) is not fresh(1)
