import os
import subprocess
import sys
from types import SimpleNamespace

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


@pytest.fixture
def gpus(monkeypatch):
    """The compute capabilities that the real probe finds through a CUDA 13 build of torch."""
    found = []

    def properties(index):
        major, minor = found[index]
        return SimpleNamespace(name="GPU", total_memory=8 * GIB, major=major, minor=minor)

    monkeypatch.setenv("NUMADECK_CACHE", "0")
    monkeypatch.setattr(
        Probe, "rule_out", lambda _, kind: "absent" if kind in ("npu", "mps") else None
    )
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    for name, function in {
        "is_available": lambda: True,
        "device_count": lambda: len(found),
        "get_device_properties": properties,
        "get_arch_list": lambda: ["sm_75", "sm_80", "sm_90a", "sm_120", "compute_120"],
        "mem_get_info": lambda index: (GIB, 8 * GIB),
        "memory_reserved": lambda index: 0,
        "memory_allocated": lambda index: 0,
    }.items():
        monkeypatch.setattr(torch.cuda, name, function)
    return found


def test_a_gpu_older_than_torchs_kernels_is_passed_over_or_refused(gpus):
    gpus.append((6, 1))
    device = resolve(Probe())
    assert device.name == "cpu"
    assert "6.1" in device.device_reason
    assert "6.1" in describe_devices().absent["cuda"]
    gpus.append((7, 5))
    assert [card.name for card in describe_devices().cards] == ["cuda:1", "cpu"]
    assert resolve(Probe()).name == resolve(Probe(), device="cuda").name == "cuda:1"
    with pytest.raises(DeviceError, match=r"cuda:0.*7\.5.*6\.1"):
        resolve(Probe(), device="cuda:0")


def test_a_gpu_that_others_have_filled_is_explained(gpus, monkeypatch):
    def refuse(index):
        raise RuntimeError("CUDA error: out of memory\nFor debugging consider passing...")

    gpus.append((8, 0))
    monkeypatch.setattr(torch.cuda, "mem_get_info", refuse)
    with pytest.raises(DeviceError, match=r"cuda:0.*out of memory.*device cpu"):
        resolve(Probe())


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
    assert cards["mps"].training == TrainingSettings(optim="adamw_torch", use_mps_device=True)
    assert cards["cpu"].training == TrainingSettings(optim="adamw_torch")
    assert (cards["cuda:2"].capability, cards["cuda:2"].lacks) == ("7.5", {})
    assert "snapshot" in cards["mps"].lacks


def test_memoisation_can_be_switched_off(monkeypatch):
    fresh = memoized(lambda key: object())
    assert fresh(1) is fresh(1) is not fresh(2)
    monkeypatch.setenv("NUMADECK_CACHE", "0")
    assert fresh(1) is not fresh(1)
